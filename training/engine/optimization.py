"""Prepares a model for training, and builds its optimizer and schedule from timm's."""

from typing import Any

from timm.layers import convert_sync_batchnorm
from timm.optim import create_optimizer_v2, get_optimizer_class, get_optimizer_info, list_optimizers
from timm.scheduler import CosineLRScheduler
from torch import nn
from torch.optim import Optimizer

from ...errors import InputError
from ...models.image.classifier import classifier_heads
from ...models.layers.growth import slow_new_taps
from ..config.schema import OptimizerConfig, TrainConfig


def check_optimizer(name: str) -> None:
    """Raise now if timm's optimizer of this name is not going to train."""
    if name not in (names := list_optimizers()):
        raise InputError(f"unknown optimizer.name {name!r}; timm has {', '.join(map(str, names))}")
    if get_optimizer_info(name).second_order:
        raise InputError(f"cannot use optimizer.name={name}: it needs second derivatives of the loss")
    try:
        get_optimizer_class(name)
    except (AssertionError, ImportError) as error:
        raise InputError(f"cannot use optimizer.name={name}: {error}") from error


def prepare_model(model: Any, config: TrainConfig) -> None:
    """Apply, in place, the settings that change how a model trains and leave its state dict as it is."""
    model.train()
    if config.trainer.syncs_batchnorm:
        convert_sync_batchnorm(model)  # Lightning's own conversion drops the activation of timm's BatchNormAct2d
    if config.model.grad_checkpointing:
        try:
            model.set_grad_checkpointing(True)
        except (AssertionError, AttributeError, NotImplementedError) as error:
            raise InputError(f"{config.model.name} does not support model.grad_checkpointing=true") from error
    if config.model.freeze_backbone:
        if not hasattr(model, "get_classifier"):
            raise InputError(f"model.freeze_backbone=true needs a classifier, and {config.model.name} has none")
        model.requires_grad_(False).eval()  # or BatchNorm's statistics would still move
        for head in classifier_heads(model):
            head.requires_grad_(True).train()


def create_optimizer(model: nn.Module, recipe: OptimizerConfig, may_fuse: bool) -> Optimizer:
    options: dict[str, Any] = {"fused": True} if may_fuse and recipe.name in ("adam", "adamw") else {}
    optimizer = create_optimizer_v2(
        model, recipe.name, recipe.lr, recipe.weight_decay, layer_decay=recipe.layer_decay, **options
    )
    slow_new_taps(optimizer, model, recipe.new_tap_rate)
    return optimizer


def create_schedule(optimizer: Optimizer, recipe: OptimizerConfig, steps: int) -> CosineLRScheduler:
    """Its `step_update` sets the rates, and is also what applies the layer decay."""
    warmup = int(steps * recipe.warmup_fraction)
    return CosineLRScheduler(
        optimizer,
        t_initial=steps - warmup,
        warmup_t=warmup,
        warmup_lr_init=recipe.lr / (warmup + 1),
        warmup_prefix=True,
        t_in_epochs=False,
    )
