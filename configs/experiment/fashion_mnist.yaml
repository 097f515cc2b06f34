# @package _global_
# All of Fashion-MNIST on one GPU, with few layers, large batches and no work per image for the host.
defaults:
  - override /model: replknet
  - override /data: fashion_mnist

model:
  arguments:  # the last two stages of RepLKNet, on the map sizes that they have in ImageNet models
    small_images: true
    in_chans: 1
    widths: [128, 384]
    depths: [1, 1]
    kernel_sizes: [27, 13]
data:
  batch_size: 512
  num_workers: 8
  image_size: 28
augmentation:
  preload: true
  shift: 2
  flip_probability: 0.5
  erase_probability: 0.5
optimizer:
  lr: 4.0e-3
  weight_decay: 0.1
  warmup_fraction: 0.15
trainer:
  max_epochs: 50
  check_val_every_n_epoch: ${trainer.max_epochs}  # validation is on the test set, so it must not pick the epoch
  channels_last: true
  log_every_n_steps: 100
  enable_progress_bar: false
