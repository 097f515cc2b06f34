# @package _global_
# A pretrained model on a folder of images: python train.py experiment=finetune data.root=DIR
defaults:
  - override /model: timm
  - override /data: folder

model:
  name: convnext_tiny.fb_in22k_ft_in1k
  pretrained: true
data:
  batch_size: 32
optimizer:
  lr: 3.0e-4
  layer_decay: 0.8
  ema_decay: 0.999
trainer:
  max_epochs: 15
  gradient_clip_val: 1.0
