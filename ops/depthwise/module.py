"""Depthwise convolution as layers. They add no state to PyTorch's, so either can take the other's place."""

from collections.abc import Callable
from math import prod
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...errors import InputError
from .. import backends, layout
from ..modes import is_transformed
from ..runtime import capture
from .functional import (
    depthwise_conv1d,
    depthwise_conv2d,
    depthwise_conv3d,
    depthwise_conv_transpose1d,
    depthwise_conv_transpose2d,
    depthwise_conv_transpose3d,
)

FEWEST_PRODUCTS = 2**27  # of a forward pass; PyTorch's three passes then take about 0.3 ms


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


def _is_depthwise(layer: Any, weight: Tensor) -> bool:
    if layer.groups != layer.in_channels or (isinstance(weight, Tensor) and not weight.is_floating_point()):
        backends.take_definition(backends.requested(None), "changed groups, or complex or integer weights")
        return False
    return True


def _is_bound_by_host(layer: Any, input: Any, weight: Tensor) -> bool:
    """Whether our kernels would save the GPU less time than they cost the host. A graph or a compiler hides that."""
    if torch.compiler.is_compiling() or type(input) is not Tensor or not input.is_cuda or torch.jit.is_tracing():
        return False
    taps = prod(layer.kernel_size)
    if taps > 49 or max(layer.dilation) > 1 or input.dim() != weight.dim() or input.shape[1] != weight.shape[0]:
        return False
    limit = FEWEST_PRODUCTS
    if input.dim() == 4 and (input.stride(1) == 1 or weight.stride(1) == 1):
        if input.dtype == torch.float32 and not torch.is_autocast_enabled("cuda"):
            return False  # cuDNN might use TF32
        limit *= 8 if layer.kernel_size in ((3, 3), (5, 5)) else 1  # for which cuDNN is fast in channels-last
    is_small = input.numel() * taps < limit * prod(layer.stride)
    return is_small and backends.requested(None) == "auto" and not capture.is_under_way()


def _checked_input(layer: Any, axes: int, input: Tensor, weight: Tensor) -> Tensor:
    """Channels-last if the weight is, as PyTorch's layer follows either operand."""
    if other_channels(input, axes, layer.groups) is not None:
        raise InputError(f"input must have {layer.groups} channels like the layer, got shape {tuple(input.shape)}")
    if _has_layout(input, axes) and weight.stride(1) == 1:
        return _channels_last(input) if layout.has_channels_last_strides(weight.shape, weight.stride()) else input
    return input


def _attempt(
    layer: Any, function: Callable, axes: int, input: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor | None:
    """After `None`, a layer goes on to PyTorch's function. That is also all that TorchScript compiles of it."""
    if axes < 3 and _is_bound_by_host(layer, input, weight):
        backends.note_run("torch")
        return None
    if not _is_depthwise(layer, weight):
        return None
    input = _checked_input(layer, axes, input, weight)
    if layer.padding_mode == "zeros":
        return function(input, weight, bias, layer.stride, layer.padding, layer.dilation)
    padded = F.pad(input, layer._reversed_padding_repeated_twice, mode=layer.padding_mode)
    # Several of PyTorch's paddings lose the memory format.
    if _has_layout(input, axes) and layout.is_channels_last(input.shape, input.stride()):
        padded = _channels_last(padded)
    return function(padded, weight, bias, layer.stride, 0, layer.dilation)


def _attempt_transposed(
    layer: Any, function: Callable, axes: int, input: Tensor, weight: Tensor, output_padding: Any
) -> Tensor | None:
    if not _is_depthwise(layer, weight):
        return None
    input = _checked_input(layer, axes, input, weight)
    return function(input, weight, layer.bias, layer.stride, layer.padding, output_padding, layer.dilation)


def _has_layout(input: Any, axes: int) -> bool:
    return isinstance(input, Tensor) and input.dim() == axes + 2 and not torch.jit.is_tracing()


def _channels_last(x: Tensor) -> Tensor:
    """`vmap` has no memory formats."""
    return x if is_transformed() else x.to(memory_format=layout.memory_format(x.dim(), channels_last=True))


class _Depthwise(nn.Module):
    """The arguments of PyTorch's convolutions, with `groups` optional."""

    def __init__(
        self: Any,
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
        is_causal = isinstance(self, nn.Conv1d) and isinstance(padding, str) and padding == "causal"
        window = (kernel_size, stride, 0 if is_causal else padding, dilation)
        super().__init__(in_channels, out_channels, *window, groups, bias, padding_mode, device, dtype)
        if is_causal:
            self.padding = padding
            self._reversed_padding_repeated_twice = [self.dilation[0] * (self.kernel_size[0] - 1), 0]


class _DepthwiseTranspose(nn.Module):
    """The arguments of PyTorch's transposed convolutions, with `groups` optional."""

    if TYPE_CHECKING:  # TorchScript would read the annotation
        padding: Any

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
        groups: int | None = None,
        bias: bool = True,
        dilation: Any = 1,
        padding_mode: Any = "zeros",
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        groups = checked_groups(groups, in_channels, out_channels)
        window = (kernel_size, stride, padding, output_padding)
        super().__init__(in_channels, out_channels, *window, groups, bias, dilation, padding_mode, device, dtype)

    def _checked_output_padding(self, input: Tensor, output_size: list[int] | None, axes: int) -> list[int]:
        if self.padding_mode != "zeros":
            raise ValueError("padding_mode must be 'zeros' in a transposed convolution")
        return self._output_padding(  # type: ignore[operator]
            input, output_size, self.stride, self.padding, self.kernel_size, axes, self.dilation
        )


class DepthwiseConv1d(_Depthwise, nn.Conv1d):
    """`nn.Conv1d` with one group per input channel, on the backend that `use_backend` names.

    `padding="causal"` pads only before the signal, in any `padding_mode`, so that no output sees a later input.
    """

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not torch.jit.is_scripting():
            output = _attempt(self, depthwise_conv1d, 1, input, weight, bias)
            if output is not None:
                return output
        if self.padding_mode == "zeros":
            if isinstance(self.padding, str) and self.padding == "causal":
                input = F.pad(input, (self.dilation[0] * (weight.shape[2] - 1), 0))
                return F.conv1d(input, weight, bias, self.stride, 0, self.dilation, self.groups)
            return F.conv1d(input, weight, bias, self.stride, self.padding, self.dilation, self.groups)
        input = F.pad(input, self._reversed_padding_repeated_twice, mode=self.padding_mode)
        return F.conv1d(input, weight, bias, self.stride, 0, self.dilation, self.groups)


class DepthwiseConv2d(_Depthwise, nn.Conv2d):
    """`nn.Conv2d` with one group per input channel, on the backend that `use_backend` names."""

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not torch.jit.is_scripting():
            output = _attempt(self, depthwise_conv2d, 2, input, weight, bias)
            if output is not None:
                return output
        if self.padding_mode == "zeros":
            return F.conv2d(input, weight, bias, self.stride, self.padding, self.dilation, self.groups)
        input = F.pad(input, self._reversed_padding_repeated_twice, mode=self.padding_mode)
        return F.conv2d(input, weight, bias, self.stride, 0, self.dilation, self.groups)


class DepthwiseConv3d(_Depthwise, nn.Conv3d):
    """`nn.Conv3d` with one group per input channel, on the backend that `use_backend` names."""

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not torch.jit.is_scripting():
            output = _attempt(self, depthwise_conv3d, 3, input, weight, bias)
            if output is not None:
                return output
        if self.padding_mode == "zeros":
            return F.conv3d(input, weight, bias, self.stride, self.padding, self.dilation, self.groups)
        input = F.pad(input, self._reversed_padding_repeated_twice, mode=self.padding_mode)
        return F.conv3d(input, weight, bias, self.stride, 0, self.dilation, self.groups)


class DepthwiseConvTranspose1d(_DepthwiseTranspose, nn.ConvTranspose1d):
    """`nn.ConvTranspose1d` with one group per input channel, on the backend that `use_backend` names."""

    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        weight, extra = self.weight, self._checked_output_padding(input, output_size, 1)
        if not torch.jit.is_scripting():
            output = _attempt_transposed(self, depthwise_conv_transpose1d, 1, input, weight, extra)
            if output is not None:
                return output
        return F.conv_transpose1d(
            input, weight, self.bias, self.stride, self.padding, extra, self.groups, self.dilation
        )


class DepthwiseConvTranspose2d(_DepthwiseTranspose, nn.ConvTranspose2d):
    """`nn.ConvTranspose2d` with one group per input channel, on the backend that `use_backend` names."""

    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        weight, extra = self.weight, self._checked_output_padding(input, output_size, 2)
        if not torch.jit.is_scripting():
            output = _attempt_transposed(self, depthwise_conv_transpose2d, 2, input, weight, extra)
            if output is not None:
                return output
        return F.conv_transpose2d(
            input, weight, self.bias, self.stride, self.padding, extra, self.groups, self.dilation
        )


class DepthwiseConvTranspose3d(_DepthwiseTranspose, nn.ConvTranspose3d):
    """`nn.ConvTranspose3d` with one group per input channel, on the backend that `use_backend` names."""

    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        weight, extra = self.weight, self._checked_output_padding(input, output_size, 3)
        if not torch.jit.is_scripting():
            output = _attempt_transposed(self, depthwise_conv_transpose3d, 3, input, weight, extra)
            if output is not None:
                return output
        return F.conv_transpose3d(
            input, weight, self.bias, self.stride, self.padding, extra, self.groups, self.dilation
        )
