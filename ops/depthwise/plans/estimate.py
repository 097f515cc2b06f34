"""A model of a banded kernel's time, good enough to rank tilings."""

from ...runtime.plan import Card, ceil_div
from .banded import Patches


def resident_blocks(patches: Patches, card: Card) -> int:
    """Blocks that share one multiprocessor. The driver keeps 1 KB of shared memory for each."""
    by_memory = (card.shared_bytes + 1024) // (patches.shared_bytes + 1024)
    return max(1, min(by_memory, patches.core.max_threads // 32 // patches.tiling.warps))


def estimate(patches: Patches, card: Card) -> float:
    geometry, core, tiling = patches.geometry, patches.core, patches.tiling
    resident = resident_blocks(patches, card)
    blocks = ceil_div(patches.channel_groups * tiling.shares, card.multiprocessors)
    turns = ceil_div(patches.count, tiling.shares)
    rows = min(geometry.kernel[1], geometry.size[1] + core.rows)
    if tiling.images >= 8:
        rows *= 0.85
    mma = patches.items * geometry.kernel[0] * rows * core.rows * core.tiles * core.band_tiles * 0.8 * tiling.channels
    mma *= patches.parts * (patches.parts + 1) / 2
    memory = tiling.channels * (patches.in_plane * patches.parts + patches.out_plane) / 13
    tasks = patches.tasks
    alone = mma / tasks * 6 * ceil_div(tasks, tiling.warps) + (500 if tiling.lookahead else 2500 + memory / 2)
    together = min(resident, blocks) * max(mma, memory)
    return ceil_div(blocks, resident) * (3000 + turns * (alone**2 + together**2) ** 0.5) + 4000 * (core.shifts and tiling.shares > 1)
