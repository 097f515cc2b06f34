# @package _global_
defaults:
  - override /data: generated_clips
  - override /augmentation: none

task: video_classification
model:
  name: x3d_nano  # or x3d_xs, x3d_s, x3d_m, x3d_l
trainer:
  max_epochs: 4
