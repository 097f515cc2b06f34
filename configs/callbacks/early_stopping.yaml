early_stopping:
  _target_: lightning.pytorch.callbacks.EarlyStopping
  monitor: val/loss
  mode: auto  # min for a loss, max for a score such as val/top1
  patience: 3  # validations without an improvement
  min_delta: 0.0
  verbose: true
