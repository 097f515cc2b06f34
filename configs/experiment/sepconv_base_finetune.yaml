# @package _global_
# Trains sepconv_base on, from weights that already follow motion. It needs a GPU, data.root and data.pictures.
defaults:
  - sepconv_base
  - _self_

model:
  pretrained: true
data:
  batch_size: 8
  extra_generated: 16
  samples_per_epoch: 20000
optimizer:
  lr: 5.0e-4
  warmup_fraction: 0.005
  pixel_loss: psnr
  motion_weight: 0.01
trainer:
  max_epochs: 16
