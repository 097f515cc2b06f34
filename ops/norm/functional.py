"""The fused normalisations as functions. Each computes in fp32, and keeps its input's memory format.

`activation` is "none", "relu", "relu6", "gelu", "silu" or "hardswish". `backend=None` follows `use_backend`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..checks import PerAxis, check_tensor, per_axis
from ..modes import autocast_dtype, float32_under_autocast
from . import batch, branches, excitation, per_pixel, per_sample
from .operator import is_channels_last


class Branch(NamedTuple):
    """A depthwise kernel (C, 1, ...) of odd sizes, and the tensors of the BatchNorm after it."""

    kernel: Tensor
    running_mean: Tensor | None = None
    running_var: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None
    num_batches_tracked: Tensor | None = None
    dilation: PerAxis = 1


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float | None = 0.1,
    eps: float = 1e-5,
    *,
    activation: str = "none",
    residual: Tensor | None = None,
    keep: Tensor | None = None,
    layer_scale: Tensor | None = None,
    num_batches_tracked: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """`activation(keep * layer_scale * F.batch_norm(input, ...) + residual)`, in the wider dtype of the two maps.

    `keep` holds drop path's factor for each sample, and gets no gradient. `layer_scale` has one for each channel.
    Outside training and without running statistics, the input is not normalised.
    """
    running = {"running_mean": running_mean, "running_var": running_var, "num_batches_tracked": num_batches_tracked}
    _check(input, residual=residual, keep=keep, layer_scale=layer_scale, weight=weight, bias=bias, **running)
    dtype = input.dtype if residual is None else torch.promote_types(input.dtype, residual.dtype)
    residual, keep = None if residual is None else residual.to(dtype), None if keep is None else keep.detach().to(dtype)
    operands = input, residual, keep, *_contiguous(layer_scale, weight, bias), *running.values()
    options = batch.Options(training, momentum, eps, activation, dtype, is_channels_last(input))
    return batch.OPERATOR(operands, options, backend)


def depthwise_branches(
    input: Tensor,
    parallel: Sequence[Branch],
    training: bool = False,
    momentum: float | None = 0.1,
    eps: float = 1e-5,
    *,
    activation: str = "none",
    backend: str | None = None,
) -> Tensor:
    """`activation` of the sum of the branches: each a depthwise convolution with padding "same", then BatchNorm."""
    _check(input)
    for branch in parallel:
        check_tensor("kernel", branch.kernel)
        _check(input, **dict(zip(Branch._fields[1:6], branch[1:6], strict=True)))
    dilations = tuple(step for each in parallel for step in per_axis("dilation", each.dilation, input.dim() - 2, 1))
    parameters = _contiguous(*(each.weight for each in parallel), *(each.bias for each in parallel))
    operands = (
        input,
        *(each.kernel for each in parallel),
        *parameters,
        *(each[at] for at in (1, 2, 5) for each in parallel),
    )
    options = (training, momentum, eps, activation, autocast_dtype(input), is_channels_last(input), dilations)
    return branches.OPERATOR(operands, branches.Options(*options), backend)


def layer_norm(
    input: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    dtype: torch.dtype | None = None,
    backend: str | None = None,
) -> Tensor:
    """`F.layer_norm` over the last axis, contiguous and in `dtype`. By default that is what PyTorch gives."""
    _check(input, weight=weight, bias=bias)
    options = per_pixel.Options(eps, dtype or float32_under_autocast(input))
    return per_pixel.OPERATOR((input, *_contiguous(weight, bias)), options, backend)


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    activation: str = "none",
    dtype: torch.dtype | None = None,
    backend: str | None = None,
) -> Tensor:
    """`activation(F.group_norm(...))`, in `dtype`. By default that is what PyTorch gives."""
    _check(input, weight=weight, bias=bias)
    options = per_sample.Options(
        num_groups, eps, activation, dtype or float32_under_autocast(input), is_channels_last(input)
    )
    return per_sample.GROUP_NORM((input, *_contiguous(weight, bias)), options, backend)


def global_response_norm(
    input: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-6,
    *,
    backend: str | None = None,
) -> Tensor:
    """ConvNeXt V2's `input + weight * input * strength / (mean strength + eps) + bias`, on (N, C, ...).

    A channel's strength is the L2 norm of its map, and the mean is over a sample's channels.
    """
    _check(input, weight=weight, bias=bias)
    options = per_sample.Options(1, eps, "none", input.dtype, is_channels_last(input))
    return per_sample.GLOBAL_RESPONSE_NORM((input, *_contiguous(weight, bias)), options, backend)


def squeeze_excite(
    input: Tensor,
    down_weight: Tensor,
    down_bias: Tensor | None,
    up_weight: Tensor,
    up_bias: Tensor | None,
    *,
    activation: str = "none",
    backend: str | None = None,
) -> Tensor:
    """`activation(input * sigmoid(up(relu(down(mean of each map)))))`, on (N, C, ...).

    `down_weight` is (hidden, C) and `up_weight` (C, hidden), or both are 1x1 kernels of those sizes.
    """
    _check(input, down_bias=down_bias, up_bias=up_bias)
    check_tensor("down_weight", down_weight)
    check_tensor("up_weight", up_weight)
    operands = input, *_contiguous(down_weight, down_bias, up_weight, up_bias)
    return excitation.OPERATOR(operands, excitation.Options(activation), backend)


def _check(input: Any, **optional: Any) -> None:
    check_tensor("input", input)
    for name, value in optional.items():
        if value is not None:
            check_tensor(name, value)


def _contiguous(*vectors: Tensor | None) -> list[Tensor | None]:
    return [None if vector is None else vector.contiguous() for vector in vectors]
