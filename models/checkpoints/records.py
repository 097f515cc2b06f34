"""timm's weight records: writes those of our image models, and reads any model's."""

from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import Any

import torch
from timm.data import ImageNetInfo, infer_imagenet_subset, resolve_model_data_config
from timm.models import PretrainedCfg, get_arch_name, get_pretrained_cfg
from torch import nn

from ... import moves
from ...errors import UnavailableError
from ..registry import is_ours, own_record


def weight_record(size: int, **fields: Any) -> dict[str, Any]:
    """ImageNet's usual preprocessing at this size. From 384 pixels up the authors resize without cropping."""
    uncropped = {"crop_pct": 1.0, "crop_mode": "squash"} if size >= 384 else {}
    return {"input_size": (3, size, size), "pool_size": (size // 32,) * 2, "classifier": "head", **uncropped, **fields}


def on_drive(file_id: str) -> str:
    return f"https://drive.google.com/file/d/{file_id}/view"


def find_record(name: str) -> PretrainedCfg | None:
    """None for a name that timm does not list, and for `hf-hub:` and `local-dir:`, which it resolves on loading."""
    if is_ours(name):
        return own_record(name)
    try:
        return None if ":" in name else get_pretrained_cfg(name)
    except RuntimeError as error:  # an unknown weight tag
        raise UnavailableError(str(error)) from error


def complete_interface(model: Any, name: str, num_classes: int | None, rebuild: Callable[..., nn.Module]) -> nn.Module:
    """Give a plain module that is registered with timm the record and the class count that timm's own have."""
    if not hasattr(model, "pretrained_cfg"):
        widths = _output_widths(model)
        num_classes = num_classes or next(reversed(widths.values()), 0)
        record = find_record(name) or PretrainedCfg(architecture=get_arch_name(name))
        model.pretrained_cfg = record.to_dict()
        model.pretrained_cfg["classifier"] = record.classifier or _find_heads(widths, num_classes, rebuild)
        if not hasattr(model, "num_classes"):
            model.num_classes = num_classes
    return model


def _output_widths(model: nn.Module) -> dict[str, int]:
    kinds = nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d
    return {name: len(layer.weight) for name, layer in model.named_modules() if isinstance(layer, kinds)}


def _find_heads(
    widths: dict[str, int], classes: int, rebuild: Callable[..., nn.Module]
) -> str | tuple[str, ...] | None:
    """A hidden layer may be as wide as the heads. Only they follow another class count."""
    heads = [name for name, width in widths.items() if width == classes]
    if len(heads) > 1:
        with torch.random.fork_rng(devices=[]):
            wider = _output_widths(rebuild(pretrained=False, num_classes=classes + 1))
        heads = [name for name in heads if wider.get(name) == classes + 1] or heads[-1:]
    return tuple(heads) if len(heads) > 1 else next(iter(heads), None)


def layer_names(entry: str | tuple[str, ...] | None) -> tuple[str, ...]:
    """A timm weight record names one layer, several or none."""
    return (entry,) if isinstance(entry, str) else tuple(entry or ())


def first_layers(name: str) -> tuple[str, ...]:
    record = find_record(name)
    return layer_names(record.first_conv if record else None)


def size_arguments(name: str, image_size: int | Sequence[int] | None) -> dict[str, Any]:
    """A model that takes one size only, as most vision transformers do, has to be built for it."""
    record = find_record(name)
    return {"img_size": image_size} if image_size and record and record.fixed_input_size else {}


def image_preprocessing(model: nn.Module, in_chans: int | None) -> dict[str, Any]:
    """timm's settings for the model's weights."""
    config = resolve_model_data_config(model)
    channels = in_chans or config["input_size"][0]
    preprocessing = {key: config[key] for key in ("interpolation", "crop_pct", "crop_mode")}
    preprocessing["input_size"] = [channels, *config["input_size"][1:]]
    return preprocessing | channel_statistics(config, channels)


def channel_statistics(record: Mapping[str, Any], channels: int) -> dict[str, list[float]]:
    """The record's mean and deviation, averaged if they are for another channel count."""
    return {
        key: list(record[key]) if len(record[key]) == channels else [fmean(record[key])] * channels
        for key in ("mean", "std")
    }


def imagenet_class_names(model: Any) -> list[str] | None:
    """In words, if the model has as many classes as one of ImageNet's sets."""
    if not (subset := infer_imagenet_subset(model)):
        return None
    imagenet = ImageNetInfo(subset)
    return [imagenet.index_to_description(index) for index in range(model.num_classes)]


__getattr__ = moves.attributes_of(__name__)
