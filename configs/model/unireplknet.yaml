# @package _global_
defaults:
  - override /augmentation: none

task: classification
model:
  name: unireplknet_mini  # or unireplknet_a, _f, _p, _n, _t, _s, _b, _l, _xl
