"""Which CUDA kernel runs a pass of separable convolution, and how it is launched. Nothing here needs a GPU."""

import struct
from pathlib import Path
from typing import NamedTuple

import torch

from ..runtime.plan import ELEMENTS, GpuProperties, Launch, Variant, ceil_div, divisors

_KERNELS = Path(__file__).parent / "kernels"
_GROUP = 4  # the most channels that a thread works on at once
_SHORT, _LONG = 9, 64  # taps: up to the first, loops are unrolled; up to the second, a filter fits in registers


class Problem(NamedTuple):
    """One call. The strides are those of the output, the input, the vertical and the horizontal filters."""

    dtype: torch.dtype
    shape: tuple[int, ...]  # of the output
    taps: tuple[int, int]  # vertical, horizontal
    strides: tuple[tuple[int, ...], ...]
    alignment: int  # the most bytes, up to 16, that the rows of both filters can be moved in
    input_alignment: int

    @property
    def channel_groups(self) -> int:
        return ceil_div(self.shape[1], _GROUP)

    @property
    def group_channels(self) -> int:
        return ceil_div(self.shape[1], self.channel_groups)


class Tiling(NamedTuple):
    """The settings of tiled.cuh."""

    rows: int
    split: int
    vector: int
    warps: int
    blocks: int
    ahead: int


def choose(result: str, problem: Problem, properties: GpuProperties) -> Launch:
    """The launch that writes `result`, one of `arguments.ROLES`."""
    if result == "input":
        return input_gradient(problem)
    # A filter's gradient is a sum over all channels, which the faster kernels must hold at once.
    suits_fast = max(problem.taps) <= _LONG and (result == "output" or problem.channel_groups == 1)
    fast = []
    if suits_fast and problem.dtype.itemsize == 2 and min(problem.taps) > _SHORT:
        fast += [banded(result, problem, properties, warps) for warps in (8, 4)]
    if suits_fast and problem.dtype != torch.float64:
        fast += [tiled(result, problem, tiling) for tiling in _tilings(result, problem)]
    return next((launch for launch in fast if launch.shared_bytes <= properties.shared_bytes), direct(result, problem))


def direct(result: str, problem: Problem) -> Launch:
    if result == "output":
        return _launch("direct_forward", problem, (8, 32), 256, 0, problem.channel_groups)
    length = problem.taps[result == "horizontal"]
    groups = ceil_div(length, 8)
    settings = {"vertical": result == "vertical", "taps": ceil_div(length, groups), "channels": 1}
    return _launch("direct_filter_gradient", problem, (8, 32), 256, 0, groups, **settings)


def input_gradient(problem: Problem) -> Launch:
    down, across = problem.taps
    covered = (problem.shape[2] + down - 1, problem.shape[3] + across - 1)
    taps = ceil_div(across, ceil_div(across, _SHORT))
    warps, rows = 4, 2 if problem.dtype == torch.float64 else 4
    settings = {"rows": rows, "taps": taps, "short": down <= _SHORT}
    tile = (warps * rows, 33 - taps)
    return _launch("input_gradient", problem, tile, 32 * warps, 0, problem.channel_groups, covered, **settings)


def banded(result: str, problem: Problem, properties: GpuProperties, warps: int) -> Launch:
    down, across = problem.taps
    strip = 8 * warps
    # Few classes of channels and of alignment make few variants to compile.
    channels = max(2, problem.group_channels)
    filter_vector = 8 if problem.alignment == 16 else min(2, problem.alignment // 2)
    ring = 8 * ceil_div(down + 3, 8) * (strip - 8 + 16 * ceil_div(across + 7, 16))
    shared_bytes = 2 * (8 + channels * ring + 2 * (down + across) * (2 * strip + 8))
    blocks = max(1, min(properties.shared_bytes // (shared_bytes + 1024), 24 // warps))
    strips = problem.shape[0] * problem.channel_groups * ceil_div(problem.shape[3], strip)
    height = _strip_height(problem.shape[2], strips, blocks * properties.multiprocessors)
    settings = {"channels": channels, "warps": warps, "blocks": blocks}
    settings |= {"input_vector": min(2, problem.input_alignment // 2), "filter_vector": filter_vector}
    if result != "output":
        settings["vertical"] = result == "vertical"
    kernel = "banded_forward" if result == "output" else "banded_filter_gradient"
    return _launch(kernel, problem, (height, strip), 32 * warps, shared_bytes, problem.channel_groups, **settings)


def _strip_height(height: int, strips: int, resident: int) -> int:
    """Cuts the strips so that the last wave of blocks ends soonest. Filling a block's ring takes as long as 6 rows."""
    heights = (2 * ceil_div(height, 2 * cuts) for cuts in range(1, min(height, resident) + 1))
    return min(heights, key=lambda rows: ceil_div(strips * ceil_div(height, rows), resident) * (rows + 6))


def _tilings(result: str, problem: Problem) -> list[Tiling]:
    """The fastest on an H100 first, then one that needs less shared memory."""
    down, across = problem.taps
    ahead = down + 3 if down <= _SHORT else 2
    if across <= 16:
        return [Tiling(rows=4, split=1, vector=1, warps=4, blocks=4, ahead=ahead)]
    lean = Tiling(rows=4, split=2 if across <= 32 else 4, vector=1, warps=8, blocks=2, ahead=ahead)
    if not 32 < across <= 51:  # beyond that, half a filter for each pixel overflows the registers
        return [lean]
    if result == "output":
        return [Tiling(rows=4, split=2, vector=2, warps=12, blocks=1, ahead=ahead), lean]
    return [Tiling(rows=3, split=2, vector=2, warps=8, blocks=2, ahead=ahead), lean]


def tiled(result: str, problem: Problem, tiling: Tiling) -> Launch:
    down, across = problem.taps
    height = tiling.warps // tiling.split * tiling.rows
    turn = tiling.split * tiling.vector
    pitch = 32 - tiling.vector + ceil_div(across + tiling.vector - 1, turn) * turn
    shared_bytes = 4 * (height + down - 1) * problem.group_channels * pitch
    kernel = "tiled_forward" if result == "output" else f"tiled_{result}_gradient"
    threads = 32 * tiling.warps
    return _launch(kernel, problem, (height, 32), threads, shared_bytes, problem.channel_groups, **tiling._asdict())


def _launch(
    kernel: str,
    problem: Problem,
    tile: tuple[int, int],
    threads: int,
    shared_bytes: int,
    groups: int,
    covered: tuple[int, ...] = (),
    /,
    **settings: int,
) -> Launch:
    """One block for each sample, group, and tile of `covered`, which is the output's size unless given."""
    settings = {"v_taps": problem.taps[0], "h_taps": problem.taps[1], "channels": problem.group_channels, **settings}
    numbers = ((name.upper(), int(value)) for name, value in settings.items())
    variant = Variant(_KERNELS / f"sepconv_{kernel}.cu", (("ELEMENT", ELEMENTS[problem.dtype]), *numbers))
    down, across = map(ceil_div, covered or problem.shape[2:], tile)
    stride_words = struct.unpack("32i", struct.pack("16q", *(step for steps in problem.strides for step in steps)))
    sizes = (*problem.shape[1:], tile[0], *divisors(groups, across, down), 0)
    return Launch(
        variant, (problem.shape[0] * groups * down * across, 1, 1), threads, shared_bytes, stride_words + sizes
    )
