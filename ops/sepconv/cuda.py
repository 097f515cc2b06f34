"""The four passes of separable convolution on our CUDA kernels.

Tensors share one dtype, are not empty, and may have any strides.
"""

from collections.abc import Callable, Sequence
from math import gcd

import torch
from torch import Tensor

from ... import moves
from ..runtime import gpu as runtime
from ..runtime.plan import MOST_INDICES, Gpu, ceil_div
from . import plans
from .arguments import ROLES


def unsupported_reason(input_shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> str | None:
    """Why the kernels cannot run."""
    batch, channels, height, width = input_shape
    if max(input_shape) > MOST_INDICES:
        return f"an axis of input may have at most {MOST_INDICES:,} elements"
    if batch * channels * height * ceil_div(width, 32) > MOST_INDICES:
        return f"input may have at most {MOST_INDICES:,} rows, counting one for every 32 columns"
    return runtime.unsupported_reason(device, dtype)


def describe(output: Tensor, input: Tensor, vertical: Tensor, horizontal: Tensor) -> plans.Problem:
    taps = (vertical.shape[1], horizontal.shape[1])
    strides = (output.stride(), input.stride(), vertical.stride(), horizontal.stride())
    alignment = min(_alignment(vertical), _alignment(horizontal))
    return plans.Problem(output.dtype, tuple(output.shape), taps, strides, alignment, _alignment(input))


def _alignment(tensor: Tensor) -> int:
    """The most bytes, up to 16, such that each row is a whole number of aligned pieces of that size."""
    *steps, column_step = tensor.stride()
    size = tensor.element_size()
    return gcd(16, tensor.data_ptr(), size * gcd(tensor.shape[3], *steps)) if column_step == 1 else size


def bind(role: str, shape: tuple[int, ...], dtype: torch.dtype, channels_last: bool, gpu: Gpu) -> Callable[..., Tensor]:
    """The pass that returns `role` in this shape, as a function of operands whose shapes and strides stay the same."""
    new_result, place = gpu.allocator(shape, dtype, channels_last), ROLES.index(role)
    launches: dict[tuple[int, int, int], Callable[..., None]] = {}  # by the operands' alignments

    def run(first: Tensor, second: Tensor, third: Tensor) -> Tensor:
        result = new_result()
        by_role = [first, second, third]
        by_role.insert(place, result)
        alignments = first.data_ptr() % 16, second.data_ptr() % 16, third.data_ptr() % 16
        launch = launches.get(alignments)
        if launch is None:
            launches[alignments] = launch = gpu.bind(plans.choose(role, describe(*by_role), gpu.properties))
        launch(*by_role)
        return result

    return run


__getattr__ = moves.attributes_of(__name__)
