"""The definition's three passes one by one, for the backend `torch` inside the registered operators."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import layout, torch_internals
from . import definition
from .geometry import Geometry, Sizes


def surplus(geometry: Geometry) -> Sizes:
    """Per axis, the padded input's length minus the length that the taps reach.

    It is negative where more zeros follow the input than precede it, which ATen's convolutions cannot express.
    """
    g = geometry
    axes = zip(g.size, g.out_size, g.kernel, g.stride, g.padding, g.dilation, strict=True)
    return tuple(
        size + 2 * padding - (out - 1) * stride - (taps - 1) * dilation - 1
        for size, out, taps, stride, padding, dilation in axes
    )


def extended_size(geometry: Geometry) -> Sizes:
    return tuple(size + max(0, -spare) for size, spare in zip(geometry.size, surplus(geometry), strict=True))


def extend(input: Tensor, geometry: Geometry) -> Tensor:
    """Appends the zeros that symmetric padding leaves out."""
    missing = [count for spare in reversed(surplus(geometry)) for count in (0, max(0, -spare))]
    return F.pad(input, missing) if any(missing) else input


def crop(grad_extended: Tensor, geometry: Geometry) -> Tensor:
    """The gradient of `extend`."""
    if grad_extended.shape[2:] == geometry.size:
        return grad_extended
    kept = grad_extended[tuple(slice(length) for length in geometry.input_shape)]
    return kept.clone(memory_format=layout.memory_format(kept.dim(), geometry.channels_last))


def _backward(grad_output: Tensor, input: Tensor, weight: Tensor, geometry: Geometry, wanted: int) -> Tensor:
    """Of the operand whose gradient is `wanted`, ATen reads only the shape and the layout."""
    g = geometry
    mask = [index == wanted for index in range(3)]
    return torch.ops.aten.convolution_backward.default(
        grad_output, input, weight, None, g.stride, g.padding, g.dilation, False, [0] * len(g.size), g.channels, mask
    )[wanted]


def forward(input: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    with torch_internals.DisableAutocast():
        extended = extend(input, geometry)
        return definition.depthwise_conv(extended, weight, bias, geometry.stride, geometry.padding, geometry.dilation)


def input_gradient(grad_output: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    shape = (geometry.batch, geometry.channels, *extended_size(geometry))
    input = layout.empty(grad_output, shape, geometry.channels_last)
    return crop(_backward(grad_output, input, weight, geometry, wanted=0), geometry)


def weight_gradient(input: Tensor, grad_output: Tensor, geometry: Geometry) -> Tensor:
    weight = layout.empty(input, geometry.weight_shape)
    return _backward(grad_output, extend(input, geometry), weight, geometry, wanted=1)
