"""The four passes of separable convolution on a CPU.

Tensors share one dtype, are not empty, and may have any strides. Each pass fills its last argument.
"""

import functools
import struct
from pathlib import Path

import torch
from torch import Tensor

from ..runtime import cpp, threads
from ..runtime.errors import KernelError

SOURCE = Path(__file__).parent / "kernels" / "cpu_sepconv.cpp"


def obstacle(dtype: torch.dtype) -> str | None:
    """Why the kernels cannot run. The first call for a dtype builds them."""
    library = cpp.library_or_obstacle(SOURCE, dtype)
    return library if isinstance(library, str) else None


def _describe(tensor: Tensor) -> bytes:
    """The source's `Map`."""
    return struct.pack("P8q", tensor.data_ptr(), *tensor.shape, *tensor.stride())


def _run(name: str, *tensors: Tensor) -> None:
    result = tensors[-1]
    library = cpp.library_or_obstacle(SOURCE, result.dtype)
    if isinstance(library, str):
        raise KernelError(library)
    if not getattr(library, name)(threads.describe(), *map(_describe, tensors)):
        raise MemoryError(f"no memory left for the buffers of the sepconv {name} of shape {tuple(result.shape)}")


forward = functools.partial(_run, "forward")
input_gradient = functools.partial(_run, "input_gradient")
vertical_gradient = functools.partial(_run, "vertical_gradient")
horizontal_gradient = functools.partial(_run, "horizontal_gradient")
