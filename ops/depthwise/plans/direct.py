"""Launches of the direct kernels. kernels/runs.cuh explains the terms."""

from math import gcd, prod
from typing import NamedTuple

import torch

from ...runtime.plan import GpuProperties, Launch, ceil_div, divisor, divisors
from ..geometry import Geometry, Sizes
from .variants import MOST_SPLITS, even_piece, sum_type, variant

_LONGEST_STEP = 4  # strides and dilations beyond this gain nothing from a window
_LONG_SUM = 500  # terms
_LINE_BYTES = 128  # of neighbouring channels per block
FEWEST_STACKED = 2**22  # outputs in channels-last; fewer would leave multiprocessors idle
_BUSY_THREADS = 512  # per multiprocessor


class _Effort(NamedTuple):
    """How much a thread takes on."""

    run: int
    turns: int  # runs, if that leaves enough blocks
    threads: int
    lanes: int = 1
    stack: int = 1
    blocks: int = 0
    sum_bytes: int = 0  # of the weight gradient, if not the usual


def stacked(geometry: Geometry, dtype: torch.dtype, is_weight_gradient: bool) -> _Effort | None:
    """For the kernels that gain most from sharing input rows: tall strips, and 3x3 in channels-last."""
    (_, height, width), turns = geometry.kernel, 32 if is_weight_gradient else 4
    if dtype.itemsize != 2 or max(geometry.stride + geometry.dilation) > 1:
        return None
    if not geometry.channels_last:
        return _Effort(8, turns, 256, stack=8, blocks=2) if width == 1 and 9 <= height <= 32 else None
    if (height, width) != (3, 3) or prod(geometry.output_shape) < FEWEST_STACKED:
        return None
    run, stack = (7, 7) if geometry.out_size[1] % 7 == geometry.out_size[2] % 7 == 0 else (8, 4)
    if is_weight_gradient and geometry.flat:
        return _Effort(run, turns, 256, lanes=2, stack=4, blocks=2)
    return _Effort(run, turns, 128, lanes=2, stack=stack, blocks=1, sum_bytes=80)


def forward(geometry: Geometry, dtype: torch.dtype, properties: GpuProperties, mirrored: bool = False) -> Launch:
    if geometry.channels_last:
        effort = _channels_last_effort(geometry, geometry.out_size[2], turns=4, widest_for_four_lanes=7)
    else:
        effort = _Effort(_contiguous_run(geometry), turns=1, threads=128)
    effort = stacked(geometry, dtype, False) or effort
    at_once = effort.stack > 1 or (geometry.kernel[1] <= 3 and (geometry.stride[2] == 1 or geometry.flat))
    return _output_runs(geometry, dtype, properties, effort).launch(
        "direct_forward", skip=-geometry.padding[2], mirrored=mirrored, tap_rows=geometry.kernel[1] if at_once else 1
    )


def input_gradient(geometry: Geometry, dtype: torch.dtype, properties: GpuProperties) -> Launch:
    if geometry.channels_last:
        effort = _channels_last_effort(geometry, geometry.size[2], turns=4, widest_for_four_lanes=7)
    else:
        effort = _Effort(run=16, turns=4, threads=128)
    stride, dilation, padding = geometry.stride[2], geometry.dilation[2], geometry.padding[2]
    run, taps, phase = stride * ceil_div(effort.run, stride), _taps(geometry), padding % stride
    if stride > _LONGEST_STEP or (taps < geometry.kernel[2] and taps * dilation % stride):
        run, taps, phase = 1, 1, 0
    vector = _vector(geometry, dtype, effort, geometry.out_size, ceil_div(run, stride), taps * dilation // stride, taps)
    runs = _Runs(geometry, dtype, properties, effort._replace(run=run), taps, vector, in_input=True)
    lowest = ceil_div(phase - (taps - 1) * dilation, stride)
    launch = runs.launch("direct_input_gradient", skip=padding // stride + lowest, phase=phase)
    axes = zip(geometry.stride[:2], geometry.dilation[:2], strict=True)
    periods = tuple(step // gcd(*steps) for steps in axes for step in steps)
    return launch._replace(sizes=launch.sizes + periods)


def weight_gradient(geometry: Geometry, dtype: torch.dtype, properties: GpuProperties) -> Launch:
    frames, height, width = geometry.kernel
    if geometry.channels_last:
        effort = _channels_last_effort(geometry, geometry.out_size[2], turns=32, widest_for_four_lanes=3)
    else:
        effort = _Effort(_contiguous_run(geometry), turns=12, threads=256 if width <= 7 else 128)
    effort = stacked(geometry, dtype, True) or effort
    runs = _output_runs(geometry, dtype, properties, effort)
    row_bytes = runs.taps * runs.lanes * sum_type(dtype).itemsize  # of a thread's sums
    lines = max(1, (effort.sum_bytes or (256 if runs.taps <= 5 else 128)) // row_bytes)
    tap_rows = even_piece(height, lines)
    tap_frames = even_piece(frames, max(1, lines // height))
    groups = (ceil_div(frames, tap_frames), ceil_div(height, tap_rows), ceil_div(width, runs.taps))
    launch = runs.launch(
        "direct_weight_gradient",
        skip=-geometry.padding[2],
        tap_groups=prod(groups),
        least_turns=2,
        tap_frames=tap_frames,
        tap_rows=tap_rows,
        run_vector=runs.vector if geometry.channels_last else gcd(geometry.out_size[2], runs.run, runs.vector),
    )
    shared_bytes = launch.threads // 32 * runs.across * tap_frames * tap_rows * row_bytes
    return launch._replace(shared_bytes=shared_bytes, sizes=launch.sizes + divisors(*groups))


def _channels_last_effort(geometry: Geometry, width: int, turns: int, widest_for_four_lanes: int) -> _Effort:
    lanes = 4 if geometry.channels % 4 == 0 and geometry.kernel[2] <= widest_for_four_lanes else 2
    runs = (7, 8) if lanes == 4 or width <= 8 else (14, 16)
    return _Effort(min(runs, key=lambda run: ceil_div(width, run) * (run + 2)), turns, 256, lanes)


def _contiguous_run(geometry: Geometry) -> int:
    return 16 if geometry.stride[2] == 1 or geometry.kernel[2] > 7 else 8


def _output_runs(geometry: Geometry, dtype: torch.dtype, properties: GpuProperties, effort: _Effort) -> "_Runs":
    stride, dilation, taps = geometry.stride[2], geometry.dilation[2], _taps(geometry)
    if stride > _LONGEST_STEP:
        effort = effort._replace(run=1)
    vector = _vector(geometry, dtype, effort, geometry.size, effort.run * stride, taps * dilation, taps)
    return _Runs(geometry, dtype, properties, effort, taps, vector, in_input=False)


def _taps(geometry: Geometry) -> int:
    """As many of a kernel row's taps as keep their window in registers."""
    width, dilation = geometry.kernel[2], geometry.dilation[2]
    if dilation > _LONGEST_STEP:
        return 1
    if (width - 1) * dilation < (16 if geometry.channels_last else 32):
        return width
    return 16 >> (dilation - 1).bit_length()


def _vector(
    geometry: Geometry, dtype: torch.dtype, effort: _Effort, source: Sizes, run_step: int, tap_step: int, taps: int
) -> int:
    """Elements per load. Windows lie `run_step` columns apart from run to run, and `tap_step` within a kernel row."""
    widest = 16 // dtype.itemsize
    if geometry.channels_last:
        return gcd(geometry.channels, widest, effort.lanes) if geometry.multiplier == 1 else 1
    return gcd(source[2], widest, run_step, tap_step if taps < geometry.kernel[2] else 0)


class _Runs:
    """The runs of a 3-D geometry's input or output."""

    def __init__(
        self,
        geometry: Geometry,
        dtype: torch.dtype,
        properties: GpuProperties,
        effort: _Effort,
        taps: int,
        vector: int,
        in_input: bool,
    ) -> None:
        self.geometry, self.dtype, self.properties, self.effort = geometry, dtype, properties, effort
        self.run, self.taps, self.vector = effort.run, taps, vector
        self.source, self.target = (
            (geometry.out_size, geometry.size) if in_input else (geometry.size, geometry.out_size)
        )
        self.channels = geometry.channels * (1 if in_input else geometry.multiplier)
        self.lanes, self.across, self.weight_bytes = 1, 1, 0
        if geometry.channels_last:
            self.lanes = vector
            per_set = (
                vector * prod(geometry.kernel) * (geometry.multiplier if in_input else 1) * sum_type(dtype).itemsize
            )
            most = min(32, _LINE_BYTES // (vector * dtype.itemsize))
            while self.across < min(most, self.channels // vector) and 2 * self.across * per_set <= 32 * 1024:
                self.across *= 2
            self.weight_bytes = self.across * per_set

    def launch(
        self, name: str, skip: int, tap_groups: int = 1, least_turns: int = 1, mirrored: bool = False, **settings: int
    ) -> Launch:
        geometry = self.geometry
        frames, height, width = self.target
        height, row_runs = ceil_div(height, self.effort.stack), ceil_div(width, self.run)
        runs = geometry.batch * frames * height * row_runs
        groups = ceil_div(self.channels, self.across * self.lanes) * tap_groups
        threads = self.effort.threads
        if not geometry.channels_last:
            threads = min(threads, 32 * ceil_div(runs, 32))
        places = threads // self.across
        # Whole waves of blocks, as few as the effort allows.
        wave = _BUSY_THREADS // self.effort.threads * self.properties.multiprocessors
        waves = ceil_div(groups * ceil_div(runs, places), wave * self.effort.turns)
        turns = min(max(least_turns, ceil_div(runs, max(1, waves * wave // groups) * places)), 2 * self.effort.turns)
        runs_per_block = places * max(turns, ceil_div(runs, MOST_SPLITS * places))
        sizes = (
            *(self.channels, *divisor(geometry.multiplier), *self.source, *self.target),
            *(*geometry.kernel, *geometry.padding, *geometry.dilation),
            *(*divisor(geometry.stride[0]), *divisor(geometry.stride[1])),
            *(*divisor(row_runs), *divisor(height), *divisor(frames), runs, runs_per_block, *divisor(self.across)),
            *(gcd(width, self.run, 16 // self.dtype.itemsize), *divisor(prod(geometry.kernel)), mirrored),
        )
        kernel = variant(
            name,
            self.dtype,
            channels_last=geometry.channels_last,
            volume=not geometry.flat,
            run=self.run,
            stack=self.effort.stack,
            blocks=self.effort.blocks,
            taps=self.taps,
            stride=geometry.stride[2],
            dilation=geometry.dilation[2],
            whole_row=self.taps == geometry.kernel[2],
            long_sum=self.dtype == torch.float32 and prod(geometry.kernel) * geometry.multiplier > _LONG_SUM,
            vector=self.vector,
            skip=0 if geometry.channels_last else skip % self.vector,
            **settings,
        )
        return Launch(kernel, (groups, ceil_div(runs, runs_per_block), 1), threads, self.weight_bytes, sizes)
