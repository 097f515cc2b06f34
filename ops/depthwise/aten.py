"""The definition's three passes one by one, for the backend `torch` inside the registered operators."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import layout, torch_internals
from . import definition
from .geometry import Geometry, Sizes


def surplus(geometry: Geometry) -> Sizes:
    """Per axis, the length of the input with `padding` on both sides, minus the length that the taps reach."""
    g = geometry
    axes = zip(g.size, g.out_size, g.kernel, g.stride, g.padding, g.dilation, strict=True)
    return tuple(
        size + 2 * padding - (out - 1) * stride - (taps - 1) * dilation - 1
        for size, out, taps, stride, padding, dilation in axes
    )


def _uneven_zeros(geometry: Geometry) -> list[tuple[int, int]]:
    """Per axis, the zeros before and after the input that ATen cannot add, since it pads both sides alike."""
    axes = zip(surplus(geometry), geometry.stride, geometry.padding, strict=True)
    return [(padding, 0) if spare >= stride else (0, max(0, -spare)) for spare, stride, padding in axes]


def extended(geometry: Geometry) -> Geometry:
    """The same convolution of what `extend` gives."""
    zeros = _uneven_zeros(geometry)
    return geometry._replace(
        size=tuple(size + sum(both) for size, both in zip(geometry.size, zeros, strict=True)),
        padding=tuple(padding - before for padding, (before, _) in zip(geometry.padding, zeros, strict=True)),
    )


def extend(input: Tensor, geometry: Geometry) -> Tensor:
    """Adds the zeros that symmetric padding cannot."""
    missing = [count for both in reversed(_uneven_zeros(geometry)) for count in both]
    return F.pad(input, missing) if any(missing) else input


def crop(grad_extended: Tensor, geometry: Geometry) -> Tensor:
    """The gradient of `extend`."""
    if grad_extended.shape[2:] == geometry.size:
        return grad_extended
    axes = zip(_uneven_zeros(geometry), geometry.size, strict=True)
    kept = grad_extended[(slice(None),) * 2 + tuple(slice(before, before + size) for (before, _), size in axes)]
    return kept.clone(memory_format=layout.memory_format(kept.dim(), geometry.channels_last))


def add_bias(maps: Tensor, bias: Tensor | None) -> Tensor:
    """In place."""
    return maps if bias is None else maps.add_(bias.to(maps.dtype).view(-1, *(1,) * (maps.dim() - 2)))


def _backward(grad_output: Tensor, input: Tensor, weight: Tensor, geometry: Geometry, wanted: int) -> Tensor:
    """Of the operand whose gradient is `wanted`, ATen reads only the shape and the layout."""
    g = extended(geometry)
    mask = [index == wanted for index in range(3)]
    return torch.ops.aten.convolution_backward.default(
        grad_output, input, weight, None, g.stride, g.padding, g.dilation, False, [0] * len(g.size), g.channels, mask
    )[wanted]


def forward(input: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    g = extended(geometry)
    with torch_internals.DisableAutocast():
        return definition.depthwise_conv(extend(input, geometry), weight, bias, g.stride, g.padding, g.dilation)


def input_gradient(grad_output: Tensor, weight: Tensor, geometry: Geometry, bias: Tensor | None = None) -> Tensor:
    input = layout.empty(grad_output, extended(geometry).input_shape, geometry.channels_last)
    return add_bias(crop(_backward(grad_output, input, weight, geometry, wanted=0), geometry), bias)


def weight_gradient(input: Tensor, grad_output: Tensor, geometry: Geometry) -> Tensor:
    weight = layout.empty(input, geometry.weight_shape)
    return _backward(grad_output, extend(input, geometry), weight, geometry, wanted=1)
