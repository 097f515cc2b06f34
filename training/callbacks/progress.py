"""Follows a run's steps: checks and logs the loss, and decides when to validate and when to stop."""

import math
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor

from ...errors import DivergenceError
from ..config.schema import FitConfig
from ..engine.loaders import Batch, limited
from ..tasks.task import Task

_STOPPED_KEY = "stopped_under"


class Progress(Callback):
    """Reads the device only every `log_every_n_steps`. `LightningModule.log` would wait for it on every step.

    Args:
        rules: Stands for the settings of the other callbacks. If one of those has stopped the run, it stays
            stopped when it is resumed under the same.
    """

    def __init__(self, config: FitConfig, rules: str = "") -> None:
        self.config, self.rules = config, rules
        self.stepped = False  # whether the latest batch ended with an update, as against accumulating
        self._step = 0
        self._unread: list[tuple[int, dict[str, Tensor]]] = []
        self._stays_stopped = self._validates_within_epoch = False

    def validates_next(self, trainer: Trainer) -> bool:
        held_back = trainer.current_epoch < (trainer.min_epochs or 0) or self._step < (trainer.min_steps or 0)
        return trainer.is_last_batch or (trainer.should_stop and not held_back) or self._validates_within_epoch

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._step = trainer.global_step
        trainer.should_stop |= self._stays_stopped
        self._stop_at_step_limit(trainer)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.current_epoch + 1 == self.config.max_epochs:
            trainer.check_val_every_n_epoch = 1

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Batch, batch_idx: int
    ) -> None:
        assert isinstance(pl_module, Task)
        self._unread.append((self._step + 1, {"loss": outputs["loss"]} | pl_module.training_scores))
        self.stepped, self._step = trainer.global_step > self._step, trainer.global_step
        self._stop_at_step_limit(trainer)
        self._plan_validation(trainer, pl_module, batch_idx)
        if (self.stepped and self._step % self.config.log_every_n_steps == 0) or self.validates_next(trainer):
            pl_module.log_dict(self.read_losses(trainer), logger=False, on_step=True, on_epoch=False)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert isinstance(pl_module, Task)
        if not trainer.sanity_checking:
            _log(trainer, {f"val/{name}": value for name, value in pl_module.scores.items() if name != "samples"})
            trainer.progress_bar_metrics[f"val/{pl_module.monitor}"] = pl_module.scores[pl_module.monitor]

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if trainer.should_stop and not self._is_at_step_limit() and "optimizer_states" in checkpoint:
            checkpoint[_STOPPED_KEY] = self.rules

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._stays_stopped = checkpoint.get(_STOPPED_KEY) == self.rules

    def read_losses(self, trainer: Trainer) -> dict[str, float]:
        """Raise if any loss since the last reading is NaN or Inf. Log their mean, and that of each training score."""
        if not self._unread:
            return {}
        steps, batches = zip(*self._unread, strict=True)
        self._unread = []
        stacked = torch.stack([torch.stack([each[name].detach().float() for each in batches]) for name in batches[0]])
        values = dict(zip(batches[0], trainer.strategy.reduce(stacked, reduce_op="mean").tolist(), strict=True))
        for step, loss in zip(steps, values["loss"], strict=True):
            if not math.isfinite(loss):
                raise DivergenceError(
                    f"the training loss is {loss} at step {step}; no checkpoint was changed. Try a lower optimizer.lr"
                )
        means = {f"train/{name}": sum(each) / len(each) for name, each in values.items()}
        means["train/loss"] *= self.config.accumulate_grad_batches  # Lightning has divided each one
        means["train/lr"] = max(group["lr"] for group in trainer.optimizers[0].param_groups)
        _log(trainer, means)
        trainer.progress_bar_metrics["train/loss"] = means["train/loss"]
        return means

    def _is_at_step_limit(self) -> bool:
        return 0 < self.config.max_steps <= self._step

    def _stop_at_step_limit(self, trainer: Trainer) -> None:
        if self._is_at_step_limit():
            trainer.should_stop = True
            trainer.check_val_every_n_epoch = 1  # so that Lightning validates the unfinished epoch
            trainer.fit_loop.min_epochs = trainer.fit_loop.epoch_loop.min_steps = None

    def _plan_validation(self, trainer: Trainer, task: Task, batch_idx: int) -> None:
        """At whole steps, counted from the epoch's start even if the run resumed within it, and at its end."""
        interval, accumulated = self.config.extra.get("val_check_interval"), self.config.accumulate_grad_batches
        if isinstance(interval, int | float):
            batches = accumulated * math.ceil(limited(task.loaders.batches_per_epoch, interval) / accumulated)
            self._validates_within_epoch = task.loaders.batch % batches == 0
            trainer.val_check_batch = 1 if self._validates_within_epoch else batch_idx + 2


def _log(trainer: Trainer, values: dict[str, float]) -> None:
    for logger in trainer.loggers:
        logger.log_metrics(values | {"epoch": trainer.current_epoch}, step=trainer.global_step)
