"""Grows a model's kernels as `model.kernel_size` asks, once the size that it trains at is known."""

import logging
from typing import Any

from torch import nn

from ...errors import InputError
from ...models import Description
from ...models.interpolation.interpolators import is_interpolator
from ...models.layers.growth import AS_SAVED, grow_kernels, grown_sizes
from ..config.schema import TrainConfig

logger = logging.getLogger(__name__)


def grow_as_configured(model: nn.Module, description: Description, config: TrainConfig) -> None:
    """One size is cut down to what each layer's map can use. A size for each stage is taken as it is."""
    if (size := config.model.kernel_size) is None:
        return
    if is_interpolator(config.model.name):
        raise InputError(f"model.kernel_size grows depthwise kernels, which {config.model.name} does not allow")
    grow_kernels(model, size, input_size=_training_size(description.preprocessing) if isinstance(size, int) else None)
    description.model_arguments["grow_kernels_to"] = AS_SAVED
    stages = grown_sizes(model)
    if stages:
        names = {stage: ["x".join(map(str, kernel)) for kernel in kernels] for stage, kernels in stages.items()}
        listed = ", ".join(f"{' and '.join(kernels)} in {stage}" for stage, kernels in names.items())
        logger.info("kernels grown to %s; new taps learn at %g of the rate", listed, config.optimizer.new_tap_rate)
    if isinstance(size, int) and (
        not stages or any(max(each) < size for kernels in stages.values() for each in kernels)
    ):
        logger.info(
            "taps that could only meet padding at this input size are left out; "
            "to keep them, give model.kernel_size a list with one size for each stage"
        )


def _training_size(preprocessing: dict[str, Any]) -> list[int] | None:
    shape = preprocessing.get("input_size")
    side = preprocessing.get("training_size")  # video models train on smaller crops than they are scored on
    return [*shape[:-2], side, side] if shape and side else shape
