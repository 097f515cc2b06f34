defaults:
  - adamw
  - _self_

lr: 2.0e-3
warmup_fraction: 0.05
label_smoothing: 0.0
