"""Chooses the kernel for each pass, and whether channels-last tensors are transposed for it."""

from collections.abc import Callable
from functools import lru_cache, partial
from math import prod
from typing import NamedTuple

import torch

from ...runtime.plan import GpuProperties, Launch
from ..geometry import Geometry
from . import direct, lines, pixels
from .banded import Core, Patches
from .cores import forward_core, weight_gradient_core
from .tilings import best_patches

_MOST_PADDING = 4096  # keeps offsets into shared memory within 32 bits
_NARROW = 32  # columns
_LONGEST_FP32_SUM = 250  # in MMAs, each of which truncates about 1.5e-8 of it

_remembered = lru_cache(maxsize=4096)


class Plan(NamedTuple):
    launch: Launch
    transposes: bool  # whether the launch takes and gives contiguous tensors in place of channels-last ones


@_remembered
def forward(geometry: Geometry, dtype: torch.dtype, properties: GpuProperties) -> Plan:
    geometry = geometry.as_volume()
    return _in_boxes("forward", geometry, dtype, properties) or _correlation(
        geometry, dtype, properties, mirrored=False
    )


@_remembered
def input_gradient(geometry: Geometry, dtype: torch.dtype, properties: GpuProperties) -> Plan:
    geometry = geometry.as_volume()
    if plan := _in_boxes("input_gradient", geometry, dtype, properties):
        return plan
    if geometry.multiplier > 1 or max(geometry.stride) > 1:
        return _direct(geometry, dtype, properties, direct.input_gradient)
    return _correlation(backwards(geometry), dtype, properties, mirrored=True)


@_remembered
def weight_gradient(geometry: Geometry, dtype: torch.dtype, properties: GpuProperties) -> Plan:
    geometry = geometry.as_volume()
    if plan := _in_boxes("weight_gradient", geometry, dtype, properties):
        return plan
    if patches := _banded(geometry, dtype, properties, weight_gradient_core):
        return Plan(patches.weight_gradient(), patches.geometry.channels_last != geometry.channels_last)
    return _direct(geometry, dtype, properties, direct.weight_gradient)


def backwards(geometry: Geometry) -> Geometry:
    """At stride 1 the input gradient is this convolution, with the kernel mirrored."""
    axes = zip(geometry.kernel, geometry.dilation, geometry.padding, strict=True)
    padding = tuple((kernel - 1) * dilation - padding for kernel, dilation, padding in axes)
    return geometry._replace(size=geometry.out_size, out_size=geometry.size, padding=padding)


def _in_boxes(name: str, geometry: Geometry, dtype: torch.dtype, properties: GpuProperties) -> Plan | None:
    """On the kernels of lines.cuh or pixels.cuh, where they can run and beat the others."""
    if dtype.itemsize != 2 or geometry.multiplier > 1:
        return None
    if not geometry.channels_last:
        problem = lines.Lines(geometry, name)
        boxes = lines.best_boxes(problem, properties) if problem.is_supported and _suits_lines(geometry) else None
        return Plan(boxes.launch(dtype), transposes=False) if boxes else None
    is_dense = max(geometry.stride + geometry.dilation) == 1 and max(geometry.padding) <= _MOST_PADDING
    if not is_dense or max(geometry.kernel[1:]) > pixels.LARGEST_KERNEL or geometry.channels % 8:
        return None
    if not _suits_pixels(geometry, name):
        return None
    mirrored = name == "input_gradient"
    found = pixels.best_boxes(backwards(geometry) if mirrored else geometry, name == "weight_gradient", properties)
    return Plan(found.launch(dtype, properties, mirrored), transposes=False) if found else None


def _suits_dense_band(geometry: Geometry) -> bool:
    """On a small map, most of a dilated kernel's band is cut off anyway."""
    (frame_step, *steps), (_, height, width) = geometry.dilation, geometry.kernel
    is_short = max((height - 1) * steps[0], (width - 1) * steps[1]) <= 24
    return frame_step == 1 and is_short and height * width >= 25 and geometry.size[2] <= _NARROW


def _suits_lines(geometry: Geometry) -> bool:
    """Narrow maps would be mostly padding, which these kernels stage, and few taps run as fast on CUDA cores."""
    taps, (_, height, width), is_wide = prod(geometry.kernel), geometry.kernel, geometry.size[2] > _NARROW
    if height == 1:
        return taps > 3 or (taps > 1 and max(geometry.dilation) > 1)
    if max(geometry.stride) > 2:
        return taps >= 27
    if max(geometry.stride) > 1:
        return taps >= lines.MANY_TAPS or (is_wide and (taps >= 25 or geometry.size[2] % 2 == 1))
    if max(geometry.dilation) > 1:
        return is_wide
    return width == 1 and height > 32


def _suits_pixels(geometry: Geometry, name: str) -> bool:
    """These kernels stage a frame again for each kernel frame, which the banded ones do not."""
    if prod(geometry.kernel) > 125:
        return False
    if name == "weight_gradient" and geometry.kernel[0] > 1 and geometry.size[2] <= _NARROW:
        return False
    return geometry.kernel[2] > 3 and min(geometry.out_size[1:]) > 8


def _correlation(geometry: Geometry, dtype: torch.dtype, properties: GpuProperties, mirrored: bool) -> Plan:
    if patches := _banded(geometry, dtype, properties, forward_core):
        return Plan(patches.forward(mirrored), patches.geometry.channels_last != geometry.channels_last)
    return _direct(geometry, dtype, properties, partial(direct.forward, mirrored=mirrored))


@_remembered
def _banded(
    geometry: Geometry, dtype: torch.dtype, properties: GpuProperties, fit: Callable[[Geometry], Core | None]
) -> Patches | None:
    if not _suits_tensor_cores(geometry, dtype):
        return None
    spans = tuple((kernel - 1) * step + 1 for kernel, step in zip(geometry.kernel, geometry.dilation, strict=True))
    core = fit(geometry := geometry._replace(kernel=spans))
    if dtype == torch.float32 and properties.architecture < 80:
        return None  # its parts are in bf16, which Turing's tensor cores lack
    if core is None:
        return None
    if geometry.channels_last and _gains_from_transposing(geometry, dtype, core):
        geometry = geometry._replace(channels_last=False)
    return best_patches(geometry, dtype, core, properties)


def _gains_from_transposing(geometry: Geometry, dtype: torch.dtype, core: Core) -> bool:
    """Wide patches of tall kernels leave room for too few channels to read them in whole sectors.

    Batch, channels and height have no say, or each class of widths would be compiled for both layouts.
    """
    if dtype == torch.float32:
        return core.tiles > 2
    return core.tiles > (2 if core.shifts else 4) and prod(geometry.kernel[:2]) * core.band_tiles > 60


def _suits_tensor_cores(geometry: Geometry, dtype: torch.dtype) -> bool:
    """Whether the banded kernels can run, and beat the direct ones."""
    if geometry.multiplier > 1 or max(geometry.stride) > 1 or dtype == torch.float64:
        return False
    if max(map(abs, geometry.padding)) > _MOST_PADDING:
        return False
    if max(geometry.dilation) > 1:
        return dtype.itemsize == 2 and _suits_dense_band(geometry)
    (frames, height, kernel_width), width = geometry.kernel, geometry.size[2]
    if dtype == torch.float32:
        return kernel_width > 7 and frames * (height // 2 + 1) * (kernel_width // 8 + 2) <= _LONGEST_FP32_SUM
    if geometry.channels_last:
        return kernel_width > 3
    return kernel_width > 3 or not geometry.flat or (width <= 64 and prod(geometry.input_shape) > 2**20)


def _direct(geometry: Geometry, dtype: torch.dtype, properties: GpuProperties, plan: Callable[..., Launch]) -> Plan:
    launch = plan(geometry, dtype, properties)
    if launch.shared_bytes <= properties.shared_bytes:
        return Plan(launch, transposes=False)
    # Only channels-last kernels keep their weights in shared memory.
    return Plan(plan(geometry._replace(channels_last=False), dtype, properties), transposes=True)
