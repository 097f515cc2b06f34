"""The four passes of separable convolution on a CPU.

Tensors share one dtype, are not empty, and may have any strides. Each pass fills its last argument.
"""

import functools
import struct
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from ... import moves
from ..runtime import cpp, threads

SOURCE = Path(__file__).parent / "kernels" / "cpu_sepconv.cpp"


def unsupported_reason(input_shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> str | None:
    return cpp.unsupported_reason(SOURCE, dtype)


def _describe(tensor: Tensor) -> bytes:
    """The source's `Map`."""
    return struct.pack("P8q", tensor.data_ptr(), *tensor.shape, *tensor.stride())


def _run(name: str, *tensors: Tensor) -> None:
    result = tensors[-1]
    library = cpp.library_for(SOURCE, result.dtype)
    if not getattr(library, name)(threads.describe(), *map(_describe, tensors)):
        raise MemoryError(f"no memory left for the buffers of the sepconv {name} of shape {tuple(result.shape)}")


forward = functools.partial(_run, "forward")
input_gradient = functools.partial(_run, "input_gradient")
vertical_gradient = functools.partial(_run, "vertical_gradient")
horizontal_gradient = functools.partial(_run, "horizontal_gradient")


__getattr__ = moves.attributes_of(__name__)
