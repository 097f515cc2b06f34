"""Dense layers as the matrix products that a GPU runs fastest: aligned, with the bias and ReLU in the same pass."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...ops import backends, layout
from ...ops.modes import autocast_if_enabled

_MOST_TAPS = 32  # over all channels, as in a stem: its patches are then cheap to copy out, and cuDNN is slow
_ALIGNED_COLUMNS = 8


def can_run(conv: Any, x: Tensor) -> bool:
    """Whether a product does just what this layer would, and faster."""
    if type(conv) is not nn.Conv2d or not _suits(x) or x.shape[1] != conv.in_channels or not x.numel():
        return False
    if (conv.groups, conv.dilation, conv.padding_mode) != (1, (1, 1), "zeros") or isinstance(conv.padding, str):
        return False
    keeps_size = all(size == 2 * margin + 1 for size, margin in zip(conv.kernel_size, conv.padding, strict=True))
    return keeps_size and (_is_pointwise(conv) or conv.weight.shape[1:].numel() <= min(_MOST_TAPS, conv.out_channels))


def convolve(conv: Any, x: Tensor, relu: bool = False) -> Tensor:
    """`relu` needs a bias, and has no gradient."""
    x, weight, bias = autocast_if_enabled(x, conv.weight, conv.bias)
    rows = x.permute(0, 2, 3, 1)
    if _is_pointwise(conv):
        # Either view is the same matrix, but DDP warns unless the gradient comes back with the weight's strides.
        matrix = (weight if conv.weight.stride(3) == 1 else weight.permute(0, 2, 3, 1)).flatten(1)
    else:
        rows, matrix = _aligned(_patches(conv, rows)), _aligned(weight.flatten(1))
    if relu:
        product = torch._addmm_activation(bias, rows.flatten(0, 2), matrix.T).unflatten(0, rows.shape[:3])
    else:
        product = F.linear(rows, matrix, bias)
    return product.permute(0, 3, 1, 2)


def gains_from_aligning(first: Any, second: Any, x: Tensor) -> bool:
    """Odd widths keep linear layers off the fast tensor-core kernels, and make them several times slower."""
    if not all(type(layer) is nn.Linear and layer.bias is not None for layer in (first, second)):
        return False
    (hidden, inputs), (outputs, second_inputs) = first.weight.shape, second.weight.shape
    fits = x.shape[-1] == inputs and second_inputs == hidden
    return fits and _is_wanted(x) and any(width % _ALIGNED_COLUMNS for width in (inputs, hidden, outputs))


def aligned_feed_forward(first: Any, act: Callable[[Tensor], Tensor], second: Any, x: Tensor) -> Tensor:
    """`second(act(first(x)))`, with every width filled up with zeros. `act` must work element by element."""

    def linear(layer: Any, rows: Tensor) -> Tensor:
        rows, weight, bias = autocast_if_enabled(rows, layer.weight, layer.bias)
        return F.linear(_aligned(rows), _aligned(weight, axes=2), _aligned(bias))

    return linear(second, act(linear(first, x)))[..., : len(second.weight)]


def _aligned(tensor: Tensor, axes: int = 1) -> Tensor:
    filler = [side for axis in range(axes) for side in (0, -tensor.shape[-1 - axis] % _ALIGNED_COLUMNS)]
    return F.pad(tensor, filler) if any(filler) else tensor


def _is_pointwise(conv: Any) -> bool:
    return (conv.kernel_size, conv.stride) == ((1, 1), (1, 1))


def _patches(conv: Any, pixels: Tensor) -> Tensor:
    """From (N, H, W, C) to (N, H', W', taps), in the order of a flattened weight."""
    top, left = conv.padding
    patches = F.pad(pixels, (0, 0, left, left, top, top))
    for axis, (size, stride) in enumerate(zip(conv.kernel_size, conv.stride, strict=True), 1):
        patches = patches.unfold(axis, size, stride)
    return patches.flatten(3)


def _suits(x: Tensor) -> bool:
    return _is_wanted(x) and x.dim() == 4 and layout.is_channels_last(x.shape, x.stride())


def _is_wanted(x: Tensor) -> bool:
    """The other backends stay plain PyTorch, as the yardstick of speed and of results."""
    return _is_in_sixteen_bits(x) and backends.requested(None) in backends.WITH_OUR_KERNELS


def _is_in_sixteen_bits(x: Tensor) -> bool:
    """On a GPU. In fp32, PyTorch lets convolutions use tensor cores but not products."""
    return x.is_cuda and (x.itemsize == 2 or torch.is_autocast_enabled("cuda"))
