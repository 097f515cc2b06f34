# @package _global_
defaults:
  - override /data: generated_clips
  - override /augmentation: none

task: video_classification
model:
  name: csn_nano  # or csn_r101
trainer:
  max_epochs: 4
