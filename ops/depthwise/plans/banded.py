"""Launches of the tensor-core kernels, for a given tiling. kernels/patch.cuh explains the terms."""

from math import gcd, prod
from typing import NamedTuple

import torch

from ...runtime.plan import Launch, ceil_div, divisor, divisors
from ..geometry import Geometry, Sizes
from .variants import variant


class Core(NamedTuple):
    """What is fixed at compile time."""

    tiles: int
    left: int
    right: int
    halo: bool
    rows: int
    max_threads: int
    shifts: int = 0  # only the weight gradient has them

    @property
    def band_tiles(self) -> int:
        return self.left + 1 + self.right

    @property
    def in_tiles(self) -> int:
        return self.tiles + self.left + self.right if self.halo else self.tiles


class Tiling(NamedTuple):
    """What is chosen at run time: the size of a patch, and who works on it."""

    channels: int
    images: int
    frames: int
    strips: int
    warps: int
    lookahead: int
    splits: int  # blocks that divide the patches of a channel
    slices: int = 1  # weight gradient: tasks that divide the items of a patch
    rounds: int = 1  # splits that a block takes one after another
    movers: int = 0  # channels-last forward: warps that write out one patch during the next one's products


class Patches:
    """The patches that a tiling cuts from a 3-D geometry, whose kernel counts the zeros between dilated taps."""

    def __init__(self, geometry: Geometry, dtype: torch.dtype, core: Core, tiling: Tiling) -> None:
        self.geometry, self.dtype, self.core, self.tiling = geometry, dtype, core, tiling
        self.parts = 3 if dtype == torch.float32 else 1
        self.products = self.parts * (self.parts + 1) // 2
        self.copies_directly = self.parts == 1 and not geometry.channels_last
        self.in_frames = min(geometry.size[0], tiling.frames + geometry.kernel[0] - 1)
        self.in_strips = ceil_div(min(geometry.size[1], tiling.strips * core.rows + geometry.kernel[1] - 1), core.rows)
        self.in_units = self.in_frames * self.in_strips * tiling.images
        self.out_units = tiling.frames * tiling.strips * tiling.images
        self.items = ceil_div(self.out_units, 16)
        box = (tiling.frames, tiling.strips * core.rows, 8 * core.tiles)
        self.per_axis = tuple(map(ceil_div, geometry.out_size, box))
        self.count = prod(self.per_axis) * ceil_div(geometry.batch, tiling.images)
        self.channel_groups = ceil_div(geometry.channels, tiling.channels)
        self.in_plane = self.in_units * (16 * core.in_tiles * core.rows | 16)
        self.out_plane = self.out_units * (8 * core.tiles * core.rows * (2 if core.shifts else dtype.itemsize) | 16)
        self._table_bytes = 0 if core.shifts else self._count_table_bytes()
        self.tasks = self._count_tasks()
        self.shared_bytes = self._count_shared_bytes()

    def with_crew(self, warps: int, lookahead: int, slices: int = 1, movers: int = 0) -> "Patches":
        """The same patches, in one split."""
        other = self._copy(Tiling(*self.tiling[:4], warps, lookahead, 1, slices, 1, movers))
        other.tasks = other._count_tasks()
        other.shared_bytes = other._count_shared_bytes()
        return other

    def with_splits(self, splits: int, rounds: int = 1) -> "Patches":
        tiling = self.tiling
        return self._copy(Tiling(*tiling[:6], splits, tiling.slices, rounds, tiling.movers))

    def _copy(self, tiling: Tiling) -> "Patches":
        """Works nothing out again, since the search for a plan makes hundreds."""
        other = object.__new__(Patches)
        other.__dict__ = vars(self).copy()
        other.tiling = tiling
        return other

    def vector(self, size: Sizes) -> int:
        """Elements per access to a tensor of this size."""
        run = gcd(self.geometry.channels, self.tiling.channels) if self.geometry.channels_last else size[2]
        return gcd(run, 16 // self.dtype.itemsize)

    def _count_shared_bytes(self) -> int:
        core, tiling = self.core, self.tiling
        zeros = (16 * core.in_tiles * max(4, core.rows) + 255) // 128 * 128
        buffers = (1 + (tiling.lookahead and self.copies_directly)) * tiling.channels * self.parts
        if core.shifts:
            scratch = 4 * (tiling.warps * (64 * (core.band_tiles + 1 | 1) + 8) + 8)
            return zeros + self._total_bytes + scratch + buffers * (self.in_plane + self.out_plane)
        return zeros + self.parts * self._table_bytes + tiling.channels * self.out_plane + buffers * self.in_plane

    def forward(self, mirrored: bool) -> Launch:
        frames, height, _ = self.geometry.kernel
        crew = 32 * self.tiling.warps // (self.tiling.channels * frames * self._table_pitch)
        own_sizes = (
            *divisor(min(max(1, crew), height)),
            self._table_bytes,
            *divisor(self.items),
            mirrored,
            self.tiling.movers,
        )
        return self._launch("banded_forward", own_sizes)

    def weight_gradient(self) -> Launch:
        axes = zip(self.geometry.kernel, self.geometry.dilation, strict=True)
        counts = (self.shift_groups, self.tiling.slices, *(ceil_div(span, step) for span, step in axes))
        return self._launch("banded_weight_gradient", (*divisors(*counts), self._total_bytes))

    @property
    def shift_groups(self) -> int:
        return ceil_div(self.geometry.kernel[1] + 1, self.core.shifts)

    def _count_tasks(self) -> int:
        """What the warps of a block divide among them."""
        if self.core.shifts:
            return self.tiling.channels * self.geometry.kernel[0] * self.shift_groups * self.tiling.slices
        return self.tiling.channels * self.items

    @property
    def _total_bytes(self) -> int:
        return _round_up(4 * self.tasks * (self.core.shifts + 1) * self.geometry.kernel[2])

    @property
    def _table_pitch(self) -> int:
        core = self.core
        return 8 * core.band_tiles + (0 if core.halo or max(core.left, core.right) < core.tiles - 1 else 6)

    def _count_table_bytes(self) -> int:
        frames, height, _ = self.geometry.kernel
        return _round_up(4 * ((self.tiling.channels * frames * (height + 2) + 2) * self._table_pitch + 6))

    def _launch(self, name: str, own_sizes: tuple[int, ...]) -> Launch:
        geometry, tiling = self.geometry, self.tiling
        in_vector, out_vector = self.vector(geometry.size), self.vector(geometry.out_size)
        patching = (
            *(geometry.batch, geometry.channels, *geometry.kernel, *geometry.padding),
            *(*geometry.size, *divisor(self.in_frames), *divisor(self.in_strips), self.in_plane, in_vector),
            *(*geometry.out_size, *divisor(tiling.frames), *divisor(tiling.strips), self.out_plane, out_vector),
            *(*divisor(tiling.images), tiling.channels, *divisor(ceil_div(tiling.channels, in_vector))),
            *divisors(*self.per_axis),
            *(self.count, *divisor(self.channel_groups), tiling.lookahead),
        )
        settings = dict(self.core._asdict(), channels_last=geometry.channels_last, volume=not geometry.flat)
        settings |= {"row_dilation": geometry.dilation[1], "column_dilation": geometry.dilation[2]}
        grid = (ceil_div(self.channel_groups, tiling.rounds), tiling.splits, 1)
        kernel = variant(name, self.dtype, **settings)
        return Launch(kernel, grid, 32 * tiling.warps, self.shared_bytes, patching + own_sizes)


def _round_up(size: int) -> int:
    return ceil_div(size, 16) * 16
