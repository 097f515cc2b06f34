"""Depthwise convolution in plain PyTorch: the specification, and the backend `torch`."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from .arguments import is_transposed
from .geometry import CAUSAL, SAME, Sizes

# By the rank of the weight.
_CONVOLUTIONS = {3: F.conv1d, 4: F.conv2d, 5: F.conv3d}
_TRANSPOSED_CONVOLUTIONS = {3: F.conv_transpose1d, 4: F.conv_transpose2d, 5: F.conv_transpose3d}


def depthwise_conv(
    input: Tensor, weight: Tensor, bias: Tensor | None, stride: Sizes, padding: Sizes | None, dilation: Sizes
) -> Tensor:
    """`input` has a batch axis. `padding` may be `SAME` or `CAUSAL`."""
    if padding == CAUSAL:
        input, padding = F.pad(input, (dilation[0] * (weight.shape[2] - 1), 0)), (0,)
    convolve = _CONVOLUTIONS[weight.dim()]
    return convolve(input, weight, bias, stride, "same" if padding is SAME else padding, dilation, input.shape[1])


def depthwise_conv_transpose(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    output_padding: Sizes,
    dilation: Sizes,
) -> Tensor:
    """`input` has a batch axis."""
    convolve = _TRANSPOSED_CONVOLUTIONS[weight.dim()]
    return convolve(input, weight, bias, stride, padding, output_padding, input.shape[1], dilation)


def for_window(window: tuple) -> Callable[..., Tensor]:
    """The function above whose options `window` holds."""
    return depthwise_conv_transpose if is_transposed(window) else depthwise_conv
