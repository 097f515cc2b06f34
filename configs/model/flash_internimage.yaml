# @package _global_
defaults:
  - override /augmentation: none

task: classification
model:
  name: flash_internimage_nano  # or flash_internimage_t, _s, _b, _l
