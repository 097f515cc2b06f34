"""Chooses between the banded and the direct kernel for each pass."""

from functools import lru_cache

import torch

from ...runtime.plan import Card, Launch
from ..geometry import Geometry
from . import direct
from .banded import Patches
from .cores import forward_core, weight_gradient_core
from .tilings import best_patches

_remembered = lru_cache(maxsize=4096)


@_remembered
def forward(geometry: Geometry, dtype: torch.dtype, card: Card) -> Launch:
    geometry = geometry.as_volume()
    if patches := _suits_tensor_cores(geometry, dtype) and _forward_patches(geometry, dtype, card):
        return patches.forward(mirrored=False)
    return direct.forward(geometry, dtype, card)


@_remembered
def input_gradient(geometry: Geometry, dtype: torch.dtype, card: Card) -> Launch:
    geometry = geometry.as_volume()
    if patches := _suits_tensor_cores(geometry, dtype) and _forward_patches(_transposed(geometry), dtype, card):
        return patches.forward(mirrored=True)
    return direct.input_gradient(geometry, dtype, card)


@_remembered
def weight_gradient(geometry: Geometry, dtype: torch.dtype, card: Card) -> Launch:
    geometry = geometry.as_volume()
    core = _suits_tensor_cores(geometry, dtype) and weight_gradient_core(geometry)
    if patches := core and best_patches(geometry, dtype, core, card):
        return patches.weight_gradient()
    return direct.weight_gradient(geometry, dtype, card)


def _suits_tensor_cores(geometry: Geometry, dtype: torch.dtype) -> bool:
    plain = geometry.multiplier == 1 and geometry.stride == geometry.dilation == (1, 1, 1)
    return plain and dtype != torch.float64 and geometry.kernel[2] > 3


@_remembered
def _forward_patches(geometry: Geometry, dtype: torch.dtype, card: Card) -> Patches | None:
    core = forward_core(geometry)
    return core and best_patches(geometry, dtype, core, card)


def _transposed(geometry: Geometry) -> Geometry:
    """At stride 1 the input gradient is this convolution, with the kernel mirrored."""
    padding = tuple(kernel - 1 - padding for kernel, padding in zip(geometry.kernel, geometry.padding, strict=True))
    return geometry._replace(size=geometry.out_size, out_size=geometry.size, padding=padding)
