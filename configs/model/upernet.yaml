# @package _global_
defaults:
  - override /data: generated_shapes
  - override /optimizer: segmentation

task: segmentation
model:
  name: upernet_replknet_nano  # upernet_ and any image classifier's name, ours or timm's
  arguments:
    head_channels: auto  # or a number; auto: as in the weights, or else to suit the backbone
trainer:
  max_epochs: 2
