"""The four passes of separable convolution on our CUDA kernels.

Tensors share one dtype, are not empty, and may have any strides. Each pass fills its last argument.
"""

import functools
from collections.abc import Sequence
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
    return runtime.unsupported_reason(device)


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


def _run(result: str, *tensors: Tensor, gpu: Gpu | None = None) -> None:
    by_role = list(tensors[:3])
    by_role.insert(ROLES.index(result), tensors[3])
    gpu = gpu or runtime.gpu_for(tensors[3].device)
    gpu.launch(plans.choose(result, describe(*by_role), gpu.properties), *by_role)


forward = functools.partial(_run, "output")
input_gradient = functools.partial(_run, "input")
vertical_gradient = functools.partial(_run, "vertical")
horizontal_gradient = functools.partial(_run, "horizontal")


__getattr__ = moves.attributes_of(__name__)
