"""The `Gpu` protocol on CPU tensors."""

import ctypes
import functools
import shutil
import subprocess
from pathlib import Path

import torch
from widekernel.ops.runtime.plan import Gpu, GpuProperties, Launch

from .build import EmulatorError, kernel_library, runtime_library

GPUS = {
    75: GpuProperties(75, 40, 64 * 1024),  # T4
    80: GpuProperties(80, 108, 163 * 1024),  # A100
    86: GpuProperties(86, 82, 99 * 1024),  # RTX 3090
    90: GpuProperties(90, 132, 227 * 1024),  # H100
    100: GpuProperties(100, 148, 227 * 1024),  # B200
    120: GpuProperties(120, 170, 99 * 1024),  # RTX 5090
}
MAX_THREADS = 1024
MAX_GRID = (2**31 - 1, 65535, 65535)


# These three mirror runtime/launch.h.
class _Span(ctypes.Structure):
    _fields_ = (("start", ctypes.c_void_p), ("bytes", ctypes.c_size_t))


class _Request(ctypes.Structure):
    _fields_ = (
        ("kernel", ctypes.c_void_p),
        ("tensors", ctypes.POINTER(_Span)),
        ("sizes", ctypes.POINTER(ctypes.c_int32)),
        ("tensor_count", ctypes.c_int),
        ("grid", ctypes.c_uint * 3),
        ("threads", ctypes.c_int),
        ("shared_bytes", ctypes.c_int),
        ("reverse", ctypes.c_int),
    )


class _Report(ctypes.Structure):
    _fields_ = (
        ("products", ctypes.c_longlong),
        ("bank_conflicts", ctypes.c_longlong),
        ("frames", ctypes.c_size_t * 16),
        ("error", ctypes.c_char * 512),
    )


class EmulatedGpu(Gpu):
    """Runs launches at once, on the calling thread.

    Faults raise `EmulatorError`. Memory that nothing wrote, or whose copy has not been awaited, reads as NaN, so
    those mistakes and missing barriers show in the results.

    Blocks, warps and lanes run in rising order, and each buffer ends at an inaccessible page. With `reverse` they run
    in falling order and each buffer starts at one. The two together show more races and stray reads than either.
    """

    def __init__(self, properties: GpuProperties, reverse: bool = False) -> None:
        self.properties = properties
        self.reverse = reverse
        self.products = 0  # MMA instructions so far, counted once per warp
        self.bank_conflicts = 0  # extra shared-memory cycles of `load_matrices` so far

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype, channels_last: bool = False) -> torch.Tensor:
        layout = torch.contiguous_format
        if channels_last:
            layout = torch.channels_last_3d if len(shape) == 5 else torch.channels_last
        tensor = torch.empty(shape, dtype=dtype, device="cpu", memory_format=layout)
        tensor.untyped_storage().fill_(0xFF)  # NaN in every float type
        return tensor

    def launch(self, launch: Launch, *tensors: torch.Tensor | None) -> None:
        name = launch.variant.source.stem
        if problem := limit_exceeded(launch, self.properties):
            raise EmulatorError(f"{name}: {problem}")
        path = kernel_library(launch.variant)
        library = _load(path)
        if problem := _signature_mismatch(launch, len(tensors), library):
            raise EmulatorError(f"{name}: {problem}")

        request = _Request(
            kernel=ctypes.cast(library.emulator_kernel, ctypes.c_void_p),
            tensors=(_Span * len(tensors))(*map(_span, tensors)),
            sizes=(ctypes.c_int32 * len(launch.sizes))(*launch.sizes),
            tensor_count=len(tensors),
            grid=launch.grid,
            threads=launch.threads,
            shared_bytes=launch.shared_bytes,
            reverse=self.reverse,
        )
        report = _Report()
        _load(runtime_library()).emulator_launch(ctypes.byref(request), ctypes.byref(report))
        self.products += report.products
        self.bank_conflicts += report.bank_conflicts
        if report.error:
            places = _source_lines(path, [frame for frame in report.frames if frame])
            raise EmulatorError("\n  ".join([f"{name}: {report.error.decode()}", *places, f"in {launch}"]))


@functools.cache
def _load(path: Path) -> ctypes.PyDLL:
    # PyDLL keeps the interpreter lock during a call, and so guards the runtime's global state.
    return ctypes.PyDLL(str(path))


def limit_exceeded(launch: Launch, properties: GpuProperties) -> str | None:
    if not 0 <= launch.shared_bytes <= properties.shared_bytes:
        limit = f"sm_{properties.architecture} has {properties.shared_bytes}"
        return f"{launch.shared_bytes} bytes of shared memory, but {limit}"
    if not 1 <= launch.threads <= MAX_THREADS:
        return f"{launch.threads} threads, but a block has 1 to {MAX_THREADS}"
    if not all(1 <= blocks <= most for blocks, most in zip(launch.grid, MAX_GRID, strict=True)):
        return f"the grid {launch.grid} is empty or exceeds {MAX_GRID}"
    if not all(-(2**31) <= size < 2**31 for size in launch.sizes):
        return f"the sizes {launch.sizes} do not fit 32-bit integers"
    return None


def _signature_mismatch(launch: Launch, tensor_count: int, library: ctypes.PyDLL) -> str | None:
    def constant(name: str) -> int:
        return ctypes.c_int.in_dll(library, f"emulator_{name}").value

    if tensor_count != constant("pointers"):
        return f"takes {constant('pointers')} tensors, but got {tensor_count}"
    if 4 * len(launch.sizes) != constant("size_bytes"):
        return f"takes a struct of {constant('size_bytes')} bytes, but got {len(launch.sizes)} sizes"
    if hasattr(library, "emulator_thread_bound") and launch.threads > constant("thread_bound"):
        return f"{launch.threads} threads, but __launch_bounds__ allows {constant('thread_bound')}"
    return None


def _span(tensor: torch.Tensor | None) -> _Span:
    """From the tensor's first byte to its last: the rest of its storage is out of bounds."""
    if tensor is None or tensor.numel() == 0:
        return _Span(None, 0)
    if tensor.device.type != "cpu":
        raise EmulatorError(f"the emulator takes CPU tensors, but got one on {tensor.device}")
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return _Span(tensor.data_ptr(), (last + 1) * tensor.element_size())


def _source_lines(library: Path, offsets: list[int]) -> list[str]:
    """The kernel's call stack at a fault, innermost first."""
    if not offsets or not shutil.which("addr2line"):
        return []
    command = ["addr2line", "--inlines", "-e", str(library), *map(hex, offsets)]
    lines = subprocess.run(command, capture_output=True, text=True).stdout.splitlines()
    return [f"at {line.split(' (')[0]}" for line in lines if ".cu" in line]
