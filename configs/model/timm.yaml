# @package _global_
# Any timm model, with the preprocessing of its weights and a rate that suits fine-tuning.
defaults:
  - override /augmentation: none
  - override /optimizer: finetune

task: classification
model:
  name: convnext_atto
data:
  image_size: null
  crop_pct: null
