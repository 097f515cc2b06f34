"""Training and evaluation: Hydra configs drive Lightning."""
