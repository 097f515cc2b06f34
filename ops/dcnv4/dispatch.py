"""Settles which backend runs a DCNv4 call, and runs its passes."""

from collections.abc import Sequence
from types import ModuleType

import torch
from torch import Tensor

from .. import backends, layout
from ..backends import Decision
from ..binding import Gradients
from ..runtime.gpu import gpu_for
from . import cpu, cuda, definition
from .geometry import Geometry

_KERNELS = {"cpu": cpu, "cuda": cuda}


def decide(backend: str, geometry: Geometry, dtype: torch.dtype, device: torch.device) -> Decision:
    return backends.decide_without_cudnn(backend, _KERNELS, geometry, dtype, device)


def _dense(tensor: Tensor) -> Tensor:
    return layout.dense(tensor, torch.contiguous_format)


class _Filling:
    """Passes that take the geometry with each call, and fill the results that they are given."""

    def __init__(self, passes: ModuleType, geometry: Geometry) -> None:
        self._passes, self._geometry = passes, geometry

    def forward(self, value: Tensor, offset_mask: Tensor) -> Tensor:
        output = value.new_empty(self._geometry.output_shape)
        self._passes.forward(self._geometry, value, offset_mask, output)
        return output

    def backward(self, grad_output: Tensor, value: Tensor, offset_mask: Tensor, needed: Sequence[bool]) -> Gradients:
        gradients = _new_gradients(value, offset_mask, needed)
        self._passes.backward(self._geometry, grad_output, value, offset_mask, *gradients)
        return gradients


def _new_gradients(value: Tensor, offset_mask: Tensor, needed: Sequence[bool]) -> Gradients:
    return value.new_empty(value.shape) if needed[0] else None, value.new_empty(offset_mask.shape) if needed[
        1
    ] else None


class Sampling:
    """One geometry, dtype and device on one backend, which gets contiguous, aligned tensors that are not empty."""

    def __init__(self, geometry: Geometry, dtype: torch.dtype, device: torch.device, backend: str) -> None:
        decision = decide(backend, geometry, dtype, device)
        if decision.forced:
            backends.notify_once(f"dcnv4 runs on backend 'torch': {decision.reason}")
        self.geometry, self.backend = geometry, decision.backend
        self._passes: cuda.Passes | _Filling
        if self.backend == "custom" and device.type == "cuda":
            self._passes = cuda.Passes(geometry, dtype, gpu_for(device))
        else:
            self._passes = _Filling(cpu if self.backend == "custom" else definition, geometry)

    def forward(self, value: Tensor, offset_mask: Tensor) -> Tensor:
        if not self.geometry.batch:
            return value.new_empty(self.geometry.output_shape)
        output = self._passes.forward(_dense(value), _dense(offset_mask))
        backends.note_run(self.backend)
        return output

    def backward(self, grad_output: Tensor, value: Tensor, offset_mask: Tensor, needed: Sequence[bool]) -> Gradients:
        if not (self.geometry.batch and any(needed)):
            return _new_gradients(value, offset_mask, needed)
        gradients = self._passes.backward(_dense(grad_output), _dense(value), _dense(offset_mask), needed)
        backends.note_run(self.backend)
        return gradients
