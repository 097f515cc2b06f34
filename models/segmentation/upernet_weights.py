"""Builds `upernet_NAME`, and gives it the weights of a whole model or of its backbone alone."""

import inspect
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from timm.models import PretrainedCfg, get_arch_name
from torch import nn

from ...errors import InputError, UnavailableError
from ..checkpoints.checkpoint import Checkpoint
from ..checkpoints.download import check_downloadable, explaining_failures, fetch_weights
from ..checkpoints.loading import load_weights, try_layouts
from ..checkpoints.records import channel_statistics, find_record, layer_names, on_drive
from ..image import slak
from ..registry import is_ours
from .pyramid import takes_one_size
from .upernet import UPerNet

logger = logging.getLogger(__name__)

PREFIX = "upernet_"
_CLASSIFIERS = ("decode_head.conv_seg", "auxiliary_head.conv_seg")
_HEAD_ARGUMENTS = ("num_classes", "head_channels", "auxiliary", "drop_rate")
# What leaves the authors' files loadable.
_NEUTRAL_ARGUMENTS = {
    *("num_classes", "in_chans", "auxiliary", "drop_rate", "drop_path_rate", "output_stride", "norm_layer"),
    *("grow_kernels_to", "device", "dtype", "cache_dir"),
}
# With these, timm's transformers take images of any size.
_ANY_SIZE = {"dynamic_img_size": True, "dynamic_img_pad": True, "strict_img_size": False}


@dataclass(frozen=True)
class Ade20k:
    """One of the authors' models, and how they score it."""

    source: dict[str, str]  # fields of a timm weight record
    crop: int = 512
    short_side: int = 512  # to which an image is scaled
    window_stride: int | None = None  # between windows of the crop's size; None for the whole image at once


def _drive(file_id: str) -> dict[str, str]:
    return {"origin_url": on_drive(file_id)}


def _surf(share: str) -> dict[str, str]:
    return {"url": f"https://surfdrive.surf.nl/files/index.php/s/{share}/download"}


def _hub(repository: str, file: str) -> dict[str, str]:
    return {"hf_hub_id": repository, "hf_hub_filename": f"upernet_{file}.pth"}


_UNI, _DCN = "DingXiaoH/UniRepLKNet", "OpenGVLab/DCNv4"
ADE20K = {
    "unireplknet_t.ade20k": Ade20k(_hub(_UNI, "unireplknet_t_512_160k_ade20k_miou48.56")),
    "unireplknet_s.ade20k": Ade20k(_drive("1SBHvbK4zoPSZ827F5Sp209LYIh2T7Iew")),
    "unireplknet_s.ade20k_in22k": Ade20k(_drive("15dNuw34kia5qtt6UijcnutEktY05OrKH")),
    "unireplknet_s.ade20k_in22k_640": Ade20k(_drive("1WVmAQ8sKDeX0APS9Q88z4dZge31kHx2v"), 640, 640),
    "unireplknet_b.ade20k": Ade20k(_hub(_UNI, "unireplknet_b_in22k_640_160k_ade20k_miou53.52"), 640, 640),
    "unireplknet_l.ade20k": Ade20k(_drive("1Qev75aKZY5bNAM17cLecD2OoZwKf5DA7"), 640, 640),
    "unireplknet_xl.ade20k": Ade20k(_drive("1Ajwc7ZOk5eK19XX6VzgmAu2Wn0Dkb3jI"), 640, 640),
    "replknet_31b.ade20k": Ade20k(_drive("1ZV1CP1KzeSdH6_wKw4ytVe9BlCGHf89s")),
    "replknet_31b.ade20k_in22k_640": Ade20k(_drive("1W2W4nD2HzTsG_yP9ppLYAqMo3T3JHBNW"), 640, 512, 426),
    "replknet_31l.ade20k": Ade20k(_drive("1nrZ723LC3QYjcVHJm8jpOOcecfWMsjxL"), 640, 512, 426),
    "replknet_xl.ade20k": Ade20k(_drive("14GbBI8tdeEl_ECytDCdrfAfNm1McqMv4"), 640, 512, 426),
    "slak_tiny.ade20k": Ade20k(_surf("cc6Pqb7IZaecWMv"), 512, 512, 341),
    "slak_small.ade20k": Ade20k(_surf("HMLBXtKUDY6wyFF"), 512, 512, 341),
    "slak_base.ade20k": Ade20k(_surf("JDZ6dMBMZDxUHQG"), 512, 512, 341),
    "flash_internimage_t.ade20k": Ade20k(_hub(_DCN, "flash_internimage_t_512_160k_ade20k")),
    "flash_internimage_s.ade20k": Ade20k(_hub(_DCN, "flash_internimage_s_512_160k_ade20k")),
    "flash_internimage_b.ade20k": Ade20k(_hub(_DCN, "flash_internimage_b_512_160k_ade20k")),
    "flash_internimage_l.ade20k": Ade20k(_hub(_DCN, "flash_internimage_l_640_160k_ade20k"), 640, 640),
}


def create_upernet(
    name: str, pretrained: bool, checkpoint: Checkpoint | None, create_backbone: Callable[..., nn.Module], **kwargs: Any
) -> nn.Module:
    """A tag is the backbone's, or one of `ADE20K`. `create_backbone` is `create_model`."""
    if checkpoint is None and pretrained:
        checkpoint = _fetch_whole(name, kwargs)
    if checkpoint and _is_whole(checkpoint):
        return try_layouts(checkpoint, _CLASSIFIERS[:1], lambda whole: _load(name, whole, create_backbone, kwargs))
    model = _build(name, create_backbone, {"pretrained": pretrained, "checkpoint": checkpoint} | kwargs)
    if checkpoint or pretrained:
        origin = f"from {checkpoint.path}" if checkpoint else "with its pretrained weights"
        logger.warning("%s: only the backbone was loaded, %s; the heads start from random weights", name, origin)
    return model


def whole_model_name(name: str) -> str:
    """The name under which `pretrained=True` leaves no layer random."""
    if not (found := _authors_model(name)):
        raise UnavailableError(f"{name} has no pretrained weights for all its layers; train it, or name a checkpoint")
    return f"{found[0].architecture}.{found[0].tag}"


def check_has_heads(name: str, checkpoint: Checkpoint) -> None:
    if not _is_whole(checkpoint):
        raise InputError(f"checkpoint {checkpoint.path} holds no heads for {name}, only a backbone; train them first")


def _is_whole(checkpoint: Checkpoint) -> bool:
    return any(key.endswith(f"{_CLASSIFIERS[0]}.weight") for key in checkpoint.state_dict)


def _authors_model(name: str) -> tuple[PretrainedCfg, Ade20k] | None:
    architecture, _, tag = name.partition(".")
    tag = tag or "ade20k"
    if entry := ADE20K.get(f"{architecture.removeprefix(PREFIX)}.{tag}"):
        fields: Any = entry.source
        return PretrainedCfg(architecture=architecture, tag=tag, **fields), entry
    return None


def _fetch_whole(name: str, arguments: dict[str, Any]) -> Checkpoint | None:
    """None if the backbone's weights are to be taken instead."""
    if not (found := _authors_model(name)):
        return None
    record = found[0]
    if "." not in name and not (record.has_weights and _without_auto(arguments).keys() <= _NEUTRAL_ARGUMENTS):
        if not record.has_weights:
            logger.warning("%s: the whole ADE20K model is at %s; pass that file as checkpoint", name, record.origin_url)
        return None
    check_downloadable(record)
    with explaining_failures(name, record):
        weights = fetch_weights(record, arguments.get("cache_dir"))
    logger.warning("%s: took the whole model, as its authors trained it on ADE20K", name)
    return weights


def _load(name: str, whole: Checkpoint, create_backbone: Callable[..., nn.Module], given: dict[str, Any]) -> nn.Module:
    arguments = _arguments_in(whole, name) | _without_auto(whole.arguments_for(name)) | _without_auto(given)
    grow_to = arguments.pop("grow_kernels_to", None)
    model = _build(name, create_backbone, arguments)
    load_weights(model, whole if arguments["auxiliary"] else whole.without("auxiliary_head."), grow_to)
    return model


def _without_auto(arguments: dict[str, Any]) -> dict[str, Any]:
    """A whole model's file decides the width that was left open."""
    return {key: value for key, value in arguments.items() if (key, value) != ("head_channels", "auto")}


def _arguments_in(whole: Checkpoint, name: str) -> dict[str, Any]:
    weights = whole.state_dict
    shown: dict[str, Any] = {"auxiliary": f"{_CLASSIFIERS[1]}.weight" in weights}
    if (classifier := weights.get(f"{_CLASSIFIERS[0]}.weight")) is not None and classifier.ndim == 4:
        shown |= {"num_classes": classifier.shape[0], "head_channels": classifier.shape[1]}
    if name.startswith(f"{PREFIX}slak_"):
        shown |= slak.arguments_in({key.removeprefix("backbone."): value for key, value in weights.items()})
    return shown


def _build(name: str, create_backbone: Callable[..., nn.Module], arguments: dict[str, Any]) -> UPerNet:
    authors = _authors_model(name)
    backbone_name = (get_arch_name(name) if authors else name).removeprefix(PREFIX)
    for_backbone = {key: value for key, value in arguments.items() if key not in _HEAD_ARGUMENTS}
    for_backbone = _what_it_needs(backbone_name, create_backbone) | for_backbone
    backbone: Any = create_backbone(backbone_name, **for_backbone)
    record = backbone.pretrained_cfg
    model: Any = UPerNet(backbone, **{key: arguments[key] for key in _HEAD_ARGUMENTS if key in arguments})

    entry = authors[1] if authors else Ade20k({})
    channels = arguments.get("in_chans", record["input_size"][0])
    size = record["input_size"][1:] if takes_one_size(backbone) else (entry.crop, entry.crop)
    model.pretrained_cfg = {
        "architecture": get_arch_name(name),
        "tag": name.partition(".")[2],
        "num_classes": model.num_classes,
        "classifier": _CLASSIFIERS,
        "first_conv": tuple(f"backbone.{layer}" for layer in layer_names(record.get("first_conv"))),
        "input_size": (channels, *size),
        "fixed_input_size": takes_one_size(backbone),
        "interpolation": "bilinear",
        "short_side": entry.short_side,
        "window_stride": entry.window_stride,
        **channel_statistics(record, channels),
    }
    return model


def _what_it_needs(backbone_name: str, create_backbone: Callable[..., nn.Module]) -> dict[str, Any]:
    """The arguments without which one of timm's models cannot serve as a backbone."""
    record = find_record(backbone_name)
    if record is None or is_ours(backbone_name):
        return {}
    with torch.device("meta"):
        sample = create_backbone(backbone_name)
    if not hasattr(sample, "forward_intermediates"):
        return {"features_only": True}
    accepted = {key for each in type(sample).__mro__[:-1] for key in inspect.signature(each).parameters}
    return {key: value for key, value in _ANY_SIZE.items() if key in accepted}
