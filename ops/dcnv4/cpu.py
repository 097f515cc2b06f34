"""The two passes of DCNv4 on a CPU."""

import struct
from pathlib import Path

import torch
from torch import Tensor

from ... import moves
from ..runtime import cpp, threads
from .geometry import Geometry

SOURCE = Path(__file__).parent / "kernels" / "cpu_dcnv4.cpp"


def unsupported_reason(geometry: Geometry, dtype: torch.dtype, device: torch.device) -> str | None:
    return cpp.unsupported_reason(SOURCE, dtype)


def forward(geometry: Geometry, value: Tensor, offset_mask: Tensor, output: Tensor) -> None:
    _run("forward", geometry, value, offset_mask, output=output)


def backward(
    geometry: Geometry,
    grad_output: Tensor,
    value: Tensor,
    offset_mask: Tensor,
    grad_value: Tensor | None,
    grad_offset_mask: Tensor | None,
) -> None:
    _run("backward", geometry, value, offset_mask, grad_output, grad_value, grad_offset_mask)


def _describe(geometry: Geometry) -> bytes:
    """The source's `Geometry`."""
    g = geometry
    axes = zip(g.size, g.out_size, g.kernel, g.stride, g.padding, g.dilation, strict=True)
    counts = (g.batch, g.groups, g.group_channels, g.points, g.columns)
    return struct.pack("17qd", *(number for axis in axes for number in axis), *counts, g.offset_scale)


def _run(
    name: str,
    geometry: Geometry,
    value: Tensor,
    offset_mask: Tensor,
    output: Tensor,
    grad_value: Tensor | None = None,
    grad_offset_mask: Tensor | None = None,
) -> None:
    library = cpp.library_for(SOURCE, value.dtype)
    tensors = (value, offset_mask, output, grad_value, grad_offset_mask)
    addresses = struct.pack("5P", *(0 if tensor is None else tensor.data_ptr() for tensor in tensors))
    if not getattr(library, name)(threads.describe(), _describe(geometry), addresses):
        raise MemoryError(f"no memory left for the buffers of the dcnv4 {name} on shape {geometry.value_shape}")


__getattr__ = moves.attributes_of(__name__)
