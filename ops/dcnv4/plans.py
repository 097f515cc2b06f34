"""Which CUDA kernel runs a pass of DCNv4, and how it is launched. Nothing here needs a GPU."""

import struct
from math import ceil, gcd, prod
from pathlib import Path
from typing import NamedTuple

import torch

from ..runtime.plan import ELEMENTS, Launch, Variant, ceil_div, divisors
from .geometry import Geometry, Sizes

PASSES = ("forward", "offset_gradient", "value_gradient")
FLOATS, EXPONENTS, INTEGERS = range(3)  # the stages of sink.cuh
MOST_THREADS = 288  # of a tiled kernel

KERNELS = Path(__file__).parent / "kernels"
_DIRECT_THREADS = 256


class Task(NamedTuple):
    """One of `PASSES` for one call."""

    name: str
    geometry: Geometry
    dtype: torch.dtype

    @property
    def vector(self) -> int:
        """The most channels that move in one aligned access."""
        return gcd(self.geometry.group_channels, 16 // self.dtype.itemsize)

    @property
    def unit(self) -> int:
        """The channels that a tiled kernel counts in: a plane of sums, or a piece of values."""
        return 8 if self.name == "value_gradient" else 16 // self.dtype.itemsize


class Tiling(NamedTuple):
    """The settings of tiled.cuh."""

    height: int
    width: int
    units: int  # how many of `Task.unit` the window holds
    reach: int  # points whose offsets move them by up to this many pixels are in the window

    @property
    def size(self) -> Sizes:
        return self.height, self.width

    @property
    def largest_blocks(self) -> int:
        """How many blocks of `MOST_THREADS` the compiler must leave registers for."""
        return 3 if self.units <= 2 else 2

    @property
    def threads(self) -> int:
        return 32 * ceil_div(self.height * self.width, 32)


def launch(task: Task, tiling: Tiling | None, stage: int = FLOATS) -> Launch:
    """Without a tiling, that of the direct kernel."""
    settings = {"stage": stage} if task.name == "value_gradient" else {}
    return _tiled(task, tiling, settings) if tiling else _direct(task, settings)


def from_fixed_point(geometry: Geometry, dtype: torch.dtype) -> Launch:
    full_blocks, last = divmod(prod(geometry.value_shape) - 1, _DIRECT_THREADS)
    variant = Variant(KERNELS / "dcnv4_from_fixed_point.cu", (("ELEMENT", ELEMENTS[dtype]),))
    return Launch(variant, (full_blocks + 1, 1, 1), _DIRECT_THREADS, 0, (last + 1, _sum_bits(geometry)))


def source(family: str, name: str) -> Path:
    return KERNELS / f"dcnv4_{family}_{name}.cu"


def parts(task: Task, tiling: Tiling) -> int:
    """How many rounds or blocks a group's channels take."""
    return ceil_div(task.geometry.group_channels, tiling.units * task.unit)


def blocks(task: Task, tiling: Tiling) -> int:
    geometry = task.geometry
    per_tile = geometry.groups * (parts(task, tiling) if task.name != "offset_gradient" else 1)
    return geometry.batch * prod(map(ceil_div, geometry.out_size, tiling.size)) * per_tile


def margins(geometry: Geometry, reach: int) -> Sizes:
    """How far from their centres the points within reach can be."""
    extents = (step * (taps - 1) for step, taps in zip(geometry.dilation, geometry.kernel, strict=True))
    return tuple(ceil(min(abs(geometry.offset_scale) * ceil_div(extent, 2) + reach, 2**20)) for extent in extents)


def window(geometry: Geometry, tiling: Tiling) -> Sizes:
    """In whole quads. It need not go more than a pixel off the map."""
    axes = zip(tiling.size, geometry.stride, margins(geometry, tiling.reach), geometry.size, strict=True)
    return tuple(
        2 * ceil_div(min((tile - 1) * stride + 2 * margin + 1, size + 2), 2) for tile, stride, margin, size in axes
    )


def window_bytes(task: Task, tiling: Tiling) -> int:
    planes = tiling.units if task.name == "value_gradient" else ceil_div(tiling.units, 2)
    return 32 * planes * prod(window(task.geometry, tiling))


def shared_bytes(task: Task, tiling: Tiling) -> int:
    record = 3 * task.geometry.points
    sheet = 4 * (ceil_div(record * task.dtype.itemsize, 4) | 1) * tiling.threads
    if task.name == "value_gradient":
        spare = 32 * tiling.units * (2 + tiling.threads // 32)
    else:
        keeps_sums = task.name == "offset_gradient" and parts(task, tiling) > 1
        spare = 4 * record * tiling.threads * keeps_sums
    return window_bytes(task, tiling) + sheet + spare


def _sum_bits(geometry: Geometry) -> int:
    """Leaves room in 64 bits for a term from every point of a sample."""
    return 62 - (prod(geometry.out_size) * geometry.points).bit_length()


def _direct(task: Task, settings: dict[str, int]) -> Launch:
    geometry = task.geometry
    vector = gcd(task.vector, 4) if task.name == "value_gradient" else task.vector
    threads = geometry.points if task.name == "offset_gradient" else geometry.group_channels // vector
    # Whole pixels seldom fill a block's threads, so a block takes a few turns where that helps.
    per_pixel = geometry.groups * threads
    counts = (max(1, turns * _DIRECT_THREADS // per_pixel) for turns in (1, 2, 3))
    block_pixels = min(counts, key=lambda count: ceil_div(count * per_pixel, _DIRECT_THREADS) / count)
    grid = (ceil_div(geometry.batch * prod(geometry.out_size), block_pixels), 1, 1)
    sizes = _shape(task, Tiling(1, 1, 1, 0), vector, threads, block_pixels)
    return Launch(_variant("direct", task, settings), grid, _DIRECT_THREADS, 0, sizes)


def _tiled(task: Task, tiling: Tiling, settings: dict[str, int]) -> Launch:
    if task.name == "value_gradient":
        settings = {**settings, "planes": tiling.units}
    else:
        settings = {"pieces": tiling.units, "vector": task.vector}
    settings["blocks"] = tiling.largest_blocks
    sizes = _shape(task, tiling, task.vector, parts(task, tiling))
    return Launch(
        _variant("tiled", task, settings),
        (blocks(task, tiling), 1, 1),
        tiling.threads,
        shared_bytes(task, tiling),
        sizes,
    )


def _variant(family: str, task: Task, settings: dict[str, int]) -> Variant:
    height, width = task.geometry.kernel
    common = {"kernel_height": height, "kernel_width": width, "remove_center": task.geometry.remove_center}
    common["one_rounding"] = task.dtype.itemsize == 2 and _has_exact_grid(task.geometry)
    numbers = ((name.upper(), int(value)) for name, value in (common | settings).items())
    return Variant(source(family, task.name), (("ELEMENT", ELEMENTS[task.dtype]), *numbers))


def _has_exact_grid(geometry: Geometry) -> bool:
    """Whether fp32 holds the scaled grid exactly, as at 2 or 0.75. At 0.7 a point could slip off its pixel."""
    digits, denominator = geometry.offset_scale.as_integer_ratio()
    return abs(digits) * (max(geometry.center) + 1) < 2**24 and denominator < 2**100


def _shape(task: Task, tiling: Tiling, vector: int, part_count: int, block_pixels: int = 0) -> Sizes:
    """The words of `Shape` in sampling.cuh."""
    geometry = task.geometry
    real = "d" if task.dtype == torch.float64 else "f"
    (rounded,) = struct.unpack(real, struct.pack(real, geometry.offset_scale))
    sizes = tuple(memoryview(struct.pack(2 * real, rounded, geometry.offset_scale - rounded)).cast("i"))
    covered, margin = window(geometry, tiling), margins(geometry, tiling.reach)
    for axis, middle in enumerate(geometry.center):
        length, tile = geometry.out_size[axis], tiling.size[axis]
        sizes += (geometry.size[axis], geometry.stride[axis], middle - geometry.padding[axis], geometry.dilation[axis])
        sizes += (middle, covered[axis], margin[axis], *divisors(length, tile, ceil_div(length, tile)))
    sizes += (geometry.batch * prod(geometry.out_size), geometry.group_channels, geometry.columns, vector)
    return (*sizes, block_pixels, _sum_bits(geometry), *divisors(geometry.groups, part_count))
