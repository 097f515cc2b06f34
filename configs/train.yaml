defaults:
  - data: fashion_sample
  - model: replknet
  - optimizer: adamw
  - trainer: default
  - _self_

backend: auto  # auto, custom, cudnn or torch, for every depthwise layer
seed: 0
output_dir: null  # null: a new folder under outputs/
resume: false  # continue output_dir from its last checkpoint, if it has one
