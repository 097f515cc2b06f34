"""Settles which backend runs a separable convolution, and runs its passes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import backends
from ..backends import Decision
from ..runtime.errors import KernelError
from . import cpu, cuda, definition


def _obstacle(input_shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> str | None:
    if device.type == "cuda":
        return cuda.obstacle(input_shape, device)
    return cpu.obstacle(dtype) if device.type == "cpu" else f"there are no kernels for {device.type} devices"


def decide(backend: str, input_shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Decision:
    """What runs when `backend` is asked for. No timing decides, so all passes of a call agree."""
    if backend == "torch":
        return Decision("torch", "it was asked for")
    if backend == "cudnn":
        return Decision("torch", "cuDNN has no such operator", forced=True)
    obstacle = _obstacle(input_shape, dtype, device)
    if obstacle and backend == "custom":
        raise KernelError(f"backend 'custom' cannot run: {obstacle}")
    return Decision("torch", obstacle, forced=True) if obstacle else Decision("custom", "our kernels can run")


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
