defaults:
  - adamw
  - _self_

lr: 5.0e-4
warmup_fraction: 0.1
