"""Recomputes BatchNorm's statistics before each validation, which is known as precise BatchNorm."""

from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer

from ..config.schema import require
from ..tasks.task import Task


class PreciseBatchNorm(Callback):
    """Running statistics trail the weights and come from a few batches on one rank. These come from many, on all."""

    def __init__(self, batches: int = 200) -> None:
        require(isinstance(batches, int) and batches > 0, "batches", "a positive whole number", batches)
        self.batches = batches
        self._norms: list[Any] = []

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Frozen norms keep their statistics, which `torch.optim.swa_utils.update_bn` would reset.
        self._norms = [
            layer for layer in pl_module.modules() if layer.training and getattr(layer, "track_running_stats", False)
        ]

    @torch.no_grad()
    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert isinstance(pl_module, Task)
        if not self._norms:
            return
        before = [(norm.momentum, norm.num_batches_tracked.clone()) for norm in self._norms]
        try:
            for norm in self._norms:
                norm.train().reset_running_stats()
                norm.momentum = None  # the plain mean
            for batch in pl_module.loaders.more_training_batches(self.batches):
                with trainer.precision_plugin.forward_context():
                    pl_module.model(pl_module.training_input(batch))
        finally:
            for norm, (momentum, count) in zip(self._norms, before, strict=True):
                norm.eval().num_batches_tracked.copy_(count)
                norm.momentum = momentum
        for statistic in (each for norm in self._norms for each in (norm.running_mean, norm.running_var)):
            statistic.copy_(trainer.strategy.reduce(statistic, reduce_op="mean"))
