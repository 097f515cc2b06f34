# @package _global_
# Makes sepconv_lite.v2 from v1, on the samples of sepconv_base. It needs a GPU, data.root and data.pictures.
defaults:
  - sepconv_base
  - _self_

model:
  name: sepconv_lite.v1
  pretrained: true
optimizer:
  lr: 5.0e-4
  weight_decay: 0.05
trainer:
  max_epochs: 3
  compile: false
