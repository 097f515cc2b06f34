"""A model of a banded kernel's time, good enough to rank tilings."""

from functools import lru_cache

from ...runtime.plan import GpuProperties, ceil_div
from .banded import Core, Patches
from .costs import FORWARD, WEIGHT_GRADIENT, Costs


def resident_blocks(patches: Patches, properties: GpuProperties) -> int:
    """Blocks that share one multiprocessor."""
    by_memory = properties.room_for_blocks(patches.shared_bytes)
    return max(1, min(by_memory, patches.core.max_threads // 32 // patches.tiling.warps))


def estimate(patches: Patches, properties: GpuProperties) -> float:
    """Cycles from launch to finish."""
    core, tiling, (frames, height, width) = patches.core, patches.tiling, patches.geometry.kernel
    costs = WEIGHT_GRADIENT if core.shifts else FORWARD
    turns = ceil_div(patches.count, tiling.splits)
    task = _weight_gradient_task(patches, costs, turns) if core.shifts else _forward_task(patches, costs)
    staging, requests, round_trips = _staging(patches, costs)
    entries = tiling.channels * frames * height * (width if core.shifts else 8 * core.band_tiles)
    staging += costs.tap * entries / 32 / turns
    tiles = patches.in_units * core.in_tiles + patches.out_units * core.tiles
    traffic = tiling.channels * patches.dtype.itemsize * 8 * core.rows * tiles
    first_turn = 1 / (turns * tiling.rounds)
    if tiling.movers:
        requests *= costs.moved + (1 - costs.moved) * first_turn

    # Per turn: what keeps the multiprocessor busy besides the products, and what only keeps this block waiting.
    busy = staging / 4 + requests + costs.byte * traffic + costs.warp_turn * tiling.warps
    waits = costs.load_latency * round_trips + costs.lone_byte * traffic
    if tiling.lookahead:
        waits *= costs.hidden_latency + (1 - costs.hidden_latency) * first_turn
    waits += costs.turn + costs.block * first_turn + costs.lone_staging * staging / tiling.warps
    crews = _crews(patches.tasks, tiling.warps, tiling.movers)

    blocks = ceil_div(ceil_div(patches.channel_groups, tiling.rounds) * tiling.splits, properties.multiprocessors)
    resident = min(blocks, resident_blocks(patches, properties))

    def turn(together: int) -> float:
        lone = costs.lone_warp * task + costs.lone_task * frames
        # A crew takes its slowest warp's time or its scheduler's, and longer where the two are close.
        products = sum(
            times * (lone**3 + (task * ceil_div(together * crew, 4)) ** 3) ** (1 / 3) for crew, times in crews
        )
        return products + together * busy + waits

    waves, left_over = divmod(blocks, resident)
    fixed = costs.launch + (costs.sum_splits if tiling.splits > 1 else 0)
    return fixed + turns * tiling.rounds * (waves * turn(resident) + (turn(left_over) if left_over else 0))


@lru_cache(maxsize=4096)
def _crews(tasks: int, warps: int, movers: int) -> list[tuple[int, int]]:
    """How many warps multiply at once, and how many times so."""
    first = min(tasks, warps - movers)
    full, last = divmod(tasks - first, warps)
    return [(crew, times) for crew, times in ((first, 1), (warps, full), (last, 1)) if crew and times]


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
        if geometry.channels_last:
            accesses = pixels * ceil_div(tiling.channels, vector) / 32
            cycles += accesses / 2 * (costs.pixel_pair + costs.access * vector * patches.parts)
            requests += pixels * (costs.read_request if is_read else costs.write_request)
            round_trips += is_read * max(1, accesses / 10 / tiling.warps)
        else:
            accesses = pixels * tiling.channels / vector / 32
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
