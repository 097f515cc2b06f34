"""What `widekernel bench` measures, and how."""
