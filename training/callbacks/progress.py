"""Follows a run's steps: checks and logs the loss, and stops at the step limit."""

import math
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor

from ...errors import DivergenceError
from ..config.schema import FitConfig
from ..engine.loaders import Batch
from ..tasks.task import Task


class Progress(Callback):
    """Reads the device only every `log_every_n_steps`. `LightningModule.log` would wait for it on every step."""

    def __init__(self, config: FitConfig) -> None:
        self.config = config
        self.stepped = False  # whether the latest batch ended with an update, as against accumulating
        self._step = 0
        self._unread: list[tuple[int, Tensor]] = []

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._step = trainer.global_step
        self._stop_at_step_limit(trainer)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.current_epoch + 1 == self.config.max_epochs:
            trainer.check_val_every_n_epoch = 1

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Batch, batch_idx: int
    ) -> None:
        self._unread.append((self._step + 1, outputs["loss"]))
        self.stepped, self._step = trainer.global_step > self._step, trainer.global_step
        self._stop_at_step_limit(trainer)
        on_schedule = self.stepped and self._step % self.config.log_every_n_steps == 0
        if on_schedule or trainer.is_last_batch or trainer.should_stop:
            self.read_losses(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert isinstance(pl_module, Task)
        _log(trainer, {f"val/{name}": value for name, value in pl_module.scores.items() if name != "samples"})
        trainer.progress_bar_metrics[f"val/{pl_module.monitor}"] = pl_module.scores[pl_module.monitor]

    def read_losses(self, trainer: Trainer) -> None:
        """Raise if any loss since the last reading is NaN or Inf, and log their mean."""
        if not self._unread:
            return
        steps, tensors = zip(*self._unread, strict=True)
        losses = trainer.strategy.reduce(torch.stack(tensors), reduce_op="mean").tolist()
        self._unread = []
        for step, loss in zip(steps, losses, strict=True):
            if not math.isfinite(loss):
                raise DivergenceError(
                    f"the training loss is {loss} at step {step}; no checkpoint was changed. Try a lower optimizer.lr"
                )
        mean = self.config.accumulate_grad_batches * sum(losses) / len(losses)  # Lightning has divided each one
        rate = max(group["lr"] for group in trainer.optimizers[0].param_groups)
        _log(trainer, {"train/loss": mean, "train/lr": rate})
        trainer.progress_bar_metrics["train/loss"] = mean

    def _stop_at_step_limit(self, trainer: Trainer) -> None:
        if 0 < self.config.max_steps <= self._step:
            trainer.should_stop = True
            trainer.check_val_every_n_epoch = 1  # so that Lightning validates the unfinished epoch


def _log(trainer: Trainer, values: dict[str, float]) -> None:
    for logger in trainer.loggers:
        logger.log_metrics(values | {"epoch": trainer.current_epoch}, step=trainer.global_step)
