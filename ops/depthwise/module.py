"""Depthwise convolution as a layer."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from .functional import depthwise_conv2d


class DepthwiseConv2d(nn.Conv2d):
    """`nn.Conv2d` with one group per input channel."""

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
        if groups not in (None, in_channels):
            raise ValueError(f"groups must equal in_channels ({in_channels}), got {groups}")
        super().__init__(
            in_channels,
            out_channels,
            kernel_size,
            stride,
            padding,
            dilation,
            in_channels,
            bias,
            padding_mode,
            device,
            dtype,
        )

    def _conv_forward(self, input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        if self.padding_mode == "zeros":
            return depthwise_conv2d(input, weight, bias, self.stride, self.padding, self.dilation)
        input = F.pad(input, self._reversed_padding_repeated_twice, mode=self.padding_mode)
        return depthwise_conv2d(input, weight, bias, self.stride, 0, self.dilation)
