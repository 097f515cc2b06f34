"""Depthwise convolution as a function."""

import torch
import torch.nn.functional as F

from .. import backends


def depthwise_conv2d(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: int | tuple[int, ...] = 1,
    padding: int | tuple[int, ...] | str = 0,
    dilation: int | tuple[int, ...] = 1,
    *,
    backend: str | None = None,
) -> torch.Tensor:
    """`F.conv2d` with one group per input channel."""
    if backends.resolve(backend) in ("custom", "cudnn"):
        raise RuntimeError("only the backends 'auto' and 'torch' exist so far")
    backends.note_run("torch")
    return F.conv2d(input, weight, bias, stride, padding, dilation, input.shape[-3])
