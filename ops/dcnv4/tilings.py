"""Which tilings suit a pass of DCNv4, and which of them its shape speaks for. Nothing is timed."""

from functools import lru_cache
from itertools import product
from math import ceil, prod
from typing import NamedTuple

import torch

from ..runtime.plan import GpuProperties, ceil_div
from . import plans
from .geometry import Geometry
from .plans import Task, Tiling

_MOST_POINTS = 64  # a thread has a bit for each
_MOST_FP32_TERMS = 8192  # points in a tile, beyond which 32-bit fixed point could miss the accuracy of fp32
_LONGEST_AXIS = 2**21  # with its padding. Halves of coordinates must be exact in fp32.
_SEARCHED = 10  # tile sizes for each reach and depth


class Costs(NamedTuple):
    """Times are picoseconds of one multiprocessor."""

    thread: float  # in each round
    point: float
    point_unit: float  # for each point and unit of channels
    window_byte: float
    narrow_window_byte: float  # where pixels are not aligned to 16 bytes
    few_warps: float  # the time grows by this fraction, divided by the number of resident warps
    few_blocks: float
    uneven: float  # like `few_blocks`, where a block's warps do not divide among the 4 schedulers
    last_wave: float  # the fraction of a wave of blocks that the start and the end waste
    direct_point: float
    direct_point_unit: float


# Fitted to timings on an H200.
_COSTS = {
    "forward": Costs(800, 340, 230, 22, 36, 0.025, 0.26, 0.44, 0.25, 340, 1100),
    "offset_gradient": Costs(1100, 740, 110, 24, 37, 4.8, 0.23, 0.26, 0.26, 350, 1800),
    "value_gradient": Costs(1700, 320, 590, 26, 24, 2.6, 0.045, 0.12, 0.074, 3000, 4200),
}


@lru_cache(maxsize=4096)
def choose(task: Task, properties: GpuProperties) -> Tiling | None:
    """None stands for the direct kernel."""
    reach = _usual_reach(task.geometry)
    tilings = [tiling for units in _depths(task) for tiling in _fitting(task, properties, units, reach)]
    return min([*tilings, None], key=lambda tiling: _estimate(task, tiling, properties))


def candidates(task: Task, properties: GpuProperties) -> list[Tiling | None]:
    """What is worth timing, starting with what `choose` gives."""
    usual = _usual_reach(task.geometry)
    found = [choose(task, properties), None]
    for units, reach in product(_depths(task), (usual // 2, usual, 3 * usual // 2, 2 * usual, 3 * usual)):
        fitting = _fitting(task, properties, units, reach)
        found += sorted(fitting, key=lambda tiling: _estimate(task, tiling, properties))[:_SEARCHED]
    return list(dict.fromkeys(found))


def fits(task: Task, tiling: Tiling, properties: GpuProperties) -> bool:
    return (
        _suits_tiles(task)
        and tiling.threads <= plans.MOST_THREADS
        and plans.shared_bytes(task, tiling) <= properties.shared_bytes
        and plans.blocks(task, tiling) < 2**31
        and not (
            (task.name, task.dtype) == ("value_gradient", torch.float32)
            and prod(tiling.size) * task.geometry.points > _MOST_FP32_TERMS
        )
    )


def _estimate(task: Task, tiling: Tiling | None, properties: GpuProperties) -> float:
    """Picoseconds, without those of the launch."""
    geometry, costs = task.geometry, _COSTS[task.name]
    if tiling is None:
        points = geometry.batch * prod(geometry.out_size) * geometry.groups * geometry.points
        units = ceil_div(geometry.group_channels, task.unit)
        return points * (costs.direct_point + units * costs.direct_point_unit) / properties.multiprocessors

    # Warps below the map's last row have no pixels, and only help with the window.
    full_tiles, rest = divmod(geometry.out_size[0], tiling.height)
    threads = (full_tiles * tiling.threads + tiling._replace(height=rest).threads) / (full_tiles + (rest > 0))
    block = threads * (costs.thread + geometry.points * (costs.point + tiling.units * costs.point_unit))
    aligned = task.vector * task.dtype.itemsize == 16
    block += plans.window_bytes(task, tiling) * (costs.window_byte if aligned else costs.narrow_window_byte)
    block *= plans.parts(task, tiling) if task.name == "offset_gradient" else 1

    blocks, warps = ceil_div(plans.blocks(task, tiling), properties.multiprocessors), tiling.threads // 32
    room_for_warps = 4 * ceil_div(tiling.largest_blocks * plans.MOST_THREADS, 128)
    room_for_blocks = properties.room_for_blocks(plans.shared_bytes(task, tiling))
    resident = min(blocks, room_for_warps // warps, room_for_blocks)
    slowdown = (
        1 + costs.few_warps / (resident * warps) + (costs.few_blocks + costs.uneven * (-warps % 4) / warps) / resident
    )
    return (blocks + costs.last_wave * resident) * block * slowdown


def _suits_tiles(task: Task) -> bool:
    geometry = task.geometry
    longest = max(geometry.size) + 2 * max(geometry.padding)
    if task.dtype == torch.float64 or geometry.points > _MOST_POINTS or longest > _LONGEST_AXIS:
        return False
    return task.vector % 4 == 0 if task.name == "value_gradient" else task.vector * task.dtype.itemsize >= 8


def _usual_reach(geometry: Geometry) -> int:
    return max(4, ceil(2 * abs(geometry.offset_scale)))


def _depths(task: Task) -> list[int]:
    """Spreads a group's channels evenly over parts of up to 2, 3 or 4 units."""
    total = ceil_div(task.geometry.group_channels, task.unit)
    return sorted({_evenly(total, most) for most in (2, 3, 4)})


def _evenly(length: int, most: int) -> int:
    return ceil_div(length, ceil_div(length, most))


def _fitting(task: Task, properties: GpuProperties, units: int, reach: int) -> list[Tiling]:
    """For a few widths, the highest tile that each number of warps has threads for."""
    height, width = task.geometry.out_size
    widths = {_evenly(width, most) for most in (8, 16, 24, 32, 64, plans.MOST_THREADS)}
    counts = range(32, plans.MOST_THREADS + 1, 32)
    sizes = {(min(height, threads // across), across) for across in widths for threads in counts if threads >= across}
    return [tiling for size in sorted(sizes) if fits(task, tiling := Tiling(*size, units, reach), properties)]
