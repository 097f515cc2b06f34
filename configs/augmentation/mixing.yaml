# For long runs on large data.
defaults:
  - none
  - _self_

mixup: 0.8
cutmix: 1.0
erase_probability: 0.25
