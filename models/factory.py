"""Builds a model from its name, or from a checkpoint alone."""

import difflib
import logging
import os
from functools import partial
from typing import Any

import timm
from timm.models import get_arch_name
from torch import nn

from ..errors import InputError, UnavailableError, UserError
from ..ops import accelerate
from .checkpoints.checkpoint import Checkpoint, Description, import_advice, read_checkpoint
from .checkpoints.download import explaining_failures
from .checkpoints.loading import load_weights, try_layouts
from .checkpoints.records import complete_interface, find_record, first_layers, layer_names
from .image import slak
from .image.features import extract_features
from .interpolation.interpolators import INTERPOLATORS, create_interpolator, is_interpolator
from .layers.growth import AS_SAVED, check_kernel_size, grow_kernels
from .registry import build_registered, is_ours
from .segmentation.mednext import VARIANTS as MEDNEXTS
from .segmentation.mednext import create_mednext
from .segmentation.segmenters import is_segmenter, takes_volumes
from .segmentation.upernet_weights import PREFIX as UPERNET_PREFIX
from .segmentation.upernet_weights import create_upernet
from .video.clips import takes_clips

logger = logging.getLogger(__name__)

_FEATURE_ARGUMENTS = ("features_only", "out_indices", "feature_cls")


def create_model(
    name: str, pretrained: bool = False, checkpoint: str | os.PathLike[str] | Checkpoint | None = None, **kwargs: Any
) -> nn.Module:
    """Build one of our models or any of timm's, with its depthwise layers on our operators.

    Args:
        name: A timm name, a frame interpolator's or a segmentation model's, with or without a weight tag.
        pretrained: Fetch the authors' weights, or say how to where they have no direct address.
        checkpoint: An official file, a timm file or one of ours. It takes the place of `pretrained`.
        **kwargs: For `timm.create_model`. The class count defaults to the checkpoint's; so do all constructor
            arguments if the checkpoint is ours. Another `num_classes` or `in_chans` is adapted and logged.
            `grow_kernels_to=31` pads the depthwise kernels with zeros, as `grow_kernels` does, and
            `"checkpoint"` to the sizes in that file.
            An interpolator takes its constructor's arguments, `device` and `dtype`.
    """
    if checkpoint is not None and not isinstance(checkpoint, Checkpoint):
        checkpoint = read_checkpoint(checkpoint)
    _check_name(name, checkpoint)
    if is_interpolator(name):
        return create_interpolator(name, pretrained, checkpoint, **kwargs)
    kwargs = {key: value for key, value in kwargs.items() if value is not None}
    if is_segmenter(name):
        return accelerate(_segmenter(name, pretrained, checkpoint, kwargs))
    if checkpoint is not None:
        return accelerate(try_layouts(checkpoint, first_layers(name), partial(_from_checkpoint, name, kwargs)))
    grow_to = _take_growth(kwargs)  # before any download
    model = _pretrained(name, kwargs) if pretrained else _timm_model(name, **kwargs)
    if grow_to is not None:
        grow_kernels(model, grow_to)
    return accelerate(model)


def load_model(checkpoint: str | os.PathLike[str] | Checkpoint) -> nn.Module:
    """Rebuild the model of a widekernel checkpoint, in eval mode.

    Its `pretrained_cfg` holds the class names (`label_names`) and the preprocessing, where timm's tools look for them.
    """
    if not isinstance(checkpoint, Checkpoint):
        checkpoint = read_checkpoint(checkpoint)
    return create_model(checkpoint.require_description().model_name, checkpoint=checkpoint).eval()


def _timm_model(name: str, **kwargs: Any) -> nn.Module:
    """timm refuses arguments, tags and downloaded files with built-in errors. Its `TypeError`s and assertions pass."""
    try:
        build = partial(build_registered, name, **kwargs)
        return complete_interface(build(), name, kwargs.get("num_classes"), build)
    except (ValueError, KeyError, RuntimeError) as error:
        # A listed model must build with its defaults, so that failure is not the user's.
        if isinstance(error, UserError) or (not kwargs and name in timm.list_models()):
            raise
        kind = UnavailableError if isinstance(error, RuntimeError) else InputError
        cause = f"unknown name {error}" if isinstance(error, KeyError) else error
        raise kind(f"cannot build {name}: {cause}") from error


def _pretrained(name: str, kwargs: dict[str, Any]) -> nn.Module:
    with explaining_failures(name, find_record(name)):
        model = _timm_model(name, pretrained=True, **kwargs)
    _report_adaptation(name, kwargs)
    return model


def _segmenter(name: str, pretrained: bool, checkpoint: Checkpoint | None, kwargs: dict[str, Any]) -> nn.Module:
    _take_growth(dict(kwargs), from_file=checkpoint is not None)  # before any download
    backbone = name.removeprefix(UPERNET_PREFIX)
    if takes_volumes(name):
        model = create_mednext(name, pretrained, checkpoint, **kwargs)
    elif takes_clips(backbone) or is_interpolator(backbone) or is_segmenter(backbone):
        raise InputError(f"{name}: UPerNet needs an image classifier as its backbone")
    else:
        model = create_upernet(name, pretrained, checkpoint, create_model, **kwargs)
    if checkpoint and checkpoint.describes(name):
        _record_description(model, checkpoint.require_description(), model.num_classes)
    return model


def _take_growth(kwargs: dict[str, Any], from_file: bool = False) -> Any:
    if (size := kwargs.pop("grow_kernels_to", None)) is not None and not (from_file and size == AS_SAVED):
        check_kernel_size(size)
    return size


def _from_checkpoint(name: str, kwargs: dict[str, Any], checkpoint: Checkpoint) -> nn.Module:
    kwargs = _arguments_in(checkpoint, name) | kwargs
    grow_to = _take_growth(kwargs, from_file=True)
    classifier_arguments = {key: value for key, value in kwargs.items() if key not in _FEATURE_ARGUMENTS}
    model: Any = _timm_model(name, **classifier_arguments)
    fresh_form = _shapes(model)
    load_weights(model, checkpoint, grow_to)
    if kwargs.get("features_only") and _shapes(model) == fresh_form:
        # timm's feature wrappers rename and drop layers, so the checked weights have to go in before it wraps.
        overlay: Any = {"state_dict": model.state_dict(), "first_conv": None}
        model = _timm_model(name, pretrained=True, **kwargs | {"pretrained_cfg_overlay": overlay})
        model.pretrained_cfg.pop("state_dict")
    elif kwargs.get("features_only"):
        if not hasattr(model, "forward_intermediates"):
            raise InputError(f"features_only cannot be used with a grown or merged {name}")
        record = model.pretrained_cfg
        model = extract_features(model, kwargs.get("out_indices"), kwargs.get("feature_cls", "getter"))
        model.pretrained_cfg = model.default_cfg = record
    if checkpoint.description:
        _record_description(model, checkpoint.description, kwargs["num_classes"])
    return model


def _record_description(model: Any, description: Description, num_classes: Any) -> None:
    model.pretrained_cfg.update(description.preprocessing)
    if num_classes == len(description.class_names):
        model.pretrained_cfg.update(num_classes=num_classes, label_names=description.class_names)


def _shapes(model: nn.Module) -> dict[str, Any]:
    return {key: value.shape for key, value in model.state_dict().items()}


def _arguments_in(checkpoint: Checkpoint, name: str) -> dict[str, Any]:
    """The constructor arguments that the file's tensors show, and those that it records."""
    shown = slak.arguments_in(checkpoint.state_dict) if name.startswith("slak_") else {}
    return {"num_classes": _count_classes(name, checkpoint), **shown, **checkpoint.arguments_for(name)}


def _report_adaptation(name: str, kwargs: dict[str, Any]) -> None:
    """timm adapts downloaded weights without a warning."""
    if is_ours(name) or (record := find_record(name)) is None:
        return
    if (classes := kwargs.get("num_classes")) and classes != record.num_classes:
        logger.warning(
            "%s: adapted from %d classes to %d; the classifier starts from random weights",
            *(name, record.num_classes, classes),
        )
    if (channels := kwargs.get("in_chans")) and channels != record.input_size[0]:
        logger.warning("%s: adapted from %d input channels to %d", name, record.input_size[0], channels)


def _check_name(name: str, checkpoint: Checkpoint | None = None) -> None:
    if ":" in name:  # hf-hub: or local-dir:, which timm resolves
        return
    if not timm.is_model(name) and not is_interpolator(name) and not is_segmenter(name):
        if checkpoint and checkpoint.describes(name) and (modules := checkpoint.require_description().imports):
            raise InputError(f"checkpoint {checkpoint.path} holds {name}, {import_advice(modules)}")
        close = difflib.get_close_matches(get_arch_name(name), [*timm.list_models(), *INTERPOLATORS, *MEDNEXTS])
        raise InputError(f"unknown model {name!r}" + (f"; did you mean {', '.join(close)}?" if close else ""))


def _count_classes(name: str, checkpoint: Checkpoint) -> int | None:
    record = find_record(name)
    for layer in layer_names(record.classifier if record else None):
        if (weight := checkpoint.state_dict.get(f"{layer}.weight")) is not None:
            return len(weight)
    return None
