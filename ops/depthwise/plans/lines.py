"""Launches of the tensor-core kernels for strides, dilations and signals. kernels/lines.cuh explains the terms."""

from collections.abc import Iterator
from functools import cached_property
from itertools import product
from math import gcd, prod
from typing import NamedTuple

import torch

from ...runtime.plan import GpuProperties, Launch, ceil_div, divisors
from ..geometry import Geometry, Sizes
from .variants import LONGEST_SUM, MOST_SPLITS, even_piece, variant

MANY_TAPS = 81
_LONGEST_SEGMENT = 128  # columns
_MOST_WARPS, _MOST_SUMS = 8, 72
_FEWEST_GROUPS = 4
_UNTOUCHED = 2**20  # keeps a box's corner within 32 bits


class Axis(NamedTuple):
    kernel: int
    stride: int
    spread: int
    dilation: int
    padding: int

    @property
    def lowest(self) -> int:
        return ceil_div(-self.padding, self.spread)

    def staged(self, steps: int) -> int:
        highest = (self.spread - 1 + (self.kernel - 1) * self.dilation - self.padding) // self.spread
        return (steps - 1) * self.stride + highest - self.lowest + 1


class Lines:
    """One pass of a 3-D geometry."""

    def __init__(self, geometry: Geometry, name: str) -> None:
        self.geometry, self.is_weight_gradient, self.mirrored = (
            geometry,
            name == "weight_gradient",
            name == "input_gradient",
        )
        windows = zip(geometry.kernel, geometry.stride, geometry.dilation, geometry.padding, strict=True)
        self.axes = [
            Axis(kernel, 1, stride, dilation, (kernel - 1) * dilation - padding)
            if self.mirrored
            else Axis(kernel, stride, 1, dilation, padding)
            for kernel, stride, dilation, padding in windows
        ]
        self.source, self.target = (geometry.size, geometry.out_size)[:: -1 if self.mirrored else 1]
        self.steps = tuple(ceil_div(size, axis.spread) for size, axis in zip(self.target[:2], self.axes, strict=False))
        is_signal = geometry.flat and (geometry.size[1], geometry.out_size[1], geometry.kernel[1]) == (1, 1, 1)
        self.rank = 1 if is_signal and not geometry.padding[1] else 2 if geometry.flat else 3

        kernel, stride, spread, dilation, padding = self.axes[2]
        most = max(8, _LONGEST_SEGMENT // dilation // 8 * 8)
        self.taps = kernel if kernel <= most or stride * spread > 1 else 8 * ceil_div(even_piece(kernel, most), 8)
        self.segments, self.span = ceil_div(kernel, self.taps), (self.taps - 1) * dilation
        self.bands = prod(geometry.kernel[:2]) * self.segments
        self.shifted = self.source[2] % 4 > 0
        self.first_column = self.axes[2].lowest if self.shifted else self.axes[2].lowest // 8 * 8
        corner = self.first_column * spread + padding
        self.diagonals = range(ceil_div(-corner - 7 * spread, 8), (self.span - corner + 7 * stride) // 8 + 1)
        step = 2 - stride % 2
        self.accumulators = len(range(step * ceil_div(self.diagonals[0] - 1, step), self.diagonals.stop, step))
        most = max(1, min(_MOST_SUMS // (4 * self.accumulators), ceil_div(self.bands, _FEWEST_GROUPS)))
        self.warp_bands = even_piece(self.bands, most)
        self.groups = ceil_div(self.bands, self.warp_bands)

    @property
    def is_supported(self) -> bool:
        geometry = self.geometry
        for kernel, stride, dilation in zip(geometry.kernel, geometry.stride, geometry.dilation, strict=True):
            if stride > 4 or (stride > 1 and dilation > 1) or kernel * dilation > _UNTOUCHED:
                return False
        # Within a box, whose corner may lie in the padding, the rows' starts are counted in 32 bits.
        frames, rows = (size + max(0, -axis.lowest) for size, axis in zip(self.source[:2], self.axes, strict=False))
        if (frames * self.source[1] + rows) * self.source[2] > 2**32:
            return False
        fits = self.span <= _LONGEST_SEGMENT and max(geometry.padding) <= _UNTOUCHED
        return fits and geometry.multiplier == 1 and (self.groups <= _MOST_WARPS or not self.is_weight_gradient)

    def in_tiles(self, tiles: int) -> int:
        _, stride, spread, _, padding = self.axes[2]
        return (((8 * tiles - 1) * stride + self.span - padding) // spread - self.first_column) // 8 + 1

    def tile_choices(self) -> list[int]:
        """A signal's chunks must lie an odd number of tiles apart, to use all banks."""
        _, stride, spread, _, _ = self.axes[2]
        if spread > 1:
            return [3, 6] if spread == 3 else [4, 8]
        if self.rank == 1:
            return [3, 5, 7] if stride == 1 else [1, 3]
        if stride == 1:
            return [4, 7, 8]
        # Smaller kernels come here only on wide maps, and the direct ones need many variants for the rest.
        return [1, 2, 4] if prod(self.geometry.kernel) >= MANY_TAPS else [4] if self.is_weight_gradient else [2, 4]


class Tiling(NamedTuple):
    tiles: int
    images: int
    frames: int
    rows: int
    chunks: int
    warps: int
    lookahead: int = 0
    splits: int = 1


class _Side(NamedTuple):
    frames: int
    rows: int
    tiles: int
    phase_rows: int
    pitch: int
    frame_bytes: int


class Boxes:
    """The boxes that a tiling cuts from a pass."""

    def __init__(self, lines: Lines, tiling: Tiling) -> None:
        self.lines, self.tiling = lines, tiling
        frames, rows, columns = lines.axes
        self.units = tiling.images * tiling.frames * tiling.rows * tiling.chunks
        box = tiling.frames, tiling.rows, 8 * tiling.tiles * tiling.chunks
        self.per_axis = tuple(map(ceil_div, (*lines.steps, lines.target[2]), box))
        self.count = prod(self.per_axis) * ceil_div(lines.geometry.batch, tiling.images)
        tiles = (tiling.chunks - 1) * tiling.tiles * columns.stride // columns.spread + lines.in_tiles(tiling.tiles)
        tiles += (lines.segments - 1) * lines.taps * columns.dilation // 8
        tiles += lines.shifted
        self.input = self._side(frames.staged(tiling.frames), rows.staged(tiling.rows), tiles, rows.stride)
        self.output = self._side(
            tiling.frames, tiling.rows, tiling.tiles * tiling.chunks + (self._vector(lines.target) < 4), 1
        )
        self.input_bytes = self.buffer_bytes = tiling.images * self.input.frames * self.input.frame_bytes
        if lines.is_weight_gradient:
            self.buffer_bytes += tiling.images * tiling.frames * self.output.frame_bytes

    def _side(self, frames: int, rows: int, tiles: int, stride: int) -> _Side:
        """With pitches at which neighbouring units go on through the banks, also from one frame to the next."""
        phase_rows, pitch = ceil_div(rows, stride), tiles | 1
        frame = stride * phase_rows * pitch
        return _Side(frames, rows, tiles, phase_rows, 16 * pitch, 16 * (frame + (self.tiling.rows * pitch - frame) % 8))

    @cached_property
    def shared_bytes(self) -> int:
        lines, tiling = self.lines, self.tiling
        buffers = (1 + tiling.lookahead) * self.buffer_bytes
        if lines.is_weight_gradient:
            totals = tiling.warps // lines.groups * prod(lines.geometry.kernel)
            return max(16 * tiling.tiles + 16 + buffers, 4 * (tiling.warps * 128 * lines.accumulators + totals))
        _, stride, spread, _, _ = lines.axes[2]
        table = 16 * ceil_div(lines.bands * (8 * (len(lines.diagonals) - 1) + 7 * stride + 6 * spread + 1), 4)
        return table + tiling.warps * 256 * ((tiling.tiles | 1) + 1) + buffers

    @property
    def work(self) -> float:
        """Roughly a multiprocessor's cycles for one channel: of shared memory, and of the instructions to stage."""
        lines, tiling = self.lines, self.tiling
        staged = (
            tiling.images
            * self.input.frames
            * self.input.rows
            * self.input.tiles
            * (1 if self._vector(lines.source) == 8 else 2)
        )
        crew = tiling.warps // lines.groups if lines.is_weight_gradient else tiling.warps
        items = ceil_div(self.units, 16)
        band = 2 * lines.in_tiles(tiling.tiles) + (0 if lines.is_weight_gradient else 2 * len(lines.diagonals))
        item = lines.bands * band + (20 + 6 * tiling.tiles) * prod(axis.spread for axis in lines.axes[:2])
        return self.count * (150 + 0.3 * staged + item * (items + crew * ceil_div(items, crew)) / 2)

    def launch(self, dtype: torch.dtype) -> Launch:
        lines, tiling, geometry = self.lines, self.tiling, self.lines.geometry
        sizes = (
            *(geometry.batch, geometry.channels),
            *self._fields(self.input, lines.source),
            *self._fields(self.output, lines.target),
            *(*divisors(tiling.images, tiling.frames, tiling.rows), tiling.chunks, self.units),
            *(*divisors(*self.per_axis), self.count, self.buffer_bytes, tiling.lookahead),
            self.input_bytes if lines.is_weight_gradient else lines.mirrored,
        )
        settings = {"axes": lines.rank, "tiles": tiling.tiles, "taps": lines.taps, "shifted": lines.shifted}
        for name, axis in zip(("frame", "row", "column"), lines.axes, strict=True):
            settings |= {f"{name}_{field}": value for field, value in axis._asdict().items()}
        if lines.is_weight_gradient:
            kernel = variant("lines_weight_gradient", dtype, **settings, warp_bands=lines.warp_bands)
        else:
            kernel = variant("lines_forward", dtype, **settings)
        return Launch(kernel, (geometry.channels, tiling.splits, 1), 32 * tiling.warps, self.shared_bytes, sizes)

    @staticmethod
    def _vector(size: Sizes) -> int:
        return gcd(size[2], 8)

    def _fields(self, side: _Side, size: Sizes) -> tuple[int, ...]:
        vector = self._vector(size)
        counts = side.frames, side.rows, side.tiles * (2 if vector == 4 else 1)
        return (
            *size,
            *divisors(*counts, self.tiling.images * side.frames * side.rows),
            vector,
            side.pitch,
            side.frame_bytes,
            side.phase_rows,
        )


class Tuning(NamedTuple):
    buffer_bytes: int
    warps: int
    lookahead: int
    slack: float  # in waves of blocks, for those that end late


def tuning(lines: Lines) -> Tuning:
    """Measured on an H200. A volume's box is mostly padding unless it is large, which leaves no room for two."""
    if lines.mirrored and lines.rank == 3 and lines.target[2] % 2:
        return Tuning(12 * 1024, 4, 0, 1)  # rows that share a sector must be written at about the same time
    if lines.rank == 3:
        return Tuning((36 if lines.bands > 9 else 22) * 1024, 4, 0, 1)
    return Tuning((18 if lines.rank == 1 else 28) * 1024, 4, 1, 0)


def best_boxes(lines: Lines, properties: GpuProperties) -> Boxes | None:
    """None if not even the smallest box fits in shared memory."""
    wanted = tuning(lines)
    warps = lines.groups * max(1, wanted.warps // lines.groups) if lines.is_weight_gradient else wanted.warps
    fitting = [each for each in _boxes(lines, warps, wanted) if each.shared_bytes <= properties.shared_bytes]
    channels, multiprocessors = lines.geometry.channels, properties.multiprocessors

    def cost(boxes: Boxes) -> float:
        crowding = max(1, boxes.buffer_bytes / wanted.buffer_bytes)
        idling = max(1, 4 * multiprocessors / (channels * boxes.count))
        return boxes.work * crowding * idling**0.5

    if (best := min(fitting, key=cost, default=None)) is None:
        return None
    resident = min(properties.room_for_blocks(best.shared_bytes), max(1, 16 // warps))

    def duration(turns: int) -> float:
        waves = ceil_div(channels * ceil_div(best.count, turns), resident * multiprocessors)
        return (waves + wanted.slack) * (turns + 0.5 + lines.is_weight_gradient)

    splits = (max(1, waves * resident * multiprocessors // channels) for waves in range(1, 17))
    turns = min((ceil_div(best.count, count) for count in splits), key=duration)
    if lines.is_weight_gradient:
        turns = min(turns, max(1, LONGEST_SUM // (ceil_div(best.units, 16) * best.tiling.tiles)))
    return Boxes(lines, best.tiling._replace(splits=min(ceil_div(best.count, turns), MOST_SPLITS)))


def _boxes(lines: Lines, warps: int, wanted: Tuning) -> Iterator[Boxes]:
    for tiles in lines.tile_choices():
        sizes = *lines.steps, ceil_div(lines.target[2], 8 * tiles)
        for frames, rows, chunks in product(*map(_cuts, sizes)):
            is_whole = (frames, rows, chunks) == sizes
            for images in _cuts(lines.geometry.batch) if is_whole else (1,):
                if images * frames * rows * chunks * tiles <= 8192:
                    yield Boxes(lines, Tiling(tiles, images, frames, rows, chunks, warps, wanted.lookahead))


def _cuts(size: int) -> list[int]:
    return sorted({piece for power in range(9) for piece in (min(size, 2**power), even_piece(size, 2**power))})
