defaults:
  - adamw
  - _self_

lr: 1.0e-3
weight_decay: 0.01
warmup_fraction: 0.03
pixel_loss: error  # or psnr
motion_weight: 0.04  # of the loss on the known motion of generated samples
