"""Seeds each sample and each batch from its place in the run, so that resuming needs no saved random state."""

import random

import numpy as np
import torch


def seed_host(seed: int) -> None:
    """Seed Python, NumPy and PyTorch's CPU generator. `torch.manual_seed` is too slow to call for every sample."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def seed_batch(seed: int, epoch: int, batch: int, rank: int, device: torch.device) -> None:
    """Seed what a training step draws: dropout, stochastic depth and the augmentation of whole batches."""
    derived = int(np.random.SeedSequence([seed, epoch, batch, rank, 1]).generate_state(1)[0])
    seed_host(derived)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(derived)
