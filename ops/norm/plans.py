"""How the normalisation kernels are launched. Nothing here needs a GPU."""

import struct
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import torch

from ..runtime.plan import ELEMENTS, GpuProperties, Launch, Variant, ceil_div, divisor

COLUMNS = 4  # channels that a thread moves at once
MOST_ROWS = 2**30

_KERNELS = Path(__file__).parent / "kernels"
_STRIP, _THREADS, _SHARED_BYTES = 64, 512, 33 * 512  # as in strip.cuh
_BLOCKS_PER_MULTIPROCESSOR = 2
_FEWEST_SPLIT_ROWS, _MOST_SPLIT_ROWS = 128, 2**15  # longer sums would lose accuracy in fp32


class Problem(NamedTuple):
    dtype: torch.dtype
    batch: int
    pixels: int  # of a sample
    channels: int
    activation: str  # "none", "relu" or "gelu"
    has_residual: bool
    eps: float
    momentum: float

    @property
    def backward_reads_residual(self) -> bool:
        return self.has_residual and self.activation != "none"


class Plan(NamedTuple):
    splits: int
    statistics: Launch
    forward: Launch
    gradient_sums: Launch
    backward: Launch


@lru_cache(maxsize=4096)
def choose(problem: Problem, properties: GpuProperties) -> Plan:
    """Cuts the rows into as many splits as fill the GPU once."""
    rows, strips = problem.batch * problem.pixels, ceil_div(problem.channels, _STRIP)
    wanted = max(1, _BLOCKS_PER_MULTIPROCESSOR * properties.multiprocessors // strips)
    split_rows = min(max(ceil_div(rows, wanted), _FEWEST_SPLIT_ROWS), _MOST_SPLIT_ROWS)
    splits = ceil_div(rows, split_rows)
    floats = struct.unpack("=2i", struct.pack("=2f", problem.eps, problem.momentum))
    sizes = (rows, problem.channels, split_rows, *divisor(problem.pixels), *floats)

    def launch(name: str, **settings: int | str) -> Launch:
        variant = Variant(_KERNELS / f"norm_{name}.cu", (("ELEMENT", ELEMENTS[problem.dtype]), *settings.items()))
        return Launch(variant, (strips, splits, 1), _THREADS, _SHARED_BYTES, sizes)

    activation = problem.activation.upper()
    return Plan(
        splits,
        launch("statistics"),
        launch("forward", ACTIVATION=activation, RESIDUAL=int(problem.has_residual)),
        launch("gradient_sums", ACTIVATION=activation, RESIDUAL=int(problem.backward_reads_residual)),
        launch("backward", ACTIVATION=activation, RESIDUAL=int(problem.backward_reads_residual)),
    )
