"""Data sets, their preprocessing and their loaders."""
