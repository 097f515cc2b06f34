# @package _global_
defaults:
  - override /data: generated_motion
  - override /optimizer: interpolation

task: interpolation
model:
  name: sepconv_lite  # or sepconv_base, sepconv, sepconv_plus
trainer:
  max_epochs: 4
  gradient_clip_val: 0.5
