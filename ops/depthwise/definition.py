"""Depthwise convolution in plain PyTorch: the specification, and the backend `torch`."""

import torch.nn.functional as F
from torch import Tensor

from .geometry import Sizes


def depthwise_conv(
    input: Tensor, weight: Tensor, bias: Tensor | None, stride: Sizes, padding: Sizes | None, dilation: Sizes
) -> Tensor:
    """`input` has a batch axis. `padding=None` is "same"."""
    convolve = F.conv2d if weight.dim() == 4 else F.conv3d
    return convolve(input, weight, bias, stride, "same" if padding is None else padding, dilation, input.shape[1])
