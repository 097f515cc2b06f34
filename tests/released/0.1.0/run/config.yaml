task: classification
data:
  name: fashion_sample
  root: null
  batch_size: 64
  num_workers: 0
  image_size: 16
  min_crop_area: 0.85
  flip_probability: 0.5
  crop_pct: 1.0
  color_jitter: 0.0
  auto_augment: null
  held_out: false
  images: null
  label_column: null
trainer:
  accelerator: cpu
  devices: 1
  num_nodes: 1
  precision: auto
  enable_progress_bar: false
  max_epochs: 1
  max_steps: 30
  accumulate_grad_batches: 1
  gradient_clip_val: null
  sync_batchnorm: false
  channels_last: null
  cuda_graph: null
  compile: false
  deterministic: false
  log_every_n_steps: 10
  check_val_every_n_epoch: 1
  save_every_n_minutes: 10.0
backend: auto
output_dir: /tmp/0.1.0/run
model:
  name: replknet_nano
  pretrained: false
  arguments:
    widths:
    - 4
    - 8
    depths:
    - 1
    - 1
    kernel_sizes:
    - 7
    - 5
  checkpoint: null
  kernel_size: null
  freeze_backbone: false
  grad_checkpointing: false
optimizer:
  name: adamw
  lr: 0.03
  weight_decay: 0.05
  warmup_fraction: 0.25
  label_smoothing: 0.1
  layer_decay: null
  ema_decay: null
logger:
  tensorboard: false
seed: 0
resume: false
augmentation:
  mixup: 0.0
  cutmix: 0.0
  shift: 0
  flip_probability: 0.0
  erase_probability: 0.0
  preload: false
