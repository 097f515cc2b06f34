"""Prepares a model for training, and builds its optimizer and schedule from timm's."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from timm.layers import convert_sync_batchnorm
from timm.optim import create_optimizer_v2, get_optimizer_class, get_optimizer_info, list_optimizers
from timm.scheduler import create_scheduler_v2
from timm.scheduler.scheduler import Scheduler
from torch import nn
from torch.optim import Optimizer

from ...errors import InputError
from ...models.image.classifier import classifier_heads
from ...models.layers.growth import slow_new_taps
from ...models.segmentation.upernet import UPerNet
from ..config.overrides import unknown_key
from ..config.schema import OptimizerConfig, TrainConfig

_CYCLES = ("min_lr", "cycle_mul", "cycle_decay", "cycle_limit")
_NOISE = ("noise", "noise_pct", "noise_std", "noise_seed")
# timm's schedules that depend on the step alone, and the arguments that each reads. timm ignores any other.
_SCHEDULES = {
    "cosine": (*_CYCLES, "k_decay", "num_epochs"),
    "tanh": (*_CYCLES, "num_epochs"),
    "poly": (*_CYCLES, "k_decay", "decay_rate", "num_epochs"),
    "step": ("decay_epochs", "decay_rate"),
    "multistep": ("decay_milestones", "decay_rate"),
    "wsd": ("min_lr", "decay_epochs", "decay_fn"),
    "rsqrt": ("min_lr", "decay_epochs", "decay_fn", "stable_timescale"),
    "constant": (),
}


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


def check_recipe(recipe: OptimizerConfig) -> None:
    """Raise now if the optimizer or the schedule is going to refuse an argument, or to ignore it."""
    check_optimizer(recipe.name)
    info, arguments = get_optimizer_info(recipe.name), _optimizer_arguments(recipe)
    taken = {*inspect.signature(get_optimizer_class(recipe.name, bind_defaults=False)).parameters} - {"params"}
    taken -= {key for key, has in (("betas", info.has_betas), ("eps", info.has_eps)) if not has}
    taken -= set() if info.has_momentum else {"momentum"}
    for key in arguments.keys() - taken:
        known = [f"optimizer.{name}" for name in (*vars(recipe), *taken) if name != key]
        problem = f"optimizer.name={recipe.name} has no {key}"
        raise InputError(problem if hasattr(recipe, key) else f"{unknown_key(f'optimizer.{key}', known)} ({problem})")
    if recipe.schedule not in _SCHEDULES:
        raise InputError(f"optimizer.schedule must be one of {', '.join(_SCHEDULES)}, got {recipe.schedule!r}")
    for key in recipe.schedule_arguments.keys() - {*(usable := (*_SCHEDULES[recipe.schedule], "warmup_lr", *_NOISE))}:
        raise InputError(f"optimizer.schedule={recipe.schedule} has no argument {key}, only {', '.join(usable)}")
    if arguments:
        try:
            weight = nn.Parameter(torch.ones(2, 2))
            weight.grad = torch.ones(2, 2)
            create_optimizer_v2([weight], recipe.name, recipe.lr, recipe.weight_decay, **arguments).step()
        except (AssertionError, IndexError, RuntimeError, TypeError, ValueError) as error:
            raise InputError(f"optimizer.name={recipe.name} refuses {arguments}: {error}") from error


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
        if not (heads := _heads(model)):
            raise InputError(f"model.freeze_backbone=true needs a classifier, and {config.model.name} has none")
        model.requires_grad_(False).eval()  # or BatchNorm's statistics would still move
        for head in heads:
            head.requires_grad_(True).train()
        model.training = isinstance(model, UPerNet)  # which runs its auxiliary head only in train mode


def create_optimizer(model: nn.Module, recipe: OptimizerConfig, may_fuse: bool) -> Optimizer:
    options = _optimizer_arguments(recipe)
    if may_fuse and recipe.name in ("adam", "adamw") and not options.get("foreach"):
        options.setdefault("fused", True)
    optimizer = create_optimizer_v2(
        model, recipe.name, recipe.lr, recipe.weight_decay, layer_decay=recipe.layer_decay, **options
    )
    if recipe.backbone_rate != 1:
        _slow_backbone(optimizer, model, recipe.backbone_rate)
    slow_new_taps(optimizer, model, recipe.new_tap_rate)
    return optimizer


def _heads(model: nn.Module) -> Sequence[nn.Module]:
    return model.heads() if isinstance(model, UPerNet) else classifier_heads(model)


def _slow_backbone(optimizer: Optimizer, model: nn.Module, rate: float) -> None:
    """Splits each group in two. timm's schedules multiply a group's rate by its `lr_scale`."""
    in_heads = {weight for head in _heads(model) for weight in head.parameters()}
    groups = []
    for group in optimizer.param_groups:
        for is_head, scale in ((False, rate), (True, 1.0)):
            if weights := [weight for weight in group["params"] if (weight in in_heads) == is_head]:
                groups.append(group | {"params": weights, "lr_scale": scale * group.get("lr_scale", 1.0)})
    optimizer.param_groups[:] = groups


def create_schedule(optimizer: Optimizer, recipe: OptimizerConfig, steps: int, steps_per_epoch: int = 1) -> Scheduler:
    """Its `step_update` sets the rates, and is also what applies the layer decay."""
    name, warmup = recipe.schedule, int(steps * recipe.warmup_fraction)
    # timm is told that an epoch is one step. Its own defaults are for 300 epochs.
    options: dict[str, Any] = {"num_epochs": steps - warmup, "decay_milestones": [steps * 0.5, steps * 0.75]}
    options["decay_epochs"] = max(1, round(steps / 3 if name == "step" else 0.2 * (steps - warmup)))
    options["warmup_lr"] = recipe.lr / (warmup + 1)
    options["decay_rate"] = 1.0 if name == "poly" else 0.1  # for poly, the power
    try:
        for key, value in recipe.schedule_arguments.items():
            if key == "decay_milestones":
                value = sorted(epoch * steps_per_epoch for epoch in value)
            elif key in ("num_epochs", "decay_epochs", "stable_timescale"):
                value = max(1, round(value * steps_per_epoch))
            options[key] = value
        schedule, _ = create_scheduler_v2(
            optimizer,
            name,
            warmup_epochs=warmup,
            warmup_prefix=name not in ("step", "multistep"),  # whose epochs count from the run's start
            step_on_epochs=False,
            updates_per_epoch=1,
            **options,
        )
        for step in (steps - 1, 0):  # a wrong value would otherwise show only after the warm-up
            schedule.step_update(step)
    except (AssertionError, TypeError, ValueError) as error:
        raise InputError(f"cannot use optimizer.schedule={name} with {recipe.schedule_arguments}: {error}") from error
    return schedule


def _optimizer_arguments(recipe: OptimizerConfig) -> dict[str, Any]:
    named = {"momentum": recipe.momentum, "betas": recipe.betas and tuple(recipe.betas)}
    return {key: value for key, value in (named | recipe.extra).items() if value is not None}
