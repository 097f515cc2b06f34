"""An exponential moving average (EMA) of the weights, which takes the model's place in validation."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer

from ...ops import torch_internals
from ..engine.loaders import Batch
from ..tasks.task import Task

EMA_KEY = "state_dict_ema"  # timm's name; its loader and ours both prefer it to `state_dict`


class WeightAverage(Callback):
    """Lightning's and timm's versions copy the whole module, and walk through both on every step."""

    def __init__(self, decay: float) -> None:
        self.decay = decay
        self.average: dict[str, torch.Tensor] = {}
        self._pairs: tuple[list[torch.Tensor], list[torch.Tensor]] = [], []  # empty during a sanity check

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert isinstance(pl_module, Task)
        self._live = pl_module.model.state_dict()
        start = self.average or self._live
        floats = {key: value for key, value in self._live.items() if value.is_floating_point()}
        self.average = {key: torch.empty_like(value).copy_(start[key]) for key, value in floats.items()}
        self._pairs = list(self.average.values()), list(floats.values())
        self._step = trainer.global_step

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Batch, batch_idx: int
    ) -> None:
        if trainer.global_step > self._step:
            self._step = trainer.global_step
            # The warm-up: early on the average spans about a tenth of the steps so far, so short runs gain too.
            decay = min(self.decay, self._step / (self._step + 9))
            torch_internals.foreach_lerp_(*self._pairs, 1 - decay)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._swap()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._swap()

    @contextmanager
    def in_the_model(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if "optimizer_states" in checkpoint:
            checkpoint[EMA_KEY] = self._live | self.average

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self.average = checkpoint.get(EMA_KEY, {})

    def _swap(self) -> None:
        for average, live in zip(*self._pairs, strict=True):
            held = live.clone()
            live.copy_(average)
            average.copy_(held)
