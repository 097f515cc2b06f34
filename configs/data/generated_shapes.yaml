# For segmentation: discs, squares and triangles in 2,048 training and 64 validation images, made on the fly.
defaults:
  - mask_folder
  - _self_

name: generated_shapes
batch_size: 16
num_workers: 0
scale_range: [1.0, 1.0]
color_jitter: 0.0
dice_weight: 1.0
