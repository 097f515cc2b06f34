"""Keeps `best.ckpt` and `last.ckpt`, each written atomically."""

import logging
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO

from ...errors import DivergenceError
from ...media.files.publishing import atomic_write
from ..engine.loaders import Batch
from ..engine.run_folder import RunFolder
from ..tasks.task import Task
from .averaging import WeightAverage
from .progress import Progress

logger = logging.getLogger(__name__)


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning's writer stages the file in the system's temporary folder and swallows a PermissionError."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None) -> None:
        # An update can ruin the weights before any loss shows it.
        if torch.stack([value.isnan().any().cpu() for value in checkpoint["state_dict"].values()]).any():
            raise DivergenceError(
                f"the weights hold NaN at step {checkpoint['global_step']}; no checkpoint was changed. "
                "Try a lower optimizer.lr"
            )
        with atomic_write(Path(path)) as file:
            torch.save(checkpoint, file)


class KeepBestAndLast(Checkpoint):
    """Saves after each validation, and at time intervals. Unlike with ModelCheckpoint, the folder may move."""

    def __init__(self, folder: RunFolder, progress: Progress, average: WeightAverage | None) -> None:
        self.folder = folder
        self.progress = progress
        self.average = average
        self.best: dict[str, float] = {}
        self._validated = False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._saved_at = time.monotonic()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Batch, batch_idx: int
    ) -> None:
        # Gradients are not saved, and a checkpoint after an epoch's last step has to wait for its validation.
        if not self.progress.stepped or trainer.is_last_batch or trainer.should_stop:
            return
        terminating = trainer.world_size == 1 and trainer.received_sigterm
        if terminating or (trainer.global_step % self.progress.config.log_every_n_steps == 0 and self._is_due(trainer)):
            self._save_last(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._validated = True

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert isinstance(pl_module, Task)
        if self._validated:
            score, step = pl_module.scores[pl_module.monitor], trainer.global_step
            logger.debug("epoch %d, step %d: %s %.4f", trainer.current_epoch, step, pl_module.monitor, score)
            # The best one first: if the run dies in between, resuming arrives here again.
            if not self.best or score >= self.best["score"]:
                self.best = {"score": score, "step": step}
                with self.average.in_the_model() if self.average else nullcontext():
                    trainer.save_checkpoint(self.folder.best_checkpoint, weights_only=True)
        if self._validated or self._is_due(trainer):
            self._save_last(trainer)
        self._validated = False

    def state_dict(self) -> dict[str, Any]:
        return self.best

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.best = state_dict

    def _is_due(self, trainer: Trainer) -> bool:
        due = time.monotonic() - self._saved_at >= 60 * self.progress.config.save_every_n_minutes
        return trainer.strategy.broadcast(due)  # the ranks' clocks differ, and all of them take part in saving

    def _save_last(self, trainer: Trainer) -> None:
        self.progress.read_losses(trainer)
        for log in trainer.loggers:
            log.save()
        trainer.save_checkpoint(self.folder.last_checkpoint, weights_only=False)
        self._saved_at = time.monotonic()
