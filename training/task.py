"""What training any model involves: optimizer, schedule, a check on the loss, and a self-contained checkpoint."""

import time
from typing import Any

import torch
from lightning import LightningModule
from timm.optim import create_optimizer_v2, get_optimizer_class, get_optimizer_info, list_optimizers
from timm.scheduler import CosineLRScheduler
from torch import Tensor, nn

from ..models import Description
from ..models.checkpoint import DESCRIPTION_KEY
from .config import TrainConfig

Batch = tuple[Tensor, Tensor]


def check_optimizer(name: str) -> None:
    """Raise now if timm's optimizer of this name is not going to train."""
    if name not in (names := list_optimizers()):
        raise ValueError(f"unknown optimizer.name {name!r}; timm has {', '.join(map(str, names))}")
    if get_optimizer_info(name).second_order:
        raise ValueError(f"cannot use optimizer.name={name}: it needs second derivatives of the loss")
    try:
        get_optimizer_class(name)
    except (AssertionError, ImportError) as error:
        raise ValueError(f"cannot use optimizer.name={name}: {error}") from error


class Task(LightningModule):
    """A subclass gives `compute_loss` and `validation_step`, and fills `scores` at the end of each validation."""

    monitor: str  # the entry of `scores` that picks the best checkpoint; higher is better

    def __init__(self, model: nn.Module, description: Description, config: TrainConfig | None = None) -> None:
        super().__init__()
        self.model = model
        self.description = description
        self.config = config  # None when only scoring
        self.scores: dict[str, float] = {}
        self.trained_samples = 0
        self.training_seconds = 0.0

    def compute_loss(self, batch: Batch) -> Tensor:
        raise NotImplementedError

    def configure_optimizers(self) -> torch.optim.Optimizer:
        assert self.config is not None
        recipe, limits = self.config.optimizer, self.config.trainer
        optimizer = create_optimizer_v2(self.model, recipe.name, recipe.lr, recipe.weight_decay)
        self.trainer.fit_loop.setup_data()  # counts the batches
        steps_per_epoch = int(self.trainer.num_training_batches)
        steps = limits.max_epochs * steps_per_epoch if limits.max_epochs > 0 else limits.max_steps
        warmup = int(steps * recipe.warmup_fraction)
        # Kept from Lightning, which would restore the old length into a resumed run that was given more epochs.
        self.schedule = CosineLRScheduler(
            optimizer,
            t_initial=steps - warmup,
            warmup_t=warmup,
            warmup_lr_init=recipe.lr / (warmup + 1),
            warmup_prefix=True,
            t_in_epochs=False,
        )
        return optimizer

    def on_train_start(self) -> None:
        self._stop_at_step_limit()

    def on_train_epoch_start(self) -> None:
        self._clock = time.perf_counter()

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        self.schedule.step_update(self.global_step)

    def training_step(self, batch: Batch) -> Tensor:
        loss = self.compute_loss(batch)
        self.log("train/loss", loss, prog_bar=True)
        self.log("train/lr", self.schedule.optimizer.param_groups[0]["lr"])
        return loss

    def on_train_batch_end(self, outputs: Any, batch: Batch, batch_idx: int) -> None:
        # Here and not in training_step, where reading the loss would leave a GPU idle before the backward pass.
        if not outputs["loss"].isfinite():
            raise FloatingPointError(
                f"the training loss is {outputs['loss'].item()} at step {self.global_step}; no checkpoint was "
                "changed. Try a lower optimizer.lr"
            )
        now = time.perf_counter()
        self.training_seconds += now - self._clock
        self.trained_samples += len(batch[0])
        self._clock = now
        self._stop_at_step_limit()

    def _stop_at_step_limit(self) -> None:
        assert self.config is not None
        if 0 < self.config.trainer.max_steps <= self.global_step:
            self.trainer.should_stop = True  # Lightning still validates the unfinished epoch

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # Under the model's own keys, so that timm and plain PyTorch can load the file too.
        checkpoint["state_dict"] = self.model.state_dict()
        checkpoint[DESCRIPTION_KEY] = self.description.to_dict()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["state_dict"] = {f"model.{key}": value for key, value in checkpoint["state_dict"].items()}
