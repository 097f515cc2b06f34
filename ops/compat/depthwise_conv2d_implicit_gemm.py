"""The large-kernel layer that RepLKNet's and SLaK's code imports."""

from collections.abc import Sequence

# Absolute, because that code puts this folder on `sys.path` and imports this file as a top-level module.
from widekernel.ops.checks import per_axis
from widekernel.ops.depthwise.module import DepthwiseConv2d


class DepthWiseConv2dImplicitGEMM(DepthwiseConv2d):
    """A depthwise layer that keeps the size of its input. `kernel` is a number or a pair."""

    def __init__(self, channels: int, kernel: int | Sequence[int], bias: bool = False) -> None:
        height, width = per_axis("kernel", kernel, axes=2, least=1)
        padding = (height // 2, width // 2) if height % 2 and width % 2 else "same"
        super().__init__(channels, channels, (height, width), padding=padding, bias=bias)
