"""Depthwise conv3d for code that passes `groups`, as it would to `nn.Conv3d`."""

from collections.abc import Sequence

from torch import Tensor

# Absolute, so that this file also imports as a top-level module when its folder is on `sys.path`.
from widekernel.errors import InputError
from widekernel.ops.depthwise import functional, module


class DepthwiseConv3d(module.DepthwiseConv3d):
    """`groups` must equal `in_channels`."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | Sequence[int],
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] | str = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias)


def depthwise_conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
) -> Tensor:
    """`groups` must equal the number of input channels."""
    if (channels := module.other_channels(input, 3, groups)) is not None:
        raise InputError(f"groups must equal input's {channels} channels in a depthwise convolution, got {groups}")
    return functional.depthwise_conv3d(input, weight, bias, stride, padding, dilation)
