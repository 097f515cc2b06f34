defaults:
  - adamw
  - _self_

lr: 1.0e-3
weight_decay: 0.01
warmup_fraction: 0.03
