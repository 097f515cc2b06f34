"""Gives each epoch its own seed. Lightning saves no random state, and this way a resumed run needs none."""

import numpy as np
from lightning import Callback, LightningModule, Trainer, seed_everything


def epoch_seed(seed: int, epoch: int) -> int:
    return int(np.random.SeedSequence([seed, epoch]).generate_state(1)[0])


class SeedEachEpoch(Callback):
    def __init__(self, seed: int) -> None:
        self.seed = seed

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # The epoch's seed orders its samples; its successor keeps augmentation and dropout independent of that order.
        seed_everything((epoch_seed(self.seed, trainer.current_epoch) + 1) % 2**32, verbose=False)
