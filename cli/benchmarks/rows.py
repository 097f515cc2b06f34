"""The named operator shapes and their speed targets."""

import itertools
from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from ...ops.backends import WITH_OUR_KERNELS
from ...ops.dcnv4 import arguments
from ...ops.dcnv4.geometry import Geometry, Options, padded_columns, point_count
from .cells import LAYOUTS, Target

HALVES = ("fp16", "bf16")


class Row(NamedTuple):
    """A depthwise convolution without bias, padded by half its kernel. Its target is for the three passes together."""

    name: str
    shape: tuple[int, ...]  # N, C, H, W or N, C, T, H, W
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    dtypes: tuple[str, ...]  # what it runs in by default, and its targets hold for
    layouts: tuple[str, ...] = LAYOUTS
    device: str | None = None  # where its targets hold
    milliseconds: float | None = None  # on an H100 or H200, contiguous
    channels_last_factor: float = 1.0
    times_torch: tuple[tuple[str, float], ...] = ()  # by backend

    def targets(self, device: str, dtype: str, layout: str) -> dict[str, Target]:
        if device != self.device or dtype not in self.dtypes or layout not in self.layouts:
            return {}
        if self.milliseconds is None:
            return {backend: Target(times_torch=ratio) for backend, ratio in self.times_torch}
        factor = self.channels_last_factor if layout == "channels_last" else 1.0
        return dict.fromkeys(WITH_OUR_KERNELS, Target(round(self.milliseconds * factor, 6)))


class SeparableRow(NamedTuple):
    """A separable convolution. Its targets, forward and backward, are in milliseconds on an H100 or H200."""

    name: str
    shape: tuple[int, int, int, int]  # of the output
    in_fp32: tuple[float, float]
    in_halves: tuple[float, float]
    taps: int = 51
    dtypes: tuple[str, ...] = ("fp32", *HALVES)
    layouts: tuple[str, ...] = ("contiguous",)

    def targets(self, device: str, name: str, dtype: str, layout: str) -> dict[str, Target]:
        if device != "cuda" or layout not in self.layouts:
            return {}
        milliseconds = (self.in_halves if dtype in HALVES else self.in_fp32)[name == "backward"]
        return dict.fromkeys(WITH_OUR_KERNELS, Target(milliseconds))


class DeformableRow(NamedTuple):
    """A DCNv4 call. Its targets are either milliseconds on an H100 or H200, forward and backward, or a yardstick."""

    name: str
    shape: tuple[int, ...]  # N, H, W, C
    options: Options
    milliseconds: tuple[float, float] | None = None
    yardstick: "tuple[DeformableRow, float] | None" = None  # a multiple of that row's time for each output element
    offset_range: float = 2.0  # offsets are uniform up to this, either way
    dtypes: tuple[str, ...] = HALVES

    @property
    def geometry(self) -> Geometry:
        columns = padded_columns(self.options.groups, point_count(self.options.kernel, self.options.remove_center))
        offset_mask_shape = (self.shape[0], *arguments.output_size(self.shape[1:3], self.options), columns)
        return arguments.checked_geometry(self.shape, offset_mask_shape, self.options)

    @property
    def output_elements(self) -> int:
        return prod(self.geometry.output_shape)


AnyRow = Row | SeparableRow | DeformableRow


def _deformable_row(name: str, pixels: tuple[int, ...], groups: int, channels: int, *targets: float) -> DeformableRow:
    row = DeformableRow(name, (*pixels, groups * channels), Options((3, 3), (1, 1), (1, 1), (1, 1), groups, 2.0, False))
    return row._replace(milliseconds=(targets[0], targets[1])) if targets else row._replace(yardstick=(_D2, 1.5))


_D2: DeformableRow = _deformable_row("D2", (64, 56, 56), 4, 16, 0.095, 0.44)


def _gpu_row(
    name: str, shape: tuple[int, ...], kernel: tuple[int, ...], milliseconds: float, stride: tuple[int, ...] = ()
) -> Row:
    dtypes = ("fp32",) if name.endswith("fp32") else ("bf16",) if len(kernel) == 3 else HALVES
    factor = 1.5 if name.startswith("A") else 1.3
    return Row(name, shape, kernel, stride or (1,) * len(kernel), dtypes, LAYOUTS, "cuda", milliseconds, factor)


def _cpu_row(name: str, shape: tuple[int, ...], kernel: int) -> Row:
    ratios = (("custom", 1 / 8), ("auto", 1 / 8))
    return Row(name, shape, (kernel, kernel), (1, 1), ("fp32",), ("contiguous",), "cpu", times_torch=ratios)


def _sweep_row(batch: int, size: tuple[int, int], kernel: int, stride: int) -> Row:
    name = f"n{batch}-{size[0]}x{size[1]}-k{kernel}-s{stride}"
    ratios = (("custom", 1.5), ("auto", 1.1))
    return Row(name, (batch, 64, *size), (kernel,) * 2, (stride,) * 2, ("bf16",), LAYOUTS, "cuda", times_torch=ratios)


GROUPS: dict[str, list[AnyRow]] = {
    "A": [  # RepLKNet's layers
        _gpu_row("A1", (64, 384, 32, 32), (31, 31), 0.28),
        _gpu_row("A2", (64, 128, 56, 56), (31, 31), 0.43),
        _gpu_row("A3", (64, 256, 28, 28), (29, 29), 0.20),
        _gpu_row("A4", (64, 512, 14, 14), (27, 27), 0.085),
        _gpu_row("A5", (64, 1024, 7, 7), (13, 13), 0.07),
    ],
    "B": [  # small batches, large maps, strips, small kernels
        _gpu_row("B1", (1, 128, 56, 56), (31, 31), 0.07),
        _gpu_row("B2", (2, 128, 200, 200), (31, 31), 0.35),
        _gpu_row("B3", (1, 1536, 90, 180), (13, 13), 0.35),
        _gpu_row("B4", (64, 124, 56, 56), (51, 5), 0.45),
        _gpu_row("B5", (64, 320, 14, 14), (13, 13), 0.08),
        _gpu_row("B6", (64, 96, 56, 56), (7, 7), 0.19),
        _gpu_row("B7", (64, 128, 56, 56), (5, 5), 0.20),
    ],
    "V": [  # video
        _gpu_row("V1", (16, 54, 16, 56, 56), (3, 3, 3), 0.45),
        _gpu_row("V2", (16, 54, 16, 112, 112), (3, 3, 3), 0.90, stride=(1, 2, 2)),
        _gpu_row("V3", (16, 216, 16, 14, 14), (3, 3, 3), 0.16),
        _gpu_row("V4", (8, 64, 16, 56, 56), (7, 7, 7), 0.75),
        _gpu_row("V5", (8, 128, 16, 28, 28), (3, 13, 13), 0.40),
        _gpu_row("V6", (2, 32, 64, 64, 64), (5, 5, 5), 0.35),
    ],
    "fp32": [
        _gpu_row("A1-fp32", (64, 384, 32, 32), (31, 31), 1.8),
        _gpu_row("A4-fp32", (64, 512, 14, 14), (27, 27), 0.35),
    ],
    "S": [  # frame interpolation
        SeparableRow("S1", (1, 3, 1080, 1920), (1.1, 3.0), (0.45, 1.2)),
        SeparableRow("S2", (16, 3, 128, 128), (0.16, 0.42), (0.08, 0.20)),
        SeparableRow("S3", (8, 4, 256, 448), (0.65, 1.8), (0.28, 0.75)),
    ],
    "D": [  # DCNv4
        _deformable_row("D1", (64, 56, 56), 4, 32, 0.15, 0.85),
        _D2,
        _deformable_row("D3", (64, 32, 32), 4, 16, 0.035, 0.15),
        _deformable_row("D4", (64, 28, 28), 8, 32, 0.08, 0.42),
        _deformable_row("D-512x256", (2, 512, 256), 4, 16),
        _deformable_row("D-80-groups", (16, 28, 28), 80, 16),
        _deformable_row("D-20-channels", (64, 56, 56), 4, 20),
    ],
    "CPU": [
        _cpu_row("CPU1", (8, 128, 56, 56), 31),
        _cpu_row("CPU2", (8, 256, 28, 28), 29),
        _cpu_row("CPU3", (8, 512, 14, 14), 27),
    ],
    "kernel-sizes": [  # A2 under other kernels, which benchmarks/plot.py draws
        Row(f"K{size}", (64, 128, 56, 56), (size, size), (1, 1), ("bf16",), ("contiguous",))
        for size in (3, 5, 7, 9, 13, 21, 31, 41, 51)
    ],
    "sweep": [  # looks for shapes on which we lose to PyTorch
        _sweep_row(*settings)
        for settings in itertools.product((1, 2, 32), ((7, 7), (56, 56), (90, 180)), (3, 7, 13, 31), (1, 2))
    ],
}


def select_rows(names: Sequence[str]) -> list[AnyRow]:
    """Takes the names of rows and of groups, in either case."""
    known = {row.name.lower(): [row] for rows in GROUPS.values() for row in rows}
    known |= {group.lower(): rows for group, rows in GROUPS.items()}
    for name in names:
        if name.lower() not in known:
            raise ValueError(f"unknown row {name!r}; choose from {describe_groups()}")
    return list(dict.fromkeys(row for name in names for row in known[name.lower()]))


def describe_groups() -> str:
    return ", ".join(f"{group} ({rows[0].name} to {rows[-1].name})" for group, rows in GROUPS.items())
