"""Widens a model's depthwise kernels by padding them with zeros, which leaves its outputs as they were."""

from typing import Any

import torch.nn.functional as F
from timm.layers import Conv2dSame
from torch import Tensor, nn

from ...errors import InputError
from ...ops import accelerate
from .merging import Mergeable, is_plain_convolution

MAX_KERNEL_SIZE = 255


def check_kernel_size(size: Any, name: str = "the kernel size to grow to") -> None:
    if not isinstance(size, int) or size % 2 == 0 or not 3 <= size <= MAX_KERNEL_SIZE:
        raise InputError(f"{name} must be an odd number from 3 to {MAX_KERNEL_SIZE}, got {size!r}")


def grow_kernels(model: nn.Module, size: int) -> list[str]:
    """Grow the depthwise kernels of `model` to `size` in place, and return the names of the layers that changed.

    A strip grows only in length, and a 3-D kernel not in time.
    Larger kernels stay, as do 1x1 ones and the side branches of our own models.
    Do it before making an optimizer: the grown weights are new parameters.
    """
    check_kernel_size(size)
    beside = {branch for layer in model.modules() if isinstance(layer, Mergeable) for branch in layer.side_branches()}
    layers: dict[str, Any] = {
        name: layer for name, layer in model.named_modules() if _can_grow(layer) and layer not in beside
    }
    if not layers:
        raise InputError(f"cannot grow kernels to {size}: {type(model).__name__} has no depthwise convolution to grow")
    if (smallest := min(max(layer.kernel_size[-2:]) for layer in layers.values())) > size:
        raise InputError(f"cannot grow kernels to {size}: the smallest of {type(model).__name__} is already {smallest}")
    accelerate(model)
    return [name for name, layer in layers.items() if _grow(layer, size)]


def pad_kernel(weight: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Centre `weight` in zeros of this height and width. A kernel that cannot be centred comes back unchanged."""
    rows, columns = (new - old for new, old in zip(shape[-2:], weight.shape[-2:], strict=True))
    if min(rows, columns) < 0 or rows % 2 or columns % 2:
        return weight
    return F.pad(weight, (columns // 2, columns // 2, rows // 2, rows // 2))


def _can_grow(layer: nn.Module) -> bool:
    return (
        isinstance(layer, (nn.Conv2d, nn.Conv3d))
        and is_plain_convolution(layer)
        and layer.groups == layer.in_channels > 1
        and max(layer.kernel_size[-2:]) > 1
        and layer.padding_mode == "zeros"  # the others cannot pad by more than the map's size
    )


def _grow(layer: Any, size: int) -> bool:
    *frames, height, width = layer.kernel_size
    length = max(height, width)
    margins = [0] * len(frames) + [max(size - length, 0) // 2 if side == length else 0 for side in (height, width)]
    if not any(margins):
        return False
    layer.kernel_size = tuple(side + 2 * margin for side, margin in zip(layer.kernel_size, margins, strict=True))
    layer.weight = nn.Parameter(pad_kernel(layer.weight.detach(), layer.kernel_size), layer.weight.requires_grad)
    if layer.padding != "same" and not isinstance(layer, Conv2dSame):  # those two work it out from the kernel
        padding = [0] * len(margins) if layer.padding == "valid" else layer.padding
        layer.padding = tuple(
            old + margin * dilation for old, margin, dilation in zip(padding, margins, layer.dilation, strict=True)
        )
    return True
