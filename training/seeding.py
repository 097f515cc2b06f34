"""Gives each epoch its own seeds. Lightning saves no random state, and this way a resumed run needs none."""

import numpy as np
from lightning import Callback, LightningModule, Trainer, seed_everything


def sample_order(seed: int, epoch: int, count: int) -> list[int]:
    return np.random.default_rng([seed, epoch]).permutation(count).tolist()


def seed_process(seed: int, epoch: int, worker: int = -1) -> None:
    """Seed Python, NumPy and PyTorch in a loader's worker, or by default in the main process."""
    seed_everything(int(np.random.SeedSequence([seed, epoch, worker + 2]).generate_state(1)[0]), verbose=False)


class SeedEachEpoch(Callback):
    def __init__(self, seed: int) -> None:
        self.seed = seed

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        seed_process(self.seed, trainer.current_epoch)
