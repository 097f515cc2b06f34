# @package _global_
defaults:
  - override /augmentation: none

task: classification
model:
  name: slak_nano  # or slak_tiny, slak_small, slak_base
