"""Settles which backend runs a separable convolution, and runs its passes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import backends
from ..backends import Decision
from . import cpu, cuda, definition

_KERNELS = {"cpu": cpu, "cuda": cuda}


def decide(backend: str, input_shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Decision:
    return backends.decide_without_cudnn(backend, _KERNELS, input_shape, dtype, device)


def run(name: str, operands: Sequence[Tensor], result: Tensor, backend: str) -> Tensor:
    """Fills `result` by the pass of this name."""
    input = result if name == "input_gradient" else operands[name != "forward"]
    decision = decide(backend, input.shape, result.dtype, result.device)
    if decision.forced:
        backends.notify_once(f"sepconv runs on backend 'torch': {decision.reason}")
    if any(operand.numel() == 0 for operand in operands):
        return result.zero_()
    passes = _KERNELS[result.device.type] if decision.backend == "custom" else definition
    getattr(passes, name)(*operands, result)
    backends.note_run(decision.backend)
    return result
