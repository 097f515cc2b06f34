# Later entries win: a model's file picks the task and may replace the data and the optimizer, and a recipe anything.
defaults:
  - data: fashion_sample
  - augmentation: null
  - optimizer: adamw
  - trainer: default
  - logger: csv
  - callbacks: none
  - _self_
  - model: replknet
  - experiment: null

task: classification  # unless the model's file names another
model:
  pretrained: false
  checkpoint: null  # weights to start from: an official file, a timm file or one of ours
  kernel_size: null  # pad the depthwise kernels with zeros up to this size, or to one for each stage: [31,29,27,13]
  freeze_backbone: false  # train the classifier alone
  grad_checkpointing: false  # recompute activations in the backward pass, to save memory
  arguments: {}  # for the constructor, as in +model.arguments.drop_path_rate=0.1

backend: auto  # auto, custom, cudnn or torch, for every depthwise layer
imports: []  # your modules, or .py files, which register models or define tasks
monitor: null  # the score that picks best.ckpt, such as loss or macro_f1; null: the task's own
seed: 0
output_dir: null  # null: a new folder under outputs/
resume: false  # continue output_dir from its last checkpoint, if it has one
