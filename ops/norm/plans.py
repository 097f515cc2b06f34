"""How the kernels of kernels/tiles.cuh are launched, and those that make its tables. Nothing here needs a GPU."""

import struct
from math import gcd
from pathlib import Path
from typing import NamedTuple

import torch

from ..runtime.plan import ELEMENTS, GpuProperties, Launch, Variant, ceil_div, divisor, divisors

KERNELS = Path(__file__).parent / "kernels"
ACTIVATIONS = ("none", "relu", "relu6", "gelu", "silu", "hardswish")
MOST_BRANCHES = 6
MOST_ROWS = 2**30  # pixels in a batch
MOST_EXCITED = 12288  # channels and hidden units, which shared memory holds
SPLITS, RANKS, RUNNING, TABLE = range(4)  # where the statistics come from, as in tiles.cuh

_MOST_PARTS = 16
_MOST_THREAD_TILES = 512  # longer sums would lose accuracy in fp32


class Problem(NamedTuple):
    dtype: torch.dtype
    output_dtype: torch.dtype
    parameter_dtype: torch.dtype
    batch: int
    channels: int
    pixels: int  # of a sample
    planar_input: bool
    planar_output: bool
    source: int
    branches: int = 1
    activation: str = "none"
    has_residual: bool = False
    eps: float = 0.0
    momentum: float = 0.0  # negative for the average of all batches


class Tuning(NamedTuple):
    threads: int
    registers: int  # of a thread
    strip_bytes: int  # of one pixel, where channels are last
    bytes_in_flight: int  # of a thread
    waves: int = 1  # of blocks


def tuning(kernel: str, problem: Problem) -> Tuning:
    """Measured on an H200. Only the strips follow the sizes, since they need no other compilation."""
    p = problem
    if p.planar_input and p.planar_output:
        if p.branches > 1 and kernel != "statistics":
            return Tuning(256, 128, 0, 64)
        return Tuning(256 if kernel in ("gradient_sums", "backward") else 128, 64, 0, 64)
    if p.planar_input != p.planar_output:
        if p.branches > 2:
            return Tuning(256, 128, 32, 128, 4 if kernel == "backward" else 1)
        if kernel == "forward":
            return Tuning(256, 80, 32, 32)
        if p.planar_input:
            return Tuning(512 if kernel == "backward" else 256, 128, 32, 128)
        return Tuning(512, 64, 64, 64) if kernel == "gradient_sums" else Tuning(256, 128, 128, 128)
    # Wide strips suit the memory, but in the second kernel each block merges the records of its whole strip.
    exceeds_cache = p.batch * p.pixels * p.channels * p.dtype.itemsize > 2**25
    strip_bytes = (256 if p.channels > 128 else 128) if exceeds_cache else 64
    if kernel in ("statistics", "channel_sums"):
        return Tuning(512, 128, max(strip_bytes, 128), 128)
    if p.branches > 1:
        return Tuning(256, 128, 64, 64)
    if kernel == "gradient_sums":
        return Tuning(256, 128, min(strip_bytes, 128), 128)
    return Tuning(512, 64, strip_bytes, 64) if kernel == "forward" else Tuning(512, 128, strip_bytes, 128)


class Plan(NamedTuple):
    launch: Launch
    records: int  # one for each split of each segment


def statistics(problem: Problem, properties: GpuProperties) -> Plan:
    of_inputs = problem._replace(output_dtype=problem.dtype, planar_output=problem.planar_input)
    return _plan("statistics", of_inputs._replace(parameter_dtype=torch.float32), properties, 0, {})


def channel_sums(problem: Problem, properties: GpuProperties) -> Plan:
    return _plan("channel_sums", problem, properties, 0, {})


def forward(problem: Problem, properties: GpuProperties, records: int, with_maps: bool = True) -> Launch:
    """Without maps it only merges the records."""
    settings = {"ACTIVATION": problem.activation.upper(), "RESIDUAL": int(problem.has_residual)}
    return _plan("forward", problem, properties, records, settings, with_maps).launch


def gradient_sums(problem: Problem, properties: GpuProperties) -> Plan:
    settings = {**_backward_settings(problem), "WRITES": int(problem.source == RUNNING)}
    return _plan("gradient_sums", problem, properties, 0, settings)


def backward(problem: Problem, properties: GpuProperties, records: int, with_maps: bool = True) -> Launch:
    """Without maps it only gives the parameters' gradients."""
    return _plan("backward", problem, properties, records, _backward_settings(problem), with_maps).launch


def table(kernel: str, problem: Problem, groups: int, records: int) -> Launch:
    """Of a kernel of tables.cuh."""
    group_channels, splits = problem.channels // groups, records // problem.batch
    threads = min(1024, 32 * ceil_div(group_channels, 32))
    sizes = (problem.channels, problem.pixels, group_channels, *divisor(groups), splits, *as_integers(problem.eps))
    variant = Variant(KERNELS / f"{kernel}.cu", (("PARAMETER", ELEMENTS[problem.parameter_dtype]),))
    return Launch(variant, (problem.batch * groups, 1, 1), threads, 128, sizes)


def excitation(kernel: str, problem: Problem, hidden: int, records: int) -> Launch:
    """Of a kernel of excitation.cuh."""
    launch = table(f"excitation_{kernel}", problem, 1, records)
    threads = min(1024, 32 * ceil_div(problem.channels, 4))
    return launch._replace(threads=threads, shared_bytes=4 * (problem.channels + hidden), sizes=(*launch.sizes, hidden))


def excitation_gradients(problem: Problem, hidden: int) -> Launch:
    variant = Variant(KERNELS / "excitation_gradients.cu", (("PARAMETER", ELEMENTS[problem.parameter_dtype]),))
    sizes = problem.batch, *divisors(problem.channels, hidden)
    return Launch(variant, (ceil_div(problem.channels * hidden, 128), 2, 1), 128, 0, sizes)


def sum_terms(count: int, channels: int, dtype: torch.dtype) -> Launch:
    variant = Variant(KERNELS / "sum_terms.cu", (("PARAMETER", ELEMENTS[dtype]),))
    return Launch(variant, (ceil_div(channels, 8), 2, 1), 256, 1024, (count, channels))


def as_integers(*numbers: float) -> tuple[int, ...]:
    """The bits of fp32 values, since a launch's sizes are integers."""
    return struct.unpack(f"={len(numbers)}i", struct.pack(f"={len(numbers)}f", *numbers))


def type_settings(*dtypes: torch.dtype) -> dict[str, str]:
    return {name: ELEMENTS[dtype] for name, dtype in zip(("ELEMENT", "OUTPUT", "PARAMETER"), dtypes, strict=True)}


def _backward_settings(problem: Problem) -> dict[str, int | str]:
    reads_residual = problem.has_residual and problem.activation != "none"
    return {"ACTIVATION": problem.activation.upper(), "RESIDUAL": int(reads_residual)}


def _tile(kernel: str, problem: Problem) -> tuple[int, int]:
    """Its channels and pixels: the widest accesses that the sizes keep aligned."""
    if problem.planar_input != problem.planar_output:
        return gcd(problem.channels, 4), 1 if problem.pixels % 4 else 4
    widest = 16 // max(problem.dtype.itemsize, problem.output_dtype.itemsize)
    if problem.branches > 1 and kernel != "statistics":
        widest = 4
    return (1, gcd(problem.pixels, widest)) if problem.planar_input else (gcd(problem.channels, widest), 1)


def _plan(
    kernel: str, problem: Problem, properties: GpuProperties, records: int, own: dict, with_maps: bool = True
) -> Plan:
    """Cuts the tiles into as many splits as fill the GPU once."""
    p, (threads, registers, strip_bytes, bytes_in_flight, waves) = problem, tuning(kernel, problem)
    columns, pixels = _tile(kernel, p)
    blocks, layers = 2**16 // (threads * registers), p.branches if kernel == "statistics" else 1
    outputs_read = own.get("RESIDUAL", 0) + (kernel in ("gradient_sums", "backward"))
    # A load of less than four bytes still takes a register.
    size = max(4, columns * pixels * (p.branches // layers * p.dtype.itemsize + outputs_read * p.output_dtype.itemsize))
    ahead = max(1, min(8, bytes_in_flight // size))

    most_lanes = 1 if p.planar_input and p.planar_output else max(1, strip_bytes // (columns * p.output_dtype.itemsize))
    strips = ceil_div(p.channels // columns, most_lanes)
    lanes = ceil_div(p.channels // columns, strips) if strips <= 2 else most_lanes
    width, slots = lanes * columns, threads // lanes

    segments, sample_tiles = p.batch if p.source == TABLE else 1, p.pixels // pixels
    segment_tiles = p.batch // segments * sample_tiles
    wanted = max(1, waves * blocks * properties.multiprocessors // (strips * segments * layers))
    split_tiles = min(max(ceil_div(segment_tiles, wanted), slots), _MOST_THREAD_TILES * slots)
    splits = ceil_div(segment_tiles, split_tiles) if with_maps else 1
    sizes = (
        *(p.channels, p.pixels, *divisors(sample_tiles, lanes, width, strips, splits)),
        *(slots, min(threads // width, _MOST_PARTS), segment_tiles, split_tiles if with_maps else 0),
        *(records, p.source, *as_integers(p.eps, p.momentum)),
    )
    settings = type_settings(p.dtype, p.output_dtype, p.parameter_dtype) | own
    settings |= {"PLANAR_INPUT": int(p.planar_input), "PLANAR_OUTPUT": int(p.planar_output), "BRANCHES": p.branches}
    settings |= {"COLUMNS": columns, "PIXELS": pixels, "THREADS": threads, "BLOCKS": blocks, "AHEAD": ahead}
    slot_sums = {"statistics": 2, "channel_sums": 1, "gradient_sums": 1 + p.branches}.get(kernel, 0) * columns
    shared_bytes = 4 * ((1 + 4 * p.branches) * width + (1 + 2 * p.branches + slot_sums) * threads)
    variant = Variant(KERNELS / f"norm_{kernel}.cu", tuple(settings.items()))
    return Plan(
        Launch(variant, (strips * splits * segments, layers, 1), threads, shared_bytes, sizes), splits * segments
    )
