"""Makes the rarer transposed convolutions the input gradient of a depthwise one, by widening their input."""

import torch.nn.functional as F
from torch import Tensor


def padded(input: Tensor, window: tuple) -> tuple[Tensor, tuple]:
    """Each whole stride of output padding is one more input of zero. Returns the window that is left."""
    stride, padding, output_padding, dilation = window
    axes = list(zip(output_padding, stride, strict=True))
    if all([extra < step for extra, step in axes]):
        return input, window
    input = F.pad(input, [count for extra, step in reversed(axes) for count in (0, extra // step)])
    return input, (stride, padding, tuple([extra % step for extra, step in axes]), dilation)


def multiplied(input: Tensor, weight: Tensor, channels_last: bool) -> tuple[Tensor, Tensor]:
    """One input channel for each output channel."""
    if weight.shape[1] == 1:
        return input, weight
    axis = -1 if channels_last else 1
    input = input.movedim(1, axis).repeat_interleave(weight.shape[1], axis).movedim(axis, 1)
    return input, weight.flatten(0, 1).unsqueeze(1)
