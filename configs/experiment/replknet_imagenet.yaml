# @package _global_
# RepLKNet-31B on ImageNet-1K from scratch, after its paper. We have not reproduced the published accuracy.
# The rate is for 2048 images a step: keep GPUs x data.batch_size x trainer.accumulate_grad_batches at that.
defaults:
  - override /model: replknet
  - override /data: imagenet
  - override /augmentation: mixing

model:
  name: replknet_31b
  arguments:
    drop_path_rate: 0.5
data:
  batch_size: 64
  image_size: 224
  crop_pct: 0.875
  min_crop_area: 0.08
  auto_augment: rand-m9-mstd0.5-inc1
optimizer:
  lr: 4.0e-3
  weight_decay: 0.05
  warmup_fraction: 0.0333  # 10 epochs
  ema_decay: 0.9999
trainer:
  devices: 8
  accumulate_grad_batches: 4
  max_epochs: 300
  sync_batchnorm: true
  log_every_n_steps: 50
