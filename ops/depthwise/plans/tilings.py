"""Chooses a banded kernel's tiling: lists those that fit the card, and takes the one with the least estimated time."""

from collections.abc import Iterator
from itertools import product

import torch

from ...runtime.plan import Card, ceil_div
from ..geometry import Geometry
from .banded import Core, Patches, Tiling
from .estimate import estimate, resident_blocks
from .variants import MOST_SHARES


def best_patches(geometry: Geometry, dtype: torch.dtype, core: Core, card: Card) -> Patches | None:
    """None if not even the smallest patch fits in shared memory."""
    return min(candidates(geometry, dtype, core, card), key=lambda patches: estimate(patches, card), default=None)


def candidates(geometry: Geometry, dtype: torch.dtype, core: Core, card: Card) -> Iterator[Patches]:
    for boxes in _boxes(geometry, dtype, core, card):
        for tiling in _crews(boxes):
            patches = Patches(geometry, dtype, core, tiling)
            if patches.shared_bytes > card.shared_bytes:
                continue
            room = card.multiprocessors * resident_blocks(patches, card)
            counts = {max(1, min(waves * room // patches.channel_groups, patches.count)) for waves in (0.5, 1, 2, 4)}
            for turns in sorted({ceil_div(patches.count, int(shares)) for shares in counts}):
                shares = min(ceil_div(patches.count, turns), MOST_SHARES)
                if turns > tiling.lookahead:
                    yield Patches(geometry, dtype, core, tiling._replace(shares=shares))
                rounds = ceil_div(patches.channel_groups * shares, room)
                if tiling.lookahead and rounds > 1 and patches.copies_directly:
                    yield Patches(geometry, dtype, core, tiling._replace(shares=shares, rounds=rounds))


def _boxes(geometry: Geometry, dtype: torch.dtype, core: Core, card: Card) -> list[Patches]:
    """Patch sizes that fit, without those that leave much of the MMA or of a memory sector unused."""
    frames, height, _ = geometry.out_size
    boxes = product(
        {min(geometry.channels, count) for count in (1, 2, 4, 8, 16, 32)},
        {min(geometry.batch, count) for count in (1, 2, 4, 8, 16, 32, 64)},
        _even_cuts(frames),
        _even_cuts(ceil_div(height, core.rows)),
    )
    scored = []
    for box in sorted(boxes):
        patches = Patches(geometry, dtype, core, Tiling(*box, warps=2, lookahead=0, shares=1))
        if patches.shared_bytes <= card.shared_bytes:
            staged = patches.count * (patches.in_units + 16 * patches.items)
            sector_use = min(box[0] * dtype.itemsize, 16) / 16 if geometry.channels_last else 1
            scored.append((staged / sector_use, patches))
    least = min((waste for waste, _ in scored), default=0)
    return [patches for waste, patches in scored if waste <= 1.7 * least]


def _even_cuts(size: int) -> set[int]:
    return {ceil_div(size, pieces) for pieces in (1, 2, 3, 4)} | {min(size, piece) for piece in (1, 2, 4, 8, 16, 32)}


def _crews(patches: Patches) -> Iterator[Tiling]:
    core, tiling, geometry = patches.core, patches.tiling, patches.geometry
    asynchronous = geometry.channels_last or (patches.parts == 1 and patches.vector(geometry.size) > 1)
    tasks = patches.tasks
    most = core.max_threads // 32
    for warps in sorted({2, 4, 8, min(12, most), min(16, most), min(max(2, tasks), most)}):
        slices = max(1, min(warps // tasks, patches.items)) if core.shifts else 1
        if warps <= max(4, 2 * tasks * slices):
            for lookahead in range(1 + asynchronous):
                yield tiling._replace(warps=warps, lookahead=lookahead, slices=slices)
