"""The passes of DCNv4 on our CUDA kernels. Tensors are dense, aligned to 16 bytes and not empty."""

from math import prod

import torch
from torch import Tensor

from ... import moves
from ..runtime import gpu as runtime
from ..runtime.plan import MOST_INDICES, Gpu
from . import plans, tilings, tuned
from .geometry import Geometry
from .plans import Task, Tiling

_LONGEST = 2**28  # a row's bytes, and sums of a few coordinates, stay within 32 bits


def unsupported_reason(geometry: Geometry, dtype: torch.dtype, device: torch.device) -> str | None:
    """Why the kernels cannot run."""
    if geometry.batch * max(prod(geometry.size), prod(geometry.out_size)) > MOST_INDICES:
        return f"value and the output may have at most {MOST_INDICES:,} pixels each"
    padded = (size + 2 * padding for size, padding in zip(geometry.size, geometry.padding, strict=True))
    if max(*padded, geometry.channels, geometry.columns) > _LONGEST:
        return f"an axis of value, with its padding, or of offset_mask may have at most {_LONGEST:,} elements"
    return runtime.unsupported_reason(device)


def forward(geometry: Geometry, value: Tensor, offset_mask: Tensor, output: Tensor, gpu: Gpu | None = None) -> None:
    _run_chosen("forward", geometry, gpu, value, offset_mask, output)


def backward(
    geometry: Geometry,
    grad_output: Tensor,
    value: Tensor,
    offset_mask: Tensor,
    grad_value: Tensor | None,
    grad_offset_mask: Tensor | None,
    gpu: Gpu | None = None,
) -> None:
    if grad_offset_mask is not None:
        _run_chosen("offset_gradient", geometry, gpu, grad_output, value, offset_mask, grad_offset_mask)
    if grad_value is not None:
        _run_chosen("value_gradient", geometry, gpu, grad_output, offset_mask, grad_value)


def run(task: Task, tiling: Tiling | None, gpu: Gpu, *tensors: Tensor) -> None:
    """Fills the last tensor. They come in the order of the kernel's arguments."""
    if task.name != "value_gradient":
        gpu.launch(plans.launch(task, tiling), *tensors)
        return
    *operands, result = tensors
    if torch.are_deterministic_algorithms_enabled():
        sums, exponents = (result.new_zeros(result.shape, dtype=dtype) for dtype in (torch.int64, torch.int32))
        for stage in (plans.EXPONENTS, plans.INTEGERS):
            gpu.launch(plans.launch(task, tiling, stage), *operands, sums, exponents)
        gpu.launch(plans.from_fixed_point(task.geometry, task.dtype), sums, exponents, result)
    elif task.dtype.itemsize == 2:
        sums = result.new_zeros(result.shape, dtype=torch.float32)
        gpu.launch(plans.launch(task, tiling), *operands, sums, None)
        result.copy_(sums)
    else:
        gpu.launch(plans.launch(task, tiling), *operands, result.zero_(), None)


def _run_chosen(name: str, geometry: Geometry, gpu: Gpu | None, *tensors: Tensor) -> None:
    gpu = gpu or runtime.gpu_for(tensors[0].device)
    task = Task(name, geometry, tensors[0].dtype)
    # The tiling decides the order of sums, and repeatable results must not depend on what a cache holds.
    choose = tilings.choose if torch.are_deterministic_algorithms_enabled() else tuned.choose
    run(task, choose(task, gpu.properties), gpu, *tensors)


__getattr__ = moves.attributes_of(__name__)
