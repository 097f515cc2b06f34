"""Launches of the tensor-core kernels for small kernels in channels-last. kernels/pixels.cuh explains the terms."""

from itertools import product
from math import prod
from typing import NamedTuple

import torch

from ...runtime.plan import GpuProperties, Launch, ceil_div, divisors
from ..geometry import Geometry
from .variants import LONGEST_SUM, MOST_SPLITS, even_piece, variant

LARGEST_KERNEL = 9


class Tuning(NamedTuple):
    channels: int
    rows: int
    lookahead: int
    blocks: int  # that should fit a multiprocessor's registers


def tunings(geometry: Geometry, is_weight_gradient: bool) -> list[Tuning]:
    """In the order of preference, as measured on an H200. The later ones need less shared memory."""
    is_light = geometry.flat and not is_weight_gradient and max(geometry.kernel) <= 7
    return [Tuning(16, 4, 1, 3)] * is_light + [Tuning(32, 4, 1, 1), Tuning(32, 4, 0, 1), Tuning(16, 4, 0, 2)]


class Boxes:
    """The boxes of `frames` x `strips` x `chunks` units that a 3-D geometry is cut into."""

    def __init__(self, geometry: Geometry, tuning: Tuning, is_weight_gradient: bool, units: tuple[int, ...]) -> None:
        self.geometry, self.tuning, self.is_weight_gradient, self.units = geometry, tuning, is_weight_gradient, units
        (frames, strips, chunks), (depth, height, width), pixel = units, geometry.kernel, 2 * tuning.channels + 16
        self.output = rows, columns = strips * tuning.rows, 8 * chunks
        self.input = rows + height - 1, columns + 4 * ceil_div(width - 1, 4)
        self.all_frames = geometry.batch * geometry.out_size[0]
        self.per_axis = tuple(map(ceil_div, geometry.out_size[1:], self.output))
        self.count = prod(self.per_axis) * ceil_div(self.all_frames, frames)
        self.pitches = [(columns | 1) * pixel for _, columns in (self.input, self.output)]
        self.input_bytes = frames * self.input[0] * self.pitches[0]
        self.buffer_bytes = self.input_bytes + is_weight_gradient * frames * rows * self.pitches[1]
        self.table_bytes = 0 if is_weight_gradient else depth * height * (width + 1) * pixel
        buffers = (1 + tuning.lookahead) * self.buffer_bytes
        self.shared_bytes = max(self.table_bytes + buffers, is_weight_gradient * 512 * tuning.channels)

    @property
    def work(self) -> float:
        """The MMA takes as long for fewer units, and about as long as to stage 16 of them."""
        return self.count * (128 * self.tuning.rows + self.units[0] * prod(self.input))

    def _places(self, size: tuple[int, int]) -> tuple[int, ...]:
        """The columns, and the threads for each that end soonest. A block has threads for 64 pixels."""
        rows, columns = size
        crews = range(1, min(rows, 8) + 1)
        crew = min(crews, key=lambda crew: ceil_div(self.units[0] * crew * columns, 64) * (7 + ceil_div(rows, crew)))
        return divisors(columns, crew)

    def launch(self, dtype: torch.dtype, properties: GpuProperties, mirrored: bool) -> Launch:
        geometry, tuning, (frames, strips, chunks) = self.geometry, self.tuning, self.units
        depth, height, width = geometry.kernel
        block_channels = 8 * even_piece(geometry.channels // 8, tuning.channels // 8)
        if not geometry.channels % 16:
            block_channels = min(tuning.channels, geometry.channels)  # whole sectors
        groups = ceil_div(geometry.channels, block_channels) * (depth if self.is_weight_gradient else 1)
        resident = min(tuning.blocks, properties.room_for_blocks(self.shared_bytes))
        turns = ceil_div(self.count, max(1, resident * properties.multiprocessors // groups))
        splits = min(ceil_div(self.count, min(turns, LONGEST_SUM // tuning.rows)), MOST_SPLITS)
        sizes = (
            *(geometry.channels, block_channels, self.all_frames),
            *(*divisors(geometry.out_size[0], depth), *geometry.padding),
            *(*geometry.size, self.input[0], self.pitches[0], *self._places(self.input)),
            *(*geometry.out_size, self.output[0], self.pitches[1], *self._places(self.output)),
            *(frames, *divisors(strips, chunks, *self.per_axis), self.count, self.buffer_bytes, tuning.lookahead),
            *((self.input_bytes,) if self.is_weight_gradient else (self.table_bytes, mirrored)),
        )
        settings = {"channels": tuning.channels, "rows": tuning.rows, "blocks": tuning.blocks}
        name = "pixels_weight_gradient" if self.is_weight_gradient else "pixels_forward"
        kernel = variant(name, dtype, **settings, kernel_height=height, kernel_width=width)
        return Launch(kernel, (groups, splits, 1), 8 * tuning.channels, self.shared_bytes, sizes)


def best_boxes(geometry: Geometry, is_weight_gradient: bool, properties: GpuProperties) -> Boxes | None:
    """None if no box fits in shared memory."""
    frames, height, width = geometry.out_size
    for tuning in tunings(geometry, is_weight_gradient):
        candidates = []
        for strips, chunks in product(range(1, 17), repeat=2):
            if strips * chunks <= 16 and (strips - 1) * tuning.rows < height and (chunks - 1) * 8 < width:
                units = min(16 // (strips * chunks), geometry.batch * frames), strips, chunks
                candidates.append(Boxes(geometry, tuning, is_weight_gradient, units))
        least = min(each.work for each in candidates)
        fitting = [
            each for each in candidates if each.shared_bytes <= properties.shared_bytes and each.work < 1.3 * least
        ]
        if fitting:
            return min(fitting, key=lambda each: each.work)
    return None
