# @package _global_
# Continues the bundled sepconv_lite on the samples of sepconv_base. It needs a GPU, data.root and data.pictures.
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
  max_epochs: 4
  compile: false
