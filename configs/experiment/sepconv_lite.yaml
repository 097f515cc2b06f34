# @package _global_
# The recipe of sepconv_lite.v1. It needs a GPU, data.root and data.pictures.
defaults:
  - override /model: sepconv
  - override /data: videos

data:
  batch_size: 6
  extra_generated: 18
  samples_per_epoch: 12000
  num_workers: 10
trainer:
  max_epochs: 15
  check_val_every_n_epoch: 100  # so the last weights are kept
  log_every_n_steps: 100
  enable_progress_bar: false
