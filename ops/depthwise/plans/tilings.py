"""Chooses a banded kernel's tiling: lists those that fit the GPU, and takes the one with the least estimated time."""

from collections.abc import Iterator
from itertools import product

import torch

from ...runtime.plan import GpuProperties, ceil_div
from ..geometry import Geometry
from .banded import Core, Patches, Tiling
from .estimate import estimate, resident_blocks
from .variants import MOST_SPLITS

_FINALISTS = 16  # patch sizes whose every tiling is estimated


def best_patches(geometry: Geometry, dtype: torch.dtype, core: Core, properties: GpuProperties) -> Patches | None:
    """None if not even the smallest patch fits in shared memory."""

    def promise(box: Patches) -> float:
        most = core.max_threads // 32
        warps = max(2, most // resident_blocks(box, properties) // 2 * 2)
        trial = box.with_crew(warps, geometry.channels_last, _slices(box, warps))
        room = properties.multiprocessors * resident_blocks(trial, properties)
        return estimate(trial.with_splits(_splits(trial, room)), properties)

    finalists = sorted(_boxes(geometry, dtype, core, properties), key=promise)[:_FINALISTS]
    return min(_tilings(finalists, properties), key=lambda patches: estimate(patches, properties), default=None)


def candidates(geometry: Geometry, dtype: torch.dtype, core: Core, properties: GpuProperties) -> Iterator[Patches]:
    return _tilings(_boxes(geometry, dtype, core, properties), properties)


def _tilings(boxes: list[Patches], properties: GpuProperties) -> Iterator[Patches]:
    for box in boxes:
        for patches in _crews(box):
            if patches.shared_bytes > properties.shared_bytes:
                continue
            lookahead = patches.tiling.lookahead
            room = properties.multiprocessors * resident_blocks(patches, properties)
            for splits in sorted({_splits(patches, blocks) for blocks in (room // 2, room, 2 * room, 4 * room)}):
                if splits < patches.count or not lookahead:
                    yield patches.with_splits(splits)
                rounds = ceil_div(patches.channel_groups * splits, room)
                if lookahead and rounds > 1:
                    yield patches.with_splits(splits, rounds)


def _splits(patches: Patches, blocks: int) -> int:
    """Enough even splits to make about so many blocks."""
    turns = ceil_div(patches.count, max(1, blocks // patches.channel_groups))
    return min(ceil_div(patches.count, turns), MOST_SPLITS)


def _slices(box: Patches, warps: int) -> int:
    return max(1, min(warps // box.tasks, box.items)) if box.core.shifts else 1


def _boxes(geometry: Geometry, dtype: torch.dtype, core: Core, properties: GpuProperties) -> list[Patches]:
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
        patches = Patches(geometry, dtype, core, Tiling(*box, warps=2, lookahead=0, splits=1))
        if patches.shared_bytes <= properties.shared_bytes:
            staged = patches.count * (patches.in_units + 16 * patches.items)
            sector_use = min(box[0] * dtype.itemsize, 16) / 16 if geometry.channels_last else 1
            scored.append((staged / sector_use, patches))
    least = min((waste for waste, _ in scored), default=0)
    return [patches for waste, patches in scored if waste <= 1.7 * least]


def _even_cuts(size: int) -> set[int]:
    return {ceil_div(size, pieces) for pieces in (1, 2, 3, 4)} | {min(size, piece) for piece in (1, 2, 4, 8, 16, 32)}


def _crews(box: Patches) -> Iterator[Patches]:
    """The ways to put warps to work on a patch."""
    channels_last, most = box.geometry.channels_last, box.core.max_threads // 32
    can_look_ahead = channels_last or (box.copies_directly and box.vector(box.geometry.size) > 1)
    for warps in sorted({min(count, most) for count in (2, 4, 8, 12, 16, 20, max(2, box.tasks))}):
        slices = _slices(box, warps)
        if warps > max(4, 2 * box.tasks * slices):
            continue
        for lookahead in range(1 + can_look_ahead):
            yield box.with_crew(warps, lookahead, slices)
        for movers in (2, 4, 8) if channels_last and not box.core.shifts else ():
            if 2 * movers <= warps:
                yield box.with_crew(warps, lookahead=1, movers=movers)
