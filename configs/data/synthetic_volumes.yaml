# One batch of generated patches that stays on the device, to time MedNeXt. Set data.patch_size and trainer.max_steps.
defaults:
  - volumes
  - _self_

name: synthetic_volumes
num_workers: 0
