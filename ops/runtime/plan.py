"""What a launch plan is made from and what it says. Nothing here needs a GPU."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple, Protocol

import torch

from ... import moves

# The kernel sources' names for the element types.
ELEMENTS = {torch.float16: "f16", torch.bfloat16: "bf16", torch.float32: "f32", torch.float64: "f64"}
MOST_INDICES = 2**31 - 2**20  # kernels count in 32 bits, and overshoot by up to a block


class GpuProperties(NamedTuple):
    """The properties of a GPU that plans depend on."""

    architecture: int  # 90 for sm_90
    multiprocessors: int
    shared_bytes: int  # the most that one block may ask for

    def room_for_blocks(self, shared_bytes: int) -> int:
        """How many fit a multiprocessor's shared memory. From Ampere on, the driver keeps 1 KB more for each."""
        reserved = 1024 if self.architecture >= 80 else 0
        return (self.shared_bytes + reserved) // max(1, shared_bytes + reserved)


class Variant(NamedTuple):
    """One compilation of a `.cu` file, whose `extern "C"` kernel has the file's name."""

    source: Path
    settings: tuple[tuple[str, int | str], ...]  # preprocessor definitions


class Launch(NamedTuple):
    """A kernel takes its tensors as pointers, then `sizes` as one struct of 32-bit integers."""

    variant: Variant
    grid: tuple[int, int, int]
    threads: int
    shared_bytes: int
    sizes: tuple[int, ...]


class Gpu(Protocol):
    """Where launches run: a CUDA device, or the tests' emulator."""

    properties: GpuProperties

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype, channels_last: bool = False) -> torch.Tensor:
        """An uninitialised dense tensor, aligned to 16 bytes."""

    def launch(self, launch: Launch, *tensors: torch.Tensor | None) -> None:
        """Queues the kernel on the current stream. `None` is a null pointer."""

    def bind(self, launch: Launch) -> Callable[..., None]:
        """`launch` as a function of its tensors, for many calls. It compiles at the first."""
        return partial(self.launch, launch)

    def compile_ahead(self, *launches: Launch) -> None:
        """A hint that these will run soon."""
        return

    def allocator(
        self, shape: tuple[int, ...], dtype: torch.dtype, channels_last: bool = False
    ) -> Callable[[], torch.Tensor]:
        """`empty` with these arguments, for many calls."""
        return partial(self.empty, shape, dtype, channels_last)


def ceil_div(dividend: int, by: int) -> int:
    return -(-dividend // by)


def divisor(value: int) -> tuple[int, int, int]:
    """The fields of a `Divisor` in arithmetic.cuh, as signed integers."""
    shift = (value - 1).bit_length()
    multiplier = (((1 << shift) - value) << 32) // value + 1
    return value, multiplier - (multiplier >> 31 << 32), shift


def divisors(*values: int) -> tuple[int, ...]:
    return tuple(field for value in values for field in divisor(value))


__getattr__ = moves.attributes_of(__name__)
