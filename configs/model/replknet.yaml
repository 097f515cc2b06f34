# @package _global_
defaults:
  - override /augmentation: none

task: classification
model:
  name: replknet_nano  # or replknet_31b, replknet_31l, replknet_xl
