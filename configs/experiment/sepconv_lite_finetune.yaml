# @package _global_
# Makes sepconv_lite.v2 from v1, by the recipe of sepconv_base_finetune. It needs a GPU, data.root and data.pictures.
defaults:
  - sepconv_base_finetune
  - _self_

model:
  name: sepconv_lite.v1
optimizer:
  warmup_fraction: 0.02
  weight_decay: 0.05
trainer:
  max_epochs: 2
  compile: false
