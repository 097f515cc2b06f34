# @package _global_
# MedNeXt from scratch on your volumes, in 8,000 steps. It needs a GPU and data.root.
defaults:
  - override /model: mednext
  - override /data: volumes

model:
  name: mednext_s
  arguments:
    kernel_size: 5
    deep_supervision: true
optimizer:
  lr: 2.0e-3
  ema_decay: 0.998
trainer:
  max_epochs: 8
  check_val_every_n_epoch: 2
  log_every_n_steps: 50
