# Weights & Biases, beside the CSV file. It needs `pip install wandb`.
wandb:
  _target_: lightning.pytorch.loggers.WandbLogger
  save_dir: ${output_dir}
  project: widekernel
  name: null
  entity: null
  group: null
  tags: []
  id: null  # give one, and a resumed run continues the same charts
  offline: false
