"""Settles which backend runs a separable convolution, and runs its passes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import backends
from ..backends import Decision
from . import cpu, cuda, definition


def _obstacle(input_shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> str | None:
    if device.type == "cuda":
        return cuda.obstacle(input_shape, device)
    return cpu.obstacle(dtype) if device.type == "cpu" else f"there are no kernels for {device.type} devices"


def decide(backend: str, input_shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Decision:
    return backends.decide_without_cudnn(backend, lambda: _obstacle(input_shape, dtype, device))


def run(name: str, operands: Sequence[Tensor], result: Tensor, backend: str) -> Tensor:
    """Fills `result` by the pass of this name."""
    input = result if name == "input_gradient" else operands[name != "forward"]
    decision = decide(backend, input.shape, result.dtype, result.device)
    if decision.forced:
        backends.notify_once(f"sepconv runs on backend 'torch': {decision.reason}")
    if any(operand.numel() == 0 for operand in operands):
        return result.zero_()
    kernels = cuda if result.is_cuda else cpu
    getattr(kernels if decision.backend == "custom" else definition, name)(*operands, result)
    backends.note_run(decision.backend)
    return result
