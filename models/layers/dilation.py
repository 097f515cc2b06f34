"""Trades strides for dilation, so that the same weights compute their map at more positions."""

from collections.abc import Iterable
from typing import Any

from timm.layers import Conv2dSame
from torch import nn

from ...errors import InputError
from ...ops import DCNv4


def dilate(parts: Iterable[nn.Module]) -> None:
    """Remove every stride from `parts`, and spread the taps that follow. Their layers must be in running order."""
    factor = 1
    layer: Any
    for layer in nn.ModuleList(parts).modules():
        if isinstance(layer, nn.MaxPool2d):
            raise InputError("output_stride cannot undo the max pools of small_images")
        if isinstance(layer, DCNv4):
            layer.offset_scale *= factor  # unlike its dilation, this also spreads the learnt offsets
        elif isinstance(layer, nn.Conv2d) and layer.kernel_size != (1, 1):
            _spread(layer, factor)
            factor *= layer.stride[0]
            layer.stride = (1, 1)


def _spread(conv: Any, factor: int) -> None:
    conv.dilation = tuple(step * factor for step in conv.dilation)
    conv.padding = tuple(side * factor for side in conv.padding)
    if conv.kernel_size[0] % 2 == 0:
        conv.__class__ = Conv2dSame  # without its stride, an even kernel needs uneven padding
