defaults:
  - data: fashion_sample  # the checkpoint's own data takes this place
  - _self_

checkpoint: null
backend: auto  # auto, custom, cudnn or torch, for every depthwise layer
output_dir: null  # null: print the figures and write nothing
trainer:
  accelerator: auto
  precision: auto
  enable_progress_bar: true
