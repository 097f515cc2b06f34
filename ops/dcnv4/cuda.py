"""The passes of DCNv4 on our CUDA kernels. Tensors are dense, aligned to 16 bytes and not empty."""

from collections.abc import Callable, Sequence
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
    return runtime.unsupported_reason(device, dtype)


class Passes:
    """The launches of one geometry, each bound when its pass first runs."""

    def __init__(self, geometry: Geometry, dtype: torch.dtype, gpu: Gpu) -> None:
        self._geometry, self._dtype, self._gpu = geometry, dtype, gpu
        self._bound: dict[tuple[str, bool], Callable[..., Tensor]] = {}

    def forward(self, value: Tensor, offset_mask: Tensor) -> Tensor:
        return self._pass("forward")(value, offset_mask)

    def backward(
        self, grad_output: Tensor, value: Tensor, offset_mask: Tensor, needed: Sequence[bool]
    ) -> tuple[Tensor | None, Tensor | None]:
        grad_offset_mask = self._pass("offset_gradient")(grad_output, value, offset_mask) if needed[1] else None
        return self._pass("value_gradient")(grad_output, offset_mask) if needed[0] else None, grad_offset_mask

    def _pass(self, name: str) -> Callable[..., Tensor]:
        repeatable = torch.are_deterministic_algorithms_enabled()
        run = self._bound.get((name, repeatable))
        if run is None:
            task = Task(name, self._geometry, self._dtype)
            # The tiling decides the order of sums, and repeatable results must not depend on what a cache holds.
            tiling = (tilings if repeatable else tuned).choose(task, self._gpu.properties)
            self._bound[name, repeatable] = run = bind(task, tiling, self._gpu, repeatable)
        return run


def bind(task: Task, tiling: Tiling | None, gpu: Gpu, repeatable: bool = False) -> Callable[..., Tensor]:
    """The pass as a function of its operands, which come in the order of the kernel's arguments."""
    if task.name == "value_gradient":
        return (_fixed_point_sums if repeatable else _floating_point_sums)(task, tiling, gpu)
    shape = task.geometry.output_shape if task.name == "forward" else task.geometry.offset_mask_shape
    launch, new_result = gpu.bind(plans.launch(task, tiling)), gpu.allocator(shape, task.dtype)

    def run(*operands: Tensor) -> Tensor:
        result = new_result()
        launch(*operands, result)
        return result

    return run


def _floating_point_sums(task: Task, tiling: Tiling | None, gpu: Gpu) -> Callable[[Tensor, Tensor], Tensor]:
    launch, dtype = gpu.bind(plans.launch(task, tiling)), task.dtype
    new_sums = gpu.allocator(task.geometry.value_shape, torch.promote_types(dtype, torch.float32))

    def run(grad_output: Tensor, offset_mask: Tensor) -> Tensor:
        sums = new_sums().zero_()
        launch(grad_output, offset_mask, sums, None)
        return sums.to(dtype=dtype)

    return run


def _fixed_point_sums(task: Task, tiling: Tiling | None, gpu: Gpu) -> Callable[[Tensor, Tensor], Tensor]:
    stages = [gpu.bind(plans.launch(task, tiling, stage)) for stage in (plans.EXPONENTS, plans.INTEGERS)]
    convert = gpu.bind(plans.from_fixed_point(task.geometry, task.dtype))
    new_result = gpu.allocator(task.geometry.value_shape, task.dtype)

    def run(grad_output: Tensor, offset_mask: Tensor) -> Tensor:
        result = new_result()
        sums, exponents = (torch.zeros_like(result, dtype=dtype) for dtype in (torch.int64, torch.int32))
        for launch in stages:
            launch(grad_output, offset_mask, sums, exponents)
        convert(sums, exponents, result)
        return result

    return run


__getattr__ = moves.attributes_of(__name__)
