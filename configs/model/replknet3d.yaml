# @package _global_
defaults:
  - override /data: generated_clips
  - override /augmentation: none

task: video_classification
model:
  name: replknet3d_nano  # or replknet3d_31b; model.checkpoint may be a 2-D RepLKNet's
trainer:
  max_epochs: 6
