# For MedNeXt: 40 small volumes of balls and rods, written to the cache.
defaults:
  - volumes
  - _self_

name: generated_volumes
batch_size: 2
num_workers: 0
samples_per_epoch: 200
batch_voxels: 65536
