"""Segmentation models, a file for each family."""
