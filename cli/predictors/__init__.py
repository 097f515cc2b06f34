"""What `widekernel predict` makes, a file for each kind. Each has `add_arguments(parser)` and `run(options)`."""
