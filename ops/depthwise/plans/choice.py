"""Chooses the kernel for each pass, and whether channels-last tensors are transposed for it."""

from collections.abc import Callable
from functools import lru_cache, partial
from math import prod
from typing import NamedTuple

import torch

from ...runtime.plan import GpuProperties, Launch
from ..geometry import Geometry
from . import direct
from .banded import Core, Patches
from .cores import forward_core, weight_gradient_core
from .tilings import best_patches

_MOST_PADDING = 4096  # keeps offsets into shared memory within 32 bits
_LONGEST_FP32_SUM = 250  # in MMAs, each of which truncates about 1.5e-8 of it

_remembered = lru_cache(maxsize=4096)


class Plan(NamedTuple):
    launch: Launch
    transposes: bool  # whether the launch takes and gives contiguous tensors in place of channels-last ones


@_remembered
def forward(geometry: Geometry, dtype: torch.dtype, properties: GpuProperties) -> Plan:
    return _correlation(geometry.as_volume(), dtype, properties, mirrored=False)


@_remembered
def input_gradient(geometry: Geometry, dtype: torch.dtype, properties: GpuProperties) -> Plan:
    geometry = geometry.as_volume()
    if geometry.multiplier > 1 or max(geometry.stride) > 1:
        return _direct(geometry, dtype, properties, direct.input_gradient)
    return _correlation(backwards(geometry), dtype, properties, mirrored=True)


@_remembered
def weight_gradient(geometry: Geometry, dtype: torch.dtype, properties: GpuProperties) -> Plan:
    geometry = geometry.as_volume()
    if patches := _banded(geometry, dtype, properties, weight_gradient_core):
        return Plan(patches.weight_gradient(), patches.geometry != geometry)
    return _direct(geometry, dtype, properties, direct.weight_gradient)


def backwards(geometry: Geometry) -> Geometry:
    """At stride 1 the input gradient is this convolution, with the kernel mirrored."""
    axes = zip(geometry.kernel, geometry.dilation, geometry.padding, strict=True)
    padding = tuple((kernel - 1) * dilation - padding for kernel, dilation, padding in axes)
    return geometry._replace(size=geometry.out_size, out_size=geometry.size, padding=padding)


def _correlation(geometry: Geometry, dtype: torch.dtype, properties: GpuProperties, mirrored: bool) -> Plan:
    if patches := _banded(geometry, dtype, properties, forward_core):
        return Plan(patches.forward(mirrored), patches.geometry != geometry)
    return _direct(geometry, dtype, properties, partial(direct.forward, mirrored=mirrored))


@_remembered
def _banded(
    geometry: Geometry, dtype: torch.dtype, properties: GpuProperties, fit: Callable[[Geometry], Core | None]
) -> Patches | None:
    core = fit(geometry) if _suits_tensor_cores(geometry, dtype) else None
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
    if geometry.multiplier > 1 or max(geometry.stride + geometry.dilation) > 1 or dtype == torch.float64:
        return False
    if max(map(abs, geometry.padding)) > _MOST_PADDING:
        return False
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
