"""Lends PyTorch's own OpenMP threads to the CPU kernels. `host/tasks.h` is the other half.

A second pool would compete with PyTorch's, whose threads spin for a while after each operator.
"""

import ctypes
import functools
import struct
from pathlib import Path

import torch


def describe() -> bytes:
    """The header's `Threads`, for a call from this thread."""
    return struct.pack("Pq", openmp_entry() or 0, torch.get_num_threads())


@functools.cache
def openmp_entry() -> int | None:
    """The address of `GOMP_parallel` in the runtime that PyTorch is linked to, be it GNU's, LLVM's or Intel's."""
    if not torch.backends.openmp.is_available():
        return None
    for name in ("libtorch_cpu.so", "libtorch_cpu.dylib"):
        try:
            # A look-up in a library also searches the libraries it depends on.
            entry = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / name)).GOMP_parallel
        except (OSError, AttributeError):
            continue
        return ctypes.cast(entry, ctypes.c_void_p).value
    return None
