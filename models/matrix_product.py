"""Dense convolutions as matrix products, which add the bias and apply ReLU without more passes over the output."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..ops import layout
from ..ops.modes import autocast_if_enabled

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
    rows, matrix = x.permute(0, 2, 3, 1), weight.flatten(1)
    if not _is_pointwise(conv):
        filler = (0, -matrix.shape[1] % _ALIGNED_COLUMNS)
        rows, matrix = F.pad(_patches(conv, rows), filler), F.pad(matrix, filler)
    if relu:
        product = torch._addmm_activation(bias, rows.flatten(0, 2), matrix.T).unflatten(0, rows.shape[:3])
    else:
        product = F.linear(rows, matrix, bias)
    return product.permute(0, 3, 1, 2)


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
    """Not in fp32, where PyTorch lets convolutions use tensor cores but not products."""
    sixteen_bits = x.is_cuda and (x.itemsize == 2 or torch.is_autocast_enabled("cuda"))
    return sixteen_bits and x.dim() == 4 and layout.is_channels_last(x.shape, x.stride())
