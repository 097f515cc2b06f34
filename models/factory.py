"""Builds a model from its name, or from a checkpoint alone."""

import difflib
import os
from typing import Any

import timm
from timm.models import get_arch_name, get_pretrained_cfg
from torch import nn

from ..ops import accelerate
from .checkpoint import Checkpoint, read_checkpoint
from .interpolators import INTERPOLATORS, create_interpolator
from .loading import layer_names, load_weights

_FEATURE_ARGUMENTS = ("features_only", "out_indices", "feature_cls")


def create_model(
    name: str, pretrained: bool = False, checkpoint: str | os.PathLike[str] | Checkpoint | None = None, **kwargs: Any
) -> nn.Module:
    """Build one of our models or any of timm's, with its depthwise layers on our operators.

    Args:
        name: A timm name or a frame interpolator's, with or without a weight tag.
        pretrained: Fetch the authors' weights, or say how to where they have no direct address.
        checkpoint: An official file, a timm file or one of ours. It takes the place of `pretrained`.
        **kwargs: For `timm.create_model`. The class count defaults to the checkpoint's; so do all constructor
            arguments if the checkpoint is ours. Another `num_classes` or `in_chans` is adapted and logged.
            An interpolator takes its constructor's arguments, `device` and `dtype`.
    """
    _check_name(name)
    if checkpoint is not None and not isinstance(checkpoint, Checkpoint):
        checkpoint = read_checkpoint(checkpoint)
    if get_arch_name(name) in INTERPOLATORS:
        return create_interpolator(name, pretrained, checkpoint, **kwargs)
    if checkpoint is None:
        return accelerate(timm.create_model(name, pretrained, **kwargs))

    kwargs = {
        "num_classes": _count_classes(name, checkpoint),
        **checkpoint.arguments_for(name),
        **{key: value for key, value in kwargs.items() if value is not None},
    }
    classifier_arguments = {key: value for key, value in kwargs.items() if key not in _FEATURE_ARGUMENTS}
    model: Any = timm.create_model(name, **classifier_arguments)
    load_weights(model, checkpoint)
    if kwargs.get("features_only"):
        # timm's feature wrappers rename and drop layers, so the checked weights have to go in before it wraps.
        kwargs["pretrained_cfg_overlay"] = {"state_dict": model.state_dict(), "first_conv": None}
        model = timm.create_model(name, pretrained=True, **kwargs)
        model.pretrained_cfg.pop("state_dict")
    if description := checkpoint.description:
        model.pretrained_cfg.update(description.preprocessing)
        if kwargs["num_classes"] == len(description.class_names):
            model.pretrained_cfg.update(num_classes=kwargs["num_classes"], label_names=description.class_names)
    return accelerate(model)


def load_model(checkpoint: str | os.PathLike[str] | Checkpoint) -> nn.Module:
    """Rebuild the model of a widekernel checkpoint, in eval mode.

    Its `pretrained_cfg` holds the class names (`label_names`) and the preprocessing, where timm's tools look for them.
    """
    if not isinstance(checkpoint, Checkpoint):
        checkpoint = read_checkpoint(checkpoint)
    return create_model(checkpoint.require_description().model_name, checkpoint=checkpoint).eval()


def _check_name(name: str) -> None:
    if ":" in name:  # hf-hub: or local-dir:, which timm resolves
        return
    if not timm.is_model(name) and get_arch_name(name) not in INTERPOLATORS:
        close = difflib.get_close_matches(get_arch_name(name), [*timm.list_models(), *INTERPOLATORS])
        raise ValueError(f"unknown model {name!r}" + (f"; did you mean {', '.join(close)}?" if close else ""))


def _count_classes(name: str, checkpoint: Checkpoint) -> int | None:
    record = None if ":" in name else get_pretrained_cfg(name)
    for layer in layer_names(record.classifier if record else None):
        if (weight := checkpoint.state_dict.get(f"{layer}.weight")) is not None:
            return len(weight)
    return None
