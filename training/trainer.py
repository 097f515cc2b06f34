"""Builds Lightning's Trainer from the `trainer` config group."""

from dataclasses import asdict
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from .config import TrainerConfig


def build_trainer(config: TrainerConfig, **options: Any) -> Trainer:
    settings = asdict(config)
    # The task stops itself. Given a step limit, Lightning skips the start-of-epoch hooks on resuming.
    settings.pop("max_steps", None)
    if config.precision == "auto":
        on_gpu = config.accelerator in ("auto", "gpu", "cuda") and torch.cuda.is_available()
        has_bf16 = on_gpu and torch.cuda.is_bf16_supported(including_emulation=False)
        settings["precision"] = "bf16-mixed" if has_bf16 else "32-true"
    try:
        return Trainer(devices=1, enable_model_summary=False, num_sanity_val_steps=0, **settings, **options)
    except (MisconfigurationException, ValueError) as error:
        raise ValueError(
            f"cannot use trainer.accelerator={config.accelerator} with trainer.precision={config.precision}: {error}"
        ) from error


def check_trainer(config: TrainerConfig) -> None:
    """Raise now if Lightning is going to refuse the accelerator or the precision."""
    build_trainer(config, logger=False)
