# @package _global_
# A pretrained backbone on a folder of images and masks, for a GPU: python train.py experiment=segment data.root=DIR
defaults:
  - override /model: upernet
  - override /data: mask_folder

model:
  name: upernet_convnext_atto.d2_in1k
  pretrained: true
data:
  batch_size: 16
  samples_per_epoch: 16000
  dice_weight: 1.0
optimizer:
  lr: 1.0e-3
  backbone_rate: 0.4
  ema_decay: 0.998
  new_tap_rate: 0.02
trainer:
  max_epochs: 4
  gradient_clip_val: 5.0
  log_every_n_steps: 50
