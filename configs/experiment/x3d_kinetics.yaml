# @package _global_
# X3D-M on Kinetics-400 from scratch, after its paper. We have not reproduced the published accuracy.
# The rate is for 128 clips a step: keep GPUs x data.batch_size x trainer.accumulate_grad_batches at that.
defaults:
  - override /model: x3d
  - override /data: kinetics
  - override /callbacks: precise_bn

model:
  name: x3d_m
  arguments:
    zero_init_last: true
data:
  batch_size: 16
  min_crop_area: 0.49  # 224 pixels of a short side between 320
  max_crop_area: 0.77  # and 256
optimizer:
  name: sgd  # with Nesterov momentum of 0.9
  lr: 0.1
  weight_decay: 5.0e-5
  warmup_fraction: 0.11667  # 35 epochs
  schedule_arguments:
    warmup_lr: 0.01
  label_smoothing: 0.0
trainer:
  devices: 8
  max_epochs: 300
  sync_batchnorm: false
  check_val_every_n_epoch: 20  # on 30 views of each video, it costs about as much as an epoch
  log_every_n_steps: 50
