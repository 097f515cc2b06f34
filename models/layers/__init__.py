"""Blocks that the families share, and merging and growing them."""
