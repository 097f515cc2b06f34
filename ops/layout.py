"""The two memory formats: telling which one a tensor is in, and putting tensors into one."""

from math import prod

import torch
from torch import Tensor

from . import torch_internals

Sizes = tuple[int, ...]

_ALIGNMENT = 16


def is_channels_last(shape: Sizes, strides: Sizes) -> bool:
    """Whether PyTorch's layers take it so, gaps or not. With one channel or one pixel the formats are the same."""
    if shape[1] == 1 or prod(shape[2:]) == 1:
        return False
    return has_channels_last_strides(shape, strides)


def has_channels_last_strides(shape: Sizes, strides: Sizes) -> bool:
    """PyTorch's rule, in which axes of length 1 count too: from channels to batch, each stride spans the one before."""
    if len(shape) not in (4, 5) or strides[1] == 0:
        return False
    span = 0
    for axis in (1, *range(len(shape) - 1, 1, -1), 0):
        if strides[axis] < span or (axis == 0 and span == strides[1]):
            return False
        span = strides[axis] * shape[axis]
    return True


def memory_format(rank: int, channels_last: bool) -> torch.memory_format:
    if not channels_last:
        return torch.contiguous_format
    return torch.channels_last if rank == 4 else torch.channels_last_3d


def dense_strides(shape: Sizes, channels_last: bool) -> Sizes:
    """The strides that `torch.empty` gives."""
    inner_first = (1, *range(len(shape) - 1, 1, -1), 0) if channels_last else range(len(shape) - 1, -1, -1)
    strides = [0] * len(shape)
    step = 1
    for axis in inner_first:
        strides[axis] = step
        step *= shape[axis]
    return tuple(strides)


def empty(like: Tensor, shape: Sizes, channels_last: bool = False) -> Tensor:
    return torch.empty(
        shape, dtype=like.dtype, device=like.device, memory_format=memory_format(len(shape), channels_last)
    )


def dense(tensor: Tensor, layout: torch.memory_format) -> Tensor:
    """`tensor` without gaps in `layout` and aligned for vector loads, copied only if it is not."""
    if tensor.is_contiguous(memory_format=layout) and not tensor.data_ptr() % _ALIGNMENT:
        return tensor
    return tensor.clone(memory_format=layout)


def with_strides(result: Tensor, strides: Sizes, layout: torch.memory_format) -> Tensor:
    """A backend's fresh `result` with exactly the strides that tracing predicts, also on axes of length 1."""
    if result.stride() != strides:
        result = result.contiguous(memory_format=layout).as_strided(result.shape, strides)
    # Autograd forbids changing in place a view that was made inside an operator.
    return result.detach() if torch_internals.is_view(result) else result
