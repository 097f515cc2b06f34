"""The three passes of depthwise convolution on a CPU.

Tensors share one dtype and are not empty. Activations are dense in the layout that the geometry names, and weights
and biases are contiguous.
"""

import ctypes
import functools
import math
import struct
from pathlib import Path

import torch
from torch import Tensor

from ..runtime import cpp, threads
from ..runtime.errors import KernelError
from ..runtime.plan import Variant
from .geometry import Geometry, Sizes

SOURCE = Path(__file__).parent / "kernels" / "cpu_depthwise.cpp"
ELEMENTS = {torch.float16: "f16", torch.bfloat16: "bf16", torch.float32: "f32", torch.float64: "f64"}


def forward(input: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    output = _empty(geometry.output_shape, input, geometry.channels_last)
    return _run("forward", geometry, input, weight, bias, result=output)


def input_gradient(grad_output: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    grad_input = _empty(geometry.input_shape, grad_output, geometry.channels_last)
    return _run("input_gradient", geometry, grad_output, weight, result=grad_input)


def weight_gradient(input: Tensor, grad_output: Tensor, geometry: Geometry) -> Tensor:
    grad_weight = _empty(geometry.weight_shape, input, channels_last=False)
    return _run("weight_gradient", geometry, input, grad_output, result=grad_weight)


def obstacle(geometry: Geometry, dtype: torch.dtype, device: torch.device) -> str | None:
    """Why the kernels cannot run. The first call for a dtype builds them."""
    if device.type != "cpu":
        return f"{device} is not a CPU"
    if dtype not in ELEMENTS:
        return f"there is no CPU kernel for {dtype}"
    library = _library(dtype)
    return library if isinstance(library, str) else None


def preferred(geometry: Geometry, dtype: torch.dtype, device: torch.device) -> bool:
    """Whether the kernels beat PyTorch over the three passes together."""
    if dtype.itemsize == 2:
        return True
    if geometry.channels * geometry.multiplier < 4:
        # Most lanes idle, and under the smallest kernels little else is left to gain.
        return math.prod(geometry.kernel[-2:]) > 4
    # For these alone oneDNN has direct kernels in all three passes, and they need no staging.
    suits_onednn = (
        dtype == torch.float32
        and geometry.channels_last
        and geometry.channels >= 8
        and geometry.multiplier == 1
        and geometry.dilation == (1, 1)
        and geometry.kernel[0] <= 13
        and geometry.kernel[1] <= 3
    )
    return not (suits_onednn and torch.backends.mkldnn.is_available())


@functools.cache
def _library(dtype: torch.dtype) -> ctypes.CDLL | str:
    """The kernels, or why there are none: a failed build is not tried again."""
    try:
        return cpp.load_library(Variant(SOURCE, (("ELEMENT", ELEMENTS[dtype]),)))
    except KernelError as error:
        return str(error)


def _empty(shape: Sizes, like: Tensor, channels_last: bool) -> Tensor:
    layout = torch.channels_last if len(shape) == 4 else torch.channels_last_3d
    return torch.empty(
        shape, dtype=like.dtype, device=like.device, memory_format=layout if channels_last else torch.contiguous_format
    )


def _run(name: str, geometry: Geometry, *operands: Tensor | None, result: Tensor) -> Tensor:
    library = _library(result.dtype)
    if isinstance(library, str):
        raise KernelError(library)
    pointers = [None if tensor is None else ctypes.c_void_p(tensor.data_ptr()) for tensor in (*operands, result)]
    if not getattr(library, name)(_describe(geometry), threads.describe(), *pointers):
        raise MemoryError(f"no memory left for the buffers of the depthwise {name} of shape {geometry.input_shape}")
    return result


@functools.lru_cache(maxsize=1024)
def _describe(geometry: Geometry) -> bytes:
    """The source's `Geometry`, which always has three axes: in 2-D the batch is the first."""
    g = geometry
    axes = list(zip(g.size, g.out_size, g.kernel, g.stride, g.dilation, g.padding, strict=True))
    batch_is_depth = len(axes) == 2
    if batch_is_depth:
        axes.insert(0, (g.batch, g.batch, 1, 1, 1, 0))
    header = (1 if batch_is_depth else g.batch, g.channels, g.multiplier, g.channels_last, batch_is_depth)
    return struct.pack("23q", *header, *axes[0], *axes[1], *axes[2])
