"""timm's `norm_layer` argument: puts a norm of the user's choice in the place of a model's own."""

from collections.abc import Callable
from typing import Any

import torch
from timm.layers import get_norm_layer
from torch import nn

from ...errors import InputError

NormLayer = str | Callable[[int], nn.Module]  # one of timm's names, or what makes a norm from a channel count


def replace_norms(model: nn.Module, kinds: type | tuple[type, ...], norm_layer: NormLayer, axes: int = 2) -> None:
    """Replace the fresh layers of these kinds. Each new one starts with the scale of the old."""
    make = _resolve(norm_layer)
    old_layers: dict[str, Any] = {name: layer for name, layer in model.named_modules() if isinstance(layer, kinds)}
    for index, (name, old) in enumerate(old_layers.items()):
        if index == 0:
            _try_out(make, len(old.weight), axes)
        new: Any = make(len(old.weight)).to(old.weight.device, old.weight.dtype)
        if (scale := getattr(new, "weight", None)) is not None and scale.shape == old.weight.shape:
            with torch.no_grad():
                scale.mul_(old.weight)
        model.set_submodule(name, new)


def _resolve(norm_layer: Any) -> Callable[[int], nn.Module]:
    if not isinstance(norm_layer, str):
        return norm_layer
    try:
        return get_norm_layer(norm_layer)
    except KeyError:
        raise InputError(f"timm knows no norm_layer {norm_layer!r}; it has 'groupnorm' and 'layernorm2d'") from None


def _try_out(make: Callable[[int], nn.Module], channels: int, axes: int) -> None:
    """A norm over the last axis would pass unnoticed wherever a map is as wide as it has channels."""
    try:
        with torch.device("cpu"), torch.no_grad():
            make(channels).eval()(torch.ones(2, channels, *[2] * (axes - 1), channels + 1))
    except (TypeError, ValueError, RuntimeError, AssertionError) as error:
        shape = "(N, C, H, W)" if axes == 2 else "(N, C, T, H, W)"
        raise InputError(
            f"norm_layer must take a channel count and make a layer for {shape} maps, as nn.SyncBatchNorm and "
            f"'groupnorm' do; with {channels} channels: {error}"
        ) from error
