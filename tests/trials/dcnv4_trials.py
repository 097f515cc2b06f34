"""DCNv4 calls that together take every path of the CUDA kernels."""

import contextlib
from typing import NamedTuple
from unittest import mock

import torch
from emulator import GPUS
from torch import bfloat16, float16, float32, float64
from widekernel.ops.dcnv4 import arguments, cuda, definition, tilings, tuned
from widekernel.ops.dcnv4.geometry import padded_columns, point_count
from widekernel.ops.dcnv4.plans import Tiling

from .dry_run import RecordingGpu

RESULTS = ("output", "grad_value", "grad_offset_mask")


def geometry_of(
    batch, height, width, groups, channels, kernel=3, stride=1, padding=1, dilation=1, scale=2.0, hollow=False, pad=True
):
    options = arguments.checked_options(kernel, stride, padding, dilation, groups, scale, hollow)
    points = point_count(options.kernel, hollow)
    columns = padded_columns(groups, points) if pad else 3 * points * groups
    offset_mask_shape = (batch, *arguments.output_size((height, width), options), columns)
    return arguments.checked_geometry((batch, height, width, groups * channels), offset_mask_shape, options)


def records(geometry, offset_mask):
    """Views of the offsets, as (..., group, point, 2), and of the weights."""
    by_group = offset_mask[..., : 3 * geometry.points * geometry.groups].unflatten(-1, (geometry.groups, -1))
    return by_group[..., : 2 * geometry.points].unflatten(-1, (-1, 2)), by_group[..., 2 * geometry.points :]


def exact(geometry, tensors):
    value, offset_mask, grad_output = (tensor.double() for tensor in tensors)
    results = [torch.empty_like(tensor) for tensor in (grad_output, value, offset_mask)]
    definition.forward(geometry, value, offset_mask, results[0])
    definition.backward(geometry, grad_output, value, offset_mask, *results[1:])
    return results


@contextlib.contextmanager
def deterministic(mode):
    with mock.patch.object(torch, "are_deterministic_algorithms_enabled", return_value=mode):
        yield


class Trial(NamedTuple):
    name: str
    geometry: tuple
    dtype: torch.dtype
    tiling: Tiling | None = None  # without one, the product chooses
    repeatable: bool = False
    properties: tuple = GPUS[90]

    def __str__(self):
        mode = "-repeatable" if self.repeatable else ""
        return f"{self.name}-{str(self.dtype).removeprefix('torch.')}{mode}".replace(" ", "_")

    @property
    def shapes(self):
        return self.geometry.value_shape, self.geometry.offset_mask_shape, self.geometry.output_shape

    def tensors(self):
        """The value, the offsets and weights, and the output's gradient. Padding columns are NaN."""
        generator = torch.Generator().manual_seed(0)
        tensors = [torch.randn(shape, generator=generator).to(self.dtype) for shape in self.shapes]
        tensors[1][..., 3 * self.geometry.points * self.geometry.groups :] = torch.nan
        return tensors

    @contextlib.contextmanager
    def planned(self):
        choose = (lambda task, properties: self.tiling) if self.tiling else tilings.choose
        with (
            deterministic(self.repeatable),
            mock.patch.object(tilings, "choose", choose),
            mock.patch.object(tuned, "choose", choose),
        ):
            yield

    def run(self, tensors, gpu):
        """Takes and gives CPU tensors."""
        device = gpu.empty((1,), self.dtype).device
        value, offset_mask, grad_output = (tensor.to(device) for tensor in tensors)
        passes = cuda.Passes(self.geometry, self.dtype, gpu)
        with self.planned():
            results = (
                passes.forward(value, offset_mask),
                *passes.backward(grad_output, value, offset_mask, (True, True)),
            )
        return [result if result.is_meta else result.cpu() for result in results]

    def launches(self):
        gpu = RecordingGpu(self.properties)
        self.run([gpu.empty(shape, self.dtype) for shape in self.shapes], gpu)
        return gpu.launches

    def variants(self):
        return {launch.variant for launch in self.launches()}


# Tiles with tails and idle threads, and windows that many points leave.
HALF = Trial("small tiles", geometry_of(2, 13, 17, 3, 16), float16, Tiling(6, 7, 2, 1))
SINGLE = Trial("rounds", geometry_of(2, 9, 12, 2, 20, scale=1.5), float32, Tiling(5, 8, 2, 2))
PLAIN = Trial("three channels", geometry_of(2, 7, 9, 5, 3), float32)
TENTHS = Trial("tenths", geometry_of(1, 16, 17, 2, 16, 3, 1, 3, 3, scale=0.7), bfloat16, Tiling(8, 9, 2, 5))
TILED = [
    HALF,
    SINGLE,
    TENTHS,
    HALF._replace(repeatable=True),
    HALF._replace(
        name="chosen",
        geometry=geometry_of(1, 30, 21, 2, 16),
        tiling=None,
        properties=GPUS[90]._replace(multiprocessors=1),
    ),
    Trial("odd columns", geometry_of(1, 11, 10, 3, 20, scale=-1.0, pad=False), bfloat16, Tiling(4, 10, 3, 1)),
    Trial(
        "strided", geometry_of(1, 14, 19, 2, 32, (3, 5), (2, 1), (0, 3), (1, 2), 0.5, True), float16, Tiling(3, 9, 4, 0)
    ),
    Trial("one point", geometry_of(2, 3, 1, 3, 8, kernel=1, padding=2), bfloat16, Tiling(7, 5, 1, 4)),
]
DIRECT = [
    PLAIN,
    PLAIN._replace(repeatable=True),
    Trial("double", geometry_of(1, 6, 5, 2, 6, (4, 2), 2, 2, hollow=True, pad=False), float64, repeatable=True),
    Trial("many points", geometry_of(1, 4, 3, 2, 8, kernel=13, padding=6, scale=0.25), float16),
]
DCNV4 = TILED + DIRECT
