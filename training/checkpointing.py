"""Keeps `best.ckpt` and `last.ckpt`, each either whole or absent."""

import logging
from pathlib import Path
from typing import Any

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO

from .run_folder import RunFolder, atomic_write
from .task import Task

logger = logging.getLogger(__name__)


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning's writer stages the file in the system's temporary folder and swallows a PermissionError."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None) -> None:
        with atomic_write(Path(path)) as file:
            torch.save(checkpoint, file)


class KeepBestAndLast(Checkpoint):
    """Saves after every epoch. Unlike with ModelCheckpoint, a run whose folder has moved remembers its best score."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.best: dict[str, float] = {}

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert isinstance(pl_module, Task)
        score = pl_module.scores[pl_module.monitor]
        # The best one first: if the run dies in between, resuming repeats this epoch.
        if not self.best or score >= self.best["score"]:
            self.best = {"score": score, "step": trainer.global_step}
            trainer.save_checkpoint(self.folder.best_checkpoint, weights_only=True)
        trainer.save_checkpoint(self.folder.last_checkpoint, weights_only=False)
        logger.debug("epoch %d, step %d: %s %.4f", trainer.current_epoch, trainer.global_step, pl_module.monitor, score)

    def state_dict(self) -> dict[str, Any]:
        return self.best

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.best = state_dict
