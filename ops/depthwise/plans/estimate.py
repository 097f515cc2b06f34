"""A model of a banded kernel's time, good enough to rank tilings. Its constants were fitted to timings on Hopper."""

from functools import lru_cache
from math import prod
from typing import NamedTuple

import torch

from ...runtime.plan import Card, ceil_div
from ..geometry import Geometry
from .banded import Core, Patches


class Costs(NamedTuple):
    """In cycles. Instructions take those of one of a multiprocessor's four schedulers."""

    launch: float = 6000
    sum_shares: float = 4000
    block: float = 1000
    turn: float = 300
    load_latency: float = 1500
    hidden_latency: float = 0.3  # what lookahead leaves of it
    mma: float = 6
    matrix_load: float = 3
    item: float = 150
    task_row: float = 30
    table_entry: float = 20
    total: float = 30
    place: float = 55
    access: float = 6
    pixel_pair: float = 80
    lone_warp: float = 1.4  # how much slower a warp is than its scheduler
    lone_staging: float = 3
    byte: float = 0.05
    byte_alone: float = 0.02
    read_request: float = 2
    write_request: float = 2
    overlap: float = 2.5  # the norm that blends the limits
    second_wave: float = 0.5
    moved: float = 0.3  # what movers leave of a patch's requests
    uneven: float = 0.3  # the wait for tasks that meet less padding than the mean
    company: float = 0.5  # how much of its solitary time a block hides behind its neighbours
    lone_row: float = 30


FORWARD = Costs(
    launch=9200.0,
    sum_shares=4000.0,
    block=809.0,
    turn=397.0,
    load_latency=591.0,
    hidden_latency=0.283,
    mma=2.28,
    matrix_load=1.56,
    item=26.7,
    task_row=12.1,
    table_entry=14.8,
    total=30.0,
    place=22.6,
    access=2.59,
    pixel_pair=3.88,
    lone_warp=1.33,
    lone_staging=4.0,
    byte=0.00434,
    byte_alone=0.0159,
    read_request=0.381,
    write_request=1.22,
    overlap=0.741,
    second_wave=0.727,
    moved=0.3,
    uneven=0.0876,
    company=0.258,
    lone_row=373.0,
)
WEIGHT_GRADIENT = Costs(
    launch=9290.0,
    sum_shares=7160.0,
    block=651.0,
    turn=520.0,
    load_latency=643.0,
    hidden_latency=0.276,
    mma=1.72,
    matrix_load=2.97,
    item=5.37,
    task_row=16.5,
    table_entry=20.0,
    total=36.7,
    place=12.2,
    access=1.23,
    pixel_pair=25.4,
    lone_warp=1.57,
    lone_staging=9.35,
    byte=0.00545,
    byte_alone=0.0333,
    read_request=0.218,
    write_request=2.0,
    overlap=0.742,
    second_wave=0.87,
    moved=0.3,
    uneven=0.0735,
    company=0.286,
    lone_row=100.0,
)


def resident_blocks(patches: Patches, card: Card) -> int:
    """Blocks that share one multiprocessor. The driver keeps 1 KB of shared memory for each."""
    by_memory = (card.shared_bytes + 1024) // (patches.shared_bytes + 1024)
    return max(1, min(by_memory, patches.core.max_threads // 32 // patches.tiling.warps))


def estimate(patches: Patches, card: Card, costs: Costs | None = None) -> float:
    """Cycles from launch to finish."""
    core, tiling = patches.core, patches.tiling
    costs = costs or (WEIGHT_GRADIENT if core.shifts else FORWARD)
    turns = ceil_div(patches.count, tiling.shares)
    task = _weight_gradient_task(patches, costs, turns) if core.shifts else _forward_task(patches, costs)
    staging, requests, round_trips = _staging(patches, costs)
    taps = tiling.channels * prod(patches.geometry.kernel[:2]) / 32
    setup = taps * (
        costs.total * patches.geometry.kernel[2] if core.shifts else costs.table_entry * 8 * core.band_tiles
    )
    traffic = tiling.channels * patches.dtype.itemsize * 8 * core.rows
    traffic *= patches.in_units * core.in_tiles + patches.out_units * core.tiles

    # One group of channels, for a block that has the multiprocessor to itself, and as a load on the multiprocessor.
    waiting = costs.load_latency * round_trips + costs.byte_alone * traffic
    waiting *= turns * costs.hidden_latency + (1 - costs.hidden_latency) / tiling.rounds if tiling.lookahead else turns
    crowding = max(costs.lone_warp, ceil_div(min(patches.tasks, tiling.warps), 4))
    waves = ceil_div(patches.tasks + tiling.movers, tiling.warps)
    longest = task * (
        waves
        + (
            costs.uneven
            if tiling.images >= 4 and 2 * patches.geometry.kernel[1] > patches.geometry.size[1] and waves % 2
            else 0
        )
    )
    computing = (
        min(crowding * longest, costs.lone_warp * longest + task * patches.tasks / 4)
        + costs.lone_row * waves * patches.geometry.kernel[0]
    )
    if tiling.movers:
        requests *= costs.moved * 4 / tiling.movers + 1 / turns
    alone = turns * (costs.turn + requests + computing) + waiting + costs.block
    alone += (turns * staging + setup) * max(costs.lone_staging / tiling.warps, 1 / 4)
    work = (turns * (task * patches.tasks + staging + costs.turn * tiling.warps / 4) + setup) / 4 + turns * requests / 2
    memory = turns * traffic * costs.byte

    def together(blocks: int) -> float:
        shared = alone * blocks ** (0.5 - costs.company)
        return (shared**costs.overlap + (blocks * work) ** costs.overlap + (blocks * memory) ** costs.overlap) ** (
            1 / costs.overlap
        )

    blocks = ceil_div(ceil_div(patches.channel_groups, tiling.rounds) * tiling.shares, card.multiprocessors)
    resident = min(blocks, resident_blocks(patches, card))
    waves, left_over = divmod(blocks, resident)
    last = costs.second_wave * together(left_over) + (1 - costs.second_wave) * together(resident) * left_over / resident
    fixed = costs.launch + (costs.sum_shares if core.shifts and tiling.shares > 1 else 0)
    return fixed + tiling.rounds * (waves * together(resident) + (last if left_over else 0))


def estimate_transposes(geometry: Geometry, dtype: torch.dtype, card: Card) -> float:
    """Cycles to change the memory format of a pass's two activations."""
    traffic = 2 * dtype.itemsize * (prod(geometry.input_shape) + prod(geometry.output_shape))
    return 8000 + 0.08 * traffic / card.multiprocessors


def _forward_task(patches: Patches, costs: Costs) -> float:
    core, tiling, geometry = patches.core, patches.tiling, patches.geometry
    span = core.rows * min(tiling.strips, ceil_div(16, tiling.images))
    steps = _useful_shifts(geometry.size[1], geometry.out_size[1], geometry.kernel[1], geometry.padding[1], span) / 2
    loads = core.in_tiles + core.band_tiles
    frame = steps * (core.rows * _band_products(core) * costs.mma + loads * costs.matrix_load) + costs.item
    return patches.products * geometry.kernel[0] * frame + costs.task_row * core.rows * core.tiles / 4


def _weight_gradient_task(patches: Patches, costs: Costs, turns: int) -> float:
    core, tiling, geometry = patches.core, patches.tiling, patches.geometry
    height = geometry.kernel[1]
    useful = _useful_shifts(
        geometry.size[1], geometry.out_size[1], height, geometry.padding[1], core.rows + core.shifts // 2
    )
    items = patches.out_units * useful / (height + 1) / 16 + (0.5 if tiling.images % 16 else 0)
    items = min(items / tiling.slices + (0.3 if tiling.slices > 1 else 0), ceil_div(patches.items, tiling.slices))
    loads = core.rows // 2 * core.tiles + (core.rows + core.shifts - 2) * (core.in_tiles / 2 + 1)
    item = core.rows // 2 * core.shifts * _band_products(core) * costs.mma + loads * costs.matrix_load
    flush = costs.task_row * (core.shifts + 1) * (core.band_tiles + 3) / 4
    if patches.copies_directly and patches.tasks <= tiling.warps:
        flush /= turns
    return patches.products * (items * item + costs.item) + flush


def _staging(patches: Patches, costs: Costs) -> tuple[float, float, float]:
    """Per patch: instruction cycles, cycles of requests for less than a cache line, and waits for memory."""
    core, tiling, geometry = patches.core, patches.tiling, patches.geometry
    cycles = requests = round_trips = 0.0
    sides = (
        (patches.in_units * core.in_tiles, geometry.size, True),
        (patches.out_units * core.tiles, geometry.out_size, core.shifts > 0),
    )
    for tiles, size, is_read in sides:
        pixels, vector = 8 * core.rows * tiles, patches.vector(size)
        accesses = (
            pixels * ceil_div(tiling.channels, vector) / 32
            if geometry.channels_last
            else pixels * tiling.channels / vector / 32
        )
        if geometry.channels_last:
            cycles += accesses / 2 * (costs.pixel_pair + costs.access * vector * patches.parts)
            requests += pixels * (costs.read_request if is_read else costs.write_request)
            round_trips += is_read * max(1, accesses / 8 / tiling.warps)
        else:
            cycles += accesses * (costs.place / tiling.images + costs.access * patches.parts)
            waits = vector == 1 or not patches.copies_directly
            round_trips += is_read * (
                max(1, accesses / min(tiling.images, 16 // vector) / tiling.warps) if waits else 0.5
            )
    return cycles, requests, round_trips


@lru_cache(maxsize=256)
def _band_products(core: Core) -> int:
    """MMAs per pair of rows."""
    if core.halo:
        return core.tiles * core.band_tiles
    return sum(min(core.left, out) + 1 + min(core.right, core.tiles - 1 - out) for out in range(core.tiles))


@lru_cache(maxsize=256)
def _useful_shifts(height: int, out_height: int, kernel: int, padding: int, span: int) -> float:
    """The mean number of shifts through which `span` output rows meet the input."""
    tops = range(0, out_height, span)
    tops = tops[:: ceil_div(len(tops), 64)]
    return sum(
        max(1, min(kernel + 1, height + padding - top) - max(0, padding - top - span + 2)) for top in tops
    ) / len(tops)
