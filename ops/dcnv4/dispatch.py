"""Settles which backend runs a DCNv4 call, and runs its passes."""

import torch
from torch import Tensor

from .. import backends, layout
from ..backends import Decision
from . import cpu, cuda, definition
from .geometry import Geometry

_KERNELS = {"cpu": cpu, "cuda": cuda}


def decide(backend: str, geometry: Geometry, dtype: torch.dtype, device: torch.device) -> Decision:
    return backends.decide_without_cudnn(backend, _KERNELS, geometry, dtype, device)


def _dense(tensor: Tensor) -> Tensor:
    return layout.dense(tensor, torch.contiguous_format)


class Sampling:
    """The passes of one geometry. Backends get contiguous, aligned tensors that are not empty, and fill the results."""

    def __init__(self, geometry: Geometry, dtype: torch.dtype, device: torch.device, backend: str) -> None:
        decision = decide(backend, geometry, dtype, device)
        if decision.forced:
            backends.notify_once(f"dcnv4 runs on backend 'torch': {decision.reason}")
        self.geometry = geometry
        self.backend = decision.backend
        self._passes = _KERNELS[device.type] if decision.backend == "custom" else definition
        self._output_shape = geometry.output_shape

    def forward(self, value: Tensor, offset_mask: Tensor) -> Tensor:
        output = value.new_empty(self._output_shape)
        if self.geometry.batch:
            self._passes.forward(self.geometry, _dense(value), _dense(offset_mask), output)
            backends.note_run(self.backend)
        return output

    def backward(
        self, grad_output: Tensor, value: Tensor, offset_mask: Tensor, needs_value: bool, needs_offset_mask: bool
    ) -> tuple[Tensor | None, Tensor | None]:
        grad_value = value.new_empty(value.shape) if needs_value else None
        grad_offset_mask = value.new_empty(offset_mask.shape) if needs_offset_mask else None
        if self.geometry.batch and (needs_value or needs_offset_mask):
            operands = (_dense(grad_output), _dense(value), _dense(offset_mask))
            self._passes.backward(self.geometry, *operands, grad_value, grad_offset_mask)
            backends.note_run(self.backend)
        return grad_value, grad_offset_mask
