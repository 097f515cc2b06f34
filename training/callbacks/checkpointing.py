"""Keeps `best.ckpt` and `last.ckpt`, each written atomically."""

import logging
import time
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO

from ...errors import DivergenceError
from ...media.files.publishing import atomic_write
from ...models.checkpoints.checkpoint import DESCRIPTION_KEY, unwrap
from ..engine.loaders import Batch
from ..engine.run_folder import RunFolder
from ..engine.stopping import Stopped, StopRequest
from ..tasks.task import Task
from .averaging import WeightAverage
from .progress import Progress

logger = logging.getLogger(__name__)

UNVALIDATED_KEY = "unvalidated"  # true in a last.ckpt that was saved during a validation


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning's writer stages the file in the system's temporary folder and swallows a PermissionError."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None) -> None:
        # An update can ruin the weights before any loss shows it.
        if torch.stack([value.isnan().any().cpu() for value in checkpoint["state_dict"].values()]).any():
            raise DivergenceError(
                f"the weights hold NaN at step {checkpoint['global_step']}; no checkpoint was changed. "
                "Try a lower optimizer.lr"
            )
        Path(path).parent.mkdir(parents=True, exist_ok=True)  # for a callback of the user's
        with atomic_write(Path(path)) as file:
            torch.save(checkpoint, file)


class KeepBestAndLast(Checkpoint):
    """Saves after each validation, and at time intervals. Unlike with ModelCheckpoint, the folder may move.

    After a signal to `stop`, it saves at the next step or validation batch, and raises `Stopped`.

    Args:
        finish_validation: Do not stop within a validation. Other callbacks would never see its scores.
    """

    def __init__(
        self,
        folder: RunFolder,
        progress: Progress,
        average: WeightAverage | None,
        stop: StopRequest | None = None,
        finish_validation: bool = False,
    ) -> None:
        self.folder = folder
        self.progress = progress
        self.average = average
        self.best: dict[str, float] = {}
        self.stop = stop or StopRequest(deferred=True)
        self.finish_validation = finish_validation
        self.ended_unvalidated = False  # whether the latest weights still lack a score
        self._validated = False
        self._validating = False
        self._has_last = False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._saved_at = time.monotonic()
        self._has_last = trainer.ckpt_path is not None

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Batch, batch_idx: int
    ) -> None:
        # Gradients are not saved, and a checkpoint after an epoch's last step has to wait for its validation.
        self.ended_unvalidated = True
        if not self.progress.stepped or self.progress.validates_next(trainer):
            return
        stopping = self.stop.agreed(trainer)
        if stopping or (trainer.global_step % self.progress.config.log_every_n_steps == 0 and self._is_due(trainer)):
            self._save_last(trainer)
        if stopping:
            raise self._stopped(trainer)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._validating = not trainer.sanity_checking

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Batch,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        assert isinstance(pl_module, Task)
        loaders = pl_module.loaders
        on_every_rank = loaders.validation_samples // (loaders.config.validation_batch_size * trainer.world_size)
        if self._validating and not self.finish_validation and batch_idx < on_every_rank and self.stop.agreed(trainer):
            with self._swapped():  # which puts the trained weights back
                self._save_last(trainer)
            raise self._stopped(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.sanity_checking:
            return
        self._validating, self._validated, self.ended_unvalidated = False, True, False
        if not (trainer.is_last_batch or trainer.should_stop) and self.progress.stepped:
            self._save(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save(trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.ended_unvalidated:  # as when a callback stops an epoch that is not validated
            self._validating = True
            self._save_last(trainer)

    def _save(self, trainer: Trainer, task: LightningModule) -> None:
        assert isinstance(task, Task)
        if self._validated and not self.ended_unvalidated:
            score, step = task.scores[task.monitor], trainer.global_step
            logger.debug("epoch %d, step %d: %s %.4f", trainer.current_epoch, step, task.monitor, score)
            if not self.best or task.is_as_good(score, self.best["score"]):
                self.best = {"score": score, "step": step}
                # A best.ckpt alone cannot be resumed. Beside an older last.ckpt, resuming arrives here again.
                if not self._has_last:
                    self._save_last(trainer)
                with self._swapped():
                    trainer.save_checkpoint(self.folder.best_checkpoint, weights_only=True)
        stopping = self.stop.agreed(trainer)
        if stopping or self._validated or self._is_due(trainer):
            self._save_last(trainer)
        self._validated = False
        if stopping:
            raise self._stopped(trainer)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._validating:
            checkpoint[UNVALIDATED_KEY] = True

    def state_dict(self) -> dict[str, Any]:
        return self.best

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.best = state_dict

    def _swapped(self) -> AbstractContextManager[None]:
        return self.average.in_the_model() if self.average else nullcontext()

    def _stopped(self, trainer: Trainer) -> Stopped:
        return Stopped(self.stop.number, f"step {trainer.global_step} is saved")

    def _is_due(self, trainer: Trainer) -> bool:
        due = time.monotonic() - self._saved_at >= 60 * self.progress.config.save_every_n_minutes
        return trainer.strategy.broadcast(due)  # the ranks' clocks differ, and all of them take part in saving

    def _save_last(self, trainer: Trainer) -> None:
        self.progress.read_losses(trainer)
        for log in trainer.loggers:
            log.save()
        trainer.save_checkpoint(self.folder.last_checkpoint, weights_only=False)
        self._saved_at, self._has_last = time.monotonic(), True


def awaits_validation(folder: RunFolder, last: dict[str, Any], max_steps: int) -> bool:
    """Whether `last`, the content of last.ckpt, has to be scored before the run goes on.

    That is so if a stop cut its validation short, or if best.ckpt is missing and training might not write another.
    """
    might_write_none = bool(_best_of(last)) or 0 < max_steps <= last["global_step"]
    return bool(last.get(UNVALIDATED_KEY)) or (might_write_none and not folder.best_checkpoint.exists())


def record_validation(folder: RunFolder, score: float, task: Task) -> dict[str, float]:
    """Bring both checkpoints to where a validation of last.ckpt with this score would have left them.

    Returns the best score and its step.
    """
    last = torch.load(folder.last_checkpoint, map_location="cpu", weights_only=True)
    best, step = _best_of(last), last["global_step"]
    if not best or task.is_as_good(score, best["score"]) or not folder.best_checkpoint.exists():
        last["callbacks"][KeepBestAndLast.__name__] = {"score": score, "step": step}
        kept = {key: last[key] for key in ("epoch", "global_step", DESCRIPTION_KEY)}
        AtomicCheckpointIO().save_checkpoint(kept | {"state_dict": unwrap(last)}, folder.best_checkpoint)
    last.pop(UNVALIDATED_KEY, None)
    AtomicCheckpointIO().save_checkpoint(last, folder.last_checkpoint)
    return _best_of(last)


def _best_of(last: dict[str, Any]) -> dict[str, float]:
    return last["callbacks"].get(KeepBestAndLast.__name__, {})
