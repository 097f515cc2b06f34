# @package _global_
defaults:
  - override /data: generated_volumes
  - override /optimizer: volumes

task: volume_segmentation
model:
  name: mednext_nano  # or mednext_s, mednext_b, mednext_m, mednext_l
optimizer:
  lr: 1.0e-2
trainer:
  max_epochs: 3
  gradient_clip_val: 1.0
