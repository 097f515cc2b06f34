# Add any other argument of Lightning's Trainer, as in +trainer.limit_train_batches=0.1.
accelerator: auto
devices: 1  # on each node; -1 for every GPU. torchrun and srun set this and the next one themselves
num_nodes: 1
precision: auto  # bf16-mixed on a GPU that has bf16, 16-mixed on a T4 or V100, otherwise 32-true
enable_progress_bar: true
max_epochs: 8  # the length of the schedule; -1 leaves it to max_steps
max_steps: -1  # stop after this many steps; -1 for no limit
accumulate_grad_batches: 1  # batches to a step
gradient_clip_val: null  # the largest norm of all gradients together
sync_batchnorm: false  # take BatchNorm's statistics over all GPUs
channels_last: null  # give the model its input in that memory format; null: where it is faster
cuda_graph: null  # replay each step as one CUDA graph; null: for our own models on GPUs
compile: false  # torch.compile the step, which takes minutes at the start
deterministic: false  # repeat bit for bit on a GPU too
log_every_n_steps: 10  # also how often the host waits for the device, to check the loss
check_val_every_n_epoch: 1  # the last epoch is always validated
save_every_n_minutes: 10.0  # last.ckpt, besides after each validation
