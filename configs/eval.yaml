defaults:
  - data: fashion_sample  # the checkpoint's own data takes this place
  - _self_

checkpoint: null
imports: []  # your modules, or .py files, if the checkpoint needs any
task: classification  # the checkpoint's
model:  # for weights that widekernel did not train
  name: ""
  pretrained: false
  arguments: {}
backend: auto  # auto, custom, cudnn or torch, for every depthwise layer
output_dir: null  # null: print the metrics and write nothing
trainer:
  accelerator: auto
  devices: 1
  num_nodes: 1
  precision: auto
  enable_progress_bar: true
