accelerator: auto
precision: auto  # bf16-mixed on a GPU that has bf16, otherwise 32-true
enable_progress_bar: true
max_epochs: 8  # the length of the schedule; -1 leaves it to max_steps
max_steps: -1  # stop after this many steps; -1 for no limit
log_every_n_steps: 10
