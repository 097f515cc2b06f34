"""The built-in operator shapes. A row is named by its shape and kernel; `alias` is its name in release 0.1.0."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...errors import InputError
from ...ops.checks import per_axis
from ...ops.dcnv4 import arguments
from ...ops.dcnv4.geometry import Geometry, Options, padded_columns, point_count
from ...ops.depthwise import arguments as depthwise_arguments
from ...ops.depthwise import geometry as depthwise_geometry
from .cells import LAYOUTS

HALVES = ("fp16", "bf16")


def _joined(sizes: Sequence[int]) -> str:
    return "x".join(map(str, sizes))


class Row(NamedTuple):
    """A depthwise convolution without bias, padded by half its dilated kernel."""

    shape: tuple[int, ...]  # of the input: N, C and one to three more axes
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    dtypes: tuple[str, ...]  # the default
    layouts: tuple[str, ...] = LAYOUTS
    alias: str = ""
    dilation: int | tuple[int, ...] = 1
    transposed: bool = False

    @property
    def name(self) -> str:
        steps = (("s", self.stride), ("d", self.options["dilation"]))
        extras = [f"{letter}{_joined(sizes)}" for letter, sizes in steps if max(sizes) > 1]
        return "-".join([_joined(self.shape), f"k{_joined(self.kernel)}", *extras, *["transposed"] * self.transposed])

    @property
    def options(self) -> dict[str, tuple[int, ...]]:
        """The keyword arguments of the convolution."""
        dilation = per_axis("dilation", self.dilation, len(self.kernel), 1)
        padding = tuple(step * (taps // 2) for step, taps in zip(dilation, self.kernel, strict=True))
        return {"stride": self.stride, "padding": padding, "dilation": dilation}

    def geometry(self, channels_last: bool = False) -> depthwise_geometry.Geometry:
        """What the kernels get. A transposed row's input is this geometry's output."""
        weight_shape = (self.shape[1], 1, *self.kernel)
        stride, padding, dilation = self.options.values()
        if self.transposed:
            window = (stride, padding, (0,) * len(stride), dilation)
            return depthwise_arguments.transposed_geometry(self.shape, weight_shape, window, channels_last)
        return depthwise_arguments.checked_geometry(
            self.shape, weight_shape, None, stride, padding, dilation, channels_last
        )


class SeparableRow(NamedTuple):
    """A separable convolution."""

    shape: tuple[int, int, int, int]  # of the output
    taps: int = 51
    dtypes: tuple[str, ...] = ("fp32", *HALVES)
    layouts: tuple[str, ...] = ("contiguous",)
    alias: str = ""

    @property
    def name(self) -> str:
        return f"sepconv-{_joined(self.shape)}-k{self.taps}"


class DeformableRow(NamedTuple):
    """A DCNv4 call."""

    shape: tuple[int, ...]  # N, H, W, C
    options: Options
    offset_range: float = 2.0  # offsets are uniform up to this, either way
    dtypes: tuple[str, ...] = HALVES
    alias: str = ""

    @property
    def name(self) -> str:
        batch, height, width, channels = self.shape  # the name has them in the order of `--shape`
        return f"dcnv4-{batch}x{channels}x{height}x{width}-k{_joined(self.options.kernel)}-g{self.options.groups}"

    @property
    def geometry(self) -> Geometry:
        columns = padded_columns(self.options.groups, point_count(self.options.kernel, self.options.remove_center))
        offset_mask_shape = (self.shape[0], *arguments.output_size(self.shape[1:3], self.options), columns)
        return arguments.checked_geometry(self.shape, offset_mask_shape, self.options)


AnyRow = Row | SeparableRow | DeformableRow


def _row(
    shape: tuple[int, ...], kernel: tuple[int, ...], alias: str = "", stride: tuple[int, ...] = (), dtype: str = ""
) -> Row:
    dtypes = (dtype,) if dtype else ("bf16",) if len(kernel) == 3 else HALVES
    return Row(shape, kernel, stride or (1,) * len(kernel), dtypes, alias=alias)


def _bf16_row(
    shape: tuple[int, ...], kernel: tuple[int, ...], stride: int = 1, layouts: tuple[str, ...] = LAYOUTS, **more: Any
) -> Row:
    return Row(shape, kernel, (stride,) * len(kernel), ("bf16",), layouts, **more)


def _deformable_row(pixels: tuple[int, ...], groups: int, group_channels: int, alias: str) -> DeformableRow:
    options = Options((3, 3), (1, 1), (1, 1), (1, 1), groups, 2.0, False)
    return DeformableRow((*pixels, groups * group_channels), options, alias=alias)


def _sweep_row(batch: int, size: tuple[int, int], kernel: int, stride: int) -> Row:
    alias = f"n{batch}-{_joined(size)}-k{kernel}-s{stride}"
    return _row((batch, 64, *size), (kernel, kernel), alias, (stride, stride), "bf16")


GROUPS: dict[str, list[AnyRow]] = {
    "replknet": [
        _row((64, 384, 32, 32), (31, 31), "A1"),
        _row((64, 128, 56, 56), (31, 31), "A2"),
        _row((64, 256, 28, 28), (29, 29), "A3"),
        _row((64, 512, 14, 14), (27, 27), "A4"),
        _row((64, 1024, 7, 7), (13, 13), "A5"),
    ],
    "images": [  # small batches, large maps, strips, small kernels
        _row((1, 128, 56, 56), (31, 31), "B1"),
        _row((2, 128, 200, 200), (31, 31), "B2"),
        _row((1, 1536, 90, 180), (13, 13), "B3"),
        _row((64, 124, 56, 56), (51, 5), "B4"),
        _row((64, 320, 14, 14), (13, 13), "B5"),
        _row((64, 96, 56, 56), (7, 7), "B6"),
        _row((64, 128, 56, 56), (5, 5), "B7"),
    ],
    "video": [
        _row((16, 54, 16, 56, 56), (3, 3, 3), "V1"),
        _row((16, 54, 16, 112, 112), (3, 3, 3), "V2", stride=(1, 2, 2)),
        _row((16, 216, 16, 14, 14), (3, 3, 3), "V3"),
        _row((8, 64, 16, 56, 56), (7, 7, 7), "V4"),
        _row((8, 128, 16, 28, 28), (3, 13, 13), "V5"),
        _row((2, 32, 64, 64, 64), (5, 5, 5), "V6"),
    ],
    "signals": [
        _bf16_row((128, 512, 1024), (51,), layouts=("contiguous",)),  # ModernTCN
        _bf16_row((64, 512, 400), (31,), layouts=("contiguous",)),  # Conformer
        _bf16_row((8, 256, 16384), (255,), layouts=("contiguous",)),
    ],
    "general": [  # dilated, a strip, strided
        _bf16_row((8, 64, 256, 256), (7, 7), dilation=3),  # VAN
        _bf16_row((64, 320, 14, 14), (7, 7), dilation=2),  # UniRepLKNet
        _bf16_row((8, 64, 128, 128), (21, 1)),  # SegNeXt
        _bf16_row((2, 32, 128, 128, 128), (5, 5, 5), stride=2),  # MedNeXt
        _bf16_row((64, 128, 56, 56), (13, 13), stride=2),
    ],
    "transposed": [
        _bf16_row((2, 64, 64, 64, 64), (5, 5, 5), stride=2, transposed=True),  # MedNeXt
        _bf16_row((16, 128, 64, 64), (7, 7), stride=2, transposed=True),
    ],
    "channels-last": [  # small kernels, as timm's and MONAI's users run them
        _bf16_row((64, 96, 56, 56), (7, 7), layouts=("channels_last",)),
        _bf16_row((64, 128, 56, 56), (5, 5), layouts=("channels_last",)),
        _bf16_row((16, 54, 16, 56, 56), (3, 3, 3), layouts=("channels_last",)),
        _bf16_row((2, 32, 64, 64, 64), (5, 5, 5), layouts=("channels_last",)),
    ],
    "fp32": [
        _row((64, 384, 32, 32), (31, 31), "A1-fp32", dtype="fp32"),
        _row((64, 512, 14, 14), (27, 27), "A4-fp32", dtype="fp32"),
    ],
    "sepconv": [
        SeparableRow((1, 3, 1080, 1920), alias="S1"),
        SeparableRow((16, 3, 128, 128), alias="S2"),
        SeparableRow((8, 4, 256, 448), alias="S3"),
    ],
    "dcnv4": [
        _deformable_row((64, 56, 56), 4, 32, "D1"),
        _deformable_row((64, 56, 56), 4, 16, "D2"),
        _deformable_row((64, 32, 32), 4, 16, "D3"),
        _deformable_row((64, 28, 28), 8, 32, "D4"),
        _deformable_row((2, 512, 256), 4, 16, "D-512x256"),
        _deformable_row((16, 28, 28), 80, 16, "D-80-groups"),
        _deformable_row((64, 56, 56), 4, 20, "D-20-channels"),
    ],
    "CPU": [
        _row((8, 128, 56, 56), (31, 31), "CPU1", dtype="fp32"),
        _row((8, 256, 28, 28), (29, 29), "CPU2", dtype="fp32"),
        _row((8, 512, 14, 14), (27, 27), "CPU3", dtype="fp32"),
        _row((2, 54, 16, 56, 56), (3, 3, 3), dtype="fp32"),
        _row((2, 32, 8, 28, 28), (3, 13, 13), dtype="fp32"),
    ],
    "kernel-sizes": [  # benchmarks/plot.py draws these
        Row((64, 128, 56, 56), (size, size), (1, 1), ("bf16",), ("contiguous",), f"K{size}")
        for size in (3, 5, 7, 9, 13, 21, 31, 41, 51)
    ],
    "sweep": [  # looks for shapes on which we lose to PyTorch
        _sweep_row(*settings)
        for settings in itertools.product((1, 2, 32), ((7, 7), (56, 56), (90, 180)), (3, 7, 13, 31), (1, 2))
    ],
}
_GROUP_ALIASES = {"a": "replknet", "b": "images", "v": "video", "s": "sepconv", "d": "dcnv4"}


def select_rows(names: Sequence[str]) -> list[AnyRow]:
    """Takes the names of rows and of groups, in either case. A name that several groups have means its first row."""
    known = {group.lower(): rows for group, rows in GROUPS.items()}
    known |= {alias: GROUPS[group] for alias, group in _GROUP_ALIASES.items()}
    for row in itertools.chain(*GROUPS.values()):
        for name in filter(None, (row.name, row.alias)):
            known.setdefault(name.lower(), [row])
    for name in names:
        if name.lower() not in known:
            raise InputError(f"unknown row {name!r}; name a row of these groups, or a group: {', '.join(GROUPS)}")
    return list(dict.fromkeys(row for name in names for row in known[name.lower()]))
