# ImageNet's layout: train/ and val/, each with a folder per synset.
defaults:
  - folder
  - _self_

name: imagenet
batch_size: 64
min_crop_area: 0.08
color_jitter: 0.4
