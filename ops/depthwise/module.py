"""Depthwise convolution as layers. They add no state to PyTorch's, so either can take the other's place."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...errors import InputError
from .. import backends, layout
from ..modes import is_transformed
from .functional import depthwise_conv2d, depthwise_conv3d


def checked_groups(groups: int | None, in_channels: int, out_channels: int) -> int:
    if groups is not None and groups != in_channels:
        raise InputError(f"groups must equal in_channels ({in_channels}) in a depthwise convolution, got {groups}")
    if in_channels < 1:
        raise InputError(f"in_channels must be at least 1, got {in_channels}")
    if out_channels < 1 or out_channels % in_channels:
        raise InputError(f"out_channels must be a multiple of in_channels ({in_channels}), got {out_channels}")
    return in_channels


def other_channels(input: Tensor, axes: int, groups: int) -> int | None:
    """The channels of `input` unless they equal `groups`. The functions would take half for a multiplier of 2."""
    if not isinstance(input, Tensor) or input.dim() - axes not in (1, 2):
        return None
    channels = input.shape[-axes - 1]  # a tensor under torch.jit.trace
    return None if isinstance(channels, Tensor) or channels == groups else channels


def _convolve(layer: Any, axes: int, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    function, plain = (depthwise_conv2d, nn.Conv2d) if axes == 2 else (depthwise_conv3d, nn.Conv3d)
    if layer.groups != layer.in_channels or (isinstance(weight, Tensor) and not weight.is_floating_point()):
        backends.take_definition(backends.requested(None), "changed groups, or complex or integer weights")
        return plain._conv_forward(layer, input, weight, bias)
    if other_channels(input, axes, layer.groups) is not None:
        raise InputError(f"input must have {layer.groups} channels like the layer, got shape {tuple(input.shape)}")
    is_known = isinstance(input, Tensor) and input.dim() == axes + 2 and not torch.jit.is_tracing()
    if is_known and weight.stride(1) == 1 and layout.has_channels_last_strides(weight.shape, weight.stride()):
        input = _channels_last(input)  # as PyTorch's layer follows either operand
    if layer.padding_mode == "zeros":
        return function(input, weight, bias, layer.stride, layer.padding, layer.dilation)
    padded = F.pad(input, layer._reversed_padding_repeated_twice, mode=layer.padding_mode)
    # Several of PyTorch's paddings lose the memory format.
    if is_known and layout.is_channels_last(input.shape, input.stride()):
        padded = _channels_last(padded)
    return function(padded, weight, bias, layer.stride, 0, layer.dilation)


def _channels_last(x: Tensor) -> Tensor:
    """`vmap` has no memory formats."""
    return x if is_transformed() else x.to(memory_format=layout.memory_format(x.dim(), channels_last=True))


class DepthwiseConv2d(nn.Conv2d):
    """`nn.Conv2d` with one group per input channel, on the backend that `use_backend` names."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int | None = None,
        bias: bool = True,
        padding_mode: Any = "zeros",
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        groups = checked_groups(groups, in_channels, out_channels)
        super().__init__(
            in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias, padding_mode, device, dtype
        )

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not torch.jit.is_scripting():  # TorchScript compiles only what follows this branch
            return _convolve(self, 2, input, weight, bias)
        if self.padding_mode == "zeros":
            return F.conv2d(input, weight, bias, self.stride, self.padding, self.dilation, self.groups)
        input = F.pad(input, self._reversed_padding_repeated_twice, mode=self.padding_mode)
        return F.conv2d(input, weight, bias, self.stride, 0, self.dilation, self.groups)


class DepthwiseConv3d(nn.Conv3d):
    """`nn.Conv3d` with one group per input channel, on the backend that `use_backend` names."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int | None = None,
        bias: bool = True,
        padding_mode: Any = "zeros",
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        groups = checked_groups(groups, in_channels, out_channels)
        super().__init__(
            in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias, padding_mode, device, dtype
        )

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not torch.jit.is_scripting():  # TorchScript compiles only what follows this branch
            return _convolve(self, 3, input, weight, bias)
        if self.padding_mode == "zeros":
            return F.conv3d(input, weight, bias, self.stride, self.padding, self.dilation, self.groups)
        input = F.pad(input, self._reversed_padding_repeated_twice, mode=self.padding_mode)
        return F.conv3d(input, weight, bias, self.stride, 0, self.dilation, self.groups)
