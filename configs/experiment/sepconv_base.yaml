# @package _global_
# Trains sepconv_base from random weights. It needs a GPU, data.root and data.pictures.
defaults:
  - override /model: sepconv
  - override /data: videos

model:
  name: sepconv_base
data:
  image_size: 256
  batch_size: 10
  extra_generated: 14
  hard_cases: 0.2
  frame_gaps: [1, 1, 2, 3]
  samples_per_epoch: 25000
  weigh_by_area: true
  memory_gib: 16
  num_workers: 10
optimizer:
  name: nmuon
  lr: 6.0e-4
  momentum: 0.95
  betas: [0.9, 0.99]
  weight_decay: 0.1
  schedule: poly
  warmup_fraction: 0.02
trainer:
  max_epochs: 6
  compile: true
  check_val_every_n_epoch: 1000  # so the last weights are kept
  log_every_n_steps: 100
  enable_progress_bar: false
