"""Depthwise convolution as layers. They add no state to PyTorch's, so either can take the other's place."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .functional import depthwise_conv2d, depthwise_conv3d


def checked_groups(groups: int | None, in_channels: int, out_channels: int) -> int:
    if groups is not None and groups != in_channels:
        raise ValueError(f"groups must equal in_channels ({in_channels}) in a depthwise convolution, got {groups}")
    if in_channels < 1:
        raise ValueError(f"in_channels must be at least 1, got {in_channels}")
    if out_channels < 1 or out_channels % in_channels:
        raise ValueError(f"out_channels must be a multiple of in_channels ({in_channels}), got {out_channels}")
    return in_channels


def check_channels(input: Tensor, axes: int, groups: int) -> None:
    """The functions would take an input with half the channels for a channel multiplier of 2."""
    if not isinstance(input, Tensor) or input.dim() - axes not in (1, 2):
        return
    channels = input.shape[-axes - 1]  # a tensor under torch.jit.trace
    if not isinstance(channels, Tensor) and channels != groups:
        raise ValueError(
            f"input must have {groups} channels, one for each of the groups, got shape {tuple(input.shape)}"
        )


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
        padded = self.padding_mode != "zeros"
        if padded:
            input = F.pad(input, self._reversed_padding_repeated_twice, mode=self.padding_mode)
        if torch.jit.is_scripting():  # TorchScript compiles only this branch
            if padded:
                return F.conv2d(input, weight, bias, self.stride, 0, self.dilation, self.groups)
            return F.conv2d(input, weight, bias, self.stride, self.padding, self.dilation, self.groups)
        else:
            check_channels(input, 2, self.groups)
            return depthwise_conv2d(input, weight, bias, self.stride, 0 if padded else self.padding, self.dilation)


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
        padded = self.padding_mode != "zeros"
        if padded:
            input = F.pad(input, self._reversed_padding_repeated_twice, mode=self.padding_mode)
        if torch.jit.is_scripting():  # TorchScript compiles only this branch
            if padded:
                return F.conv3d(input, weight, bias, self.stride, 0, self.dilation, self.groups)
            return F.conv3d(input, weight, bias, self.stride, self.padding, self.dilation, self.groups)
        else:
            check_channels(input, 3, self.groups)
            return depthwise_conv3d(input, weight, bias, self.stride, 0 if padded else self.padding, self.dilation)
