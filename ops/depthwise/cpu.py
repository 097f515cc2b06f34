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

from ... import moves
from .. import layout
from ..runtime import cpp, threads
from .geometry import Geometry

SOURCE = Path(__file__).parent / "cpu_kernels" / "cpu_depthwise.cpp"


def forward(input: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    output = layout.empty(input, geometry.output_shape, geometry.channels_last)
    return _run("forward", geometry, input, weight, bias, result=output)


def input_gradient(grad_output: Tensor, weight: Tensor, geometry: Geometry, bias: Tensor | None = None) -> Tensor:
    grad_input = layout.empty(grad_output, geometry.input_shape, geometry.channels_last)
    return _run("input_gradient", geometry, grad_output, weight, bias, result=grad_input)


def weight_gradient(input: Tensor, grad_output: Tensor, geometry: Geometry) -> Tensor:
    grad_weight = layout.empty(input, geometry.weight_shape)
    return _run("weight_gradient", geometry, input, grad_output, result=grad_weight)


def unsupported_reason(geometry: Geometry, dtype: torch.dtype, device: torch.device) -> str | None:
    return cpp.unsupported_reason(SOURCE, dtype)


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


def _run(name: str, geometry: Geometry, *operands: Tensor | None, result: Tensor) -> Tensor:
    library = cpp.library_for(SOURCE, result.dtype)
    pointers = [None if tensor is None else ctypes.c_void_p(tensor.data_ptr()) for tensor in (*operands, result)]
    if not getattr(library, name)(_describe(geometry), threads.describe(), *pointers):
        raise MemoryError(f"no memory left for the buffers of the depthwise {name} of shape {geometry.input_shape}")
    return result


@functools.lru_cache(maxsize=1024)
def _describe(geometry: Geometry) -> bytes:
    """The source's `Geometry`, which always has three axes: in 1-D and 2-D the batch is the first."""
    g = geometry.as_volume()
    axes = list(zip(g.size, g.out_size, g.kernel, g.stride, g.dilation, g.padding, strict=True))
    batch_is_depth = g.flat
    if batch_is_depth:
        axes[0] = (g.batch, g.batch, 1, 1, 1, 0)
    header = (1 if batch_is_depth else g.batch, g.channels, g.multiplier, g.channels_last, batch_is_depth)
    return struct.pack("23q", *header, *axes[0], *axes[1], *axes[2])


__getattr__ = moves.attributes_of(__name__)
