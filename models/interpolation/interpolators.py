"""Builds the frame interpolators by name. They take two frames and give no logits, so timm does not list them."""

import inspect
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from timm.models import get_arch_name
from torch import nn

from ...errors import InputError
from ..checkpoints.checkpoint import Checkpoint, read_checkpoint
from ..checkpoints.download import load_from_url
from ..checkpoints.loading import load_weights, try_layouts
from . import sepconv, sepconv_base, sepconv_lite, sepconv_plus

logger = logging.getLogger(__name__)

_BUNDLED = Path(__file__).parents[1] / "weights"


@dataclass(frozen=True)
class Interpolator:
    network: Callable[..., nn.Module]
    weights: Mapping[str, str | Path]  # an address or a bundled file, by tag; the first is the default
    bytes_per_pixel: int  # the measured peak of a forward pass in fp32, rounded up; it decides when frames are tiled
    license: str
    origin_url: str = ""
    rename_key: Callable[[str], str] = str


INTERPOLATORS = {
    "sepconv_lite": Interpolator(
        sepconv_lite.SepConvLite,
        weights={"v2": _BUNDLED / "sepconv_lite.safetensors", "v1": _BUNDLED / "sepconv_lite.v1.safetensors"},
        bytes_per_pixel=1000,
        license="Apache-2.0",
    ),
    "sepconv_base": Interpolator(
        sepconv_base.SepConvBase,
        weights={"v1": _BUNDLED / "sepconv_base.safetensors"},
        bytes_per_pixel=1200,
        license="Apache-2.0",
    ),
    "sepconv": Interpolator(
        sepconv.SepConv,
        weights={
            "l1": "http://content.sniklaus.com/sepconv/network-l1.pytorch",
            "lf": "http://content.sniklaus.com/sepconv/network-lf.pytorch",
        },
        bytes_per_pixel=1200,
        license="academic use only",
        origin_url="https://github.com/sniklaus/sepconv-slomo",
        rename_key=sepconv.rename_key,
    ),
    "sepconv_plus": Interpolator(
        sepconv_plus.SepConvPlus,
        weights={"paper": "http://content.sniklaus.com/resepconv/network-paper.pytorch"},
        bytes_per_pixel=1200,
        license="Adobe Research License, non-commercial research only",
        origin_url="https://github.com/sniklaus/revisiting-sepconv",
    ),
}


def is_interpolator(model_name: str) -> bool:
    return get_arch_name(model_name) in INTERPOLATORS


def create_interpolator(
    name: str,
    pretrained: bool,
    checkpoint: Checkpoint | None,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
    **kwargs: Any,
) -> nn.Module:
    architecture, _, tag = name.partition(".")
    entry = INTERPOLATORS[architecture]
    tag = tag or next(iter(entry.weights))
    if tag not in entry.weights:
        raise InputError(f"unknown weights {tag!r} for {architecture}; it has {', '.join(entry.weights)}")
    arguments = {
        **(checkpoint.arguments_for(name) if checkpoint else {}),
        **{key: value for key, value in kwargs.items() if value is not None},
    }
    if unknown := sorted(arguments.keys() - inspect.signature(entry.network).parameters.keys()):
        raise TypeError(f"{architecture} is a frame interpolator and takes no {', '.join(unknown)}")

    source = entry.weights[tag]
    model: Any = entry.network(**arguments).to(device=device, dtype=dtype)
    model.pretrained_cfg = {
        "architecture": architecture,
        "tag": tag,
        "file" if isinstance(source, Path) else "url": str(source),
        "license": entry.license,
        "origin_url": entry.origin_url,
    }

    def load(weights: Checkpoint) -> None:
        renamed = {entry.rename_key(key): value for key, value in weights.state_dict.items()}
        load_weights(model, replace(weights, state_dict=renamed))

    if checkpoint:
        try_layouts(checkpoint, (), load)
    elif pretrained and isinstance(source, Path):
        load(read_checkpoint(source))
    elif pretrained:
        name = f"{architecture}.{tag}"
        logger.warning(
            "the weights of %s may not be used commercially. Licence: %s (%s)", name, entry.license, entry.origin_url
        )
        load_from_url(str(source), name, load)
    return model
