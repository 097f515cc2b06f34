defaults:
  - adamw
  - _self_

warmup_fraction: 0.05
label_smoothing: 0.0
