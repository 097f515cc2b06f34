"""Settles which backend runs a separable convolution, and runs its passes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import backends
from ..depthwise.dispatch import Decision
from ..runtime.errors import KernelError
from . import cpu, definition


def _obstacle(dtype: torch.dtype, device: torch.device) -> str | None:
    if device.type != "cpu":
        return f"there is no sepconv kernel for {device.type} devices"
    return cpu.obstacle(dtype)


def decide(backend: str, dtype: torch.dtype, device: torch.device) -> Decision:
    """What runs when `backend` is asked for. Shapes play no part, so all passes of a call agree."""
    if backend == "torch":
        return Decision("torch", "it was asked for")
    if backend == "cudnn":
        return Decision("torch", "cuDNN has no such operator", forced=True)
    obstacle = _obstacle(dtype, device)
    if obstacle and backend == "custom":
        raise KernelError(f"backend 'custom' cannot run: {obstacle}")
    return Decision("torch", obstacle, forced=True) if obstacle else Decision("custom", "our kernels can run")


def run(name: str, operands: Sequence[Tensor], result: Tensor, backend: str) -> Tensor:
    """Fills `result` by the pass of this name."""
    decision = decide(backend, result.dtype, result.device)
    if decision.forced:
        backends.notify_once(f"sepconv runs on backend 'torch': {decision.reason}")
    if any(operand.numel() == 0 for operand in operands):
        return result.zero_()
    getattr(cpu if decision.backend == "custom" else definition, name)(*operands, result)
    backends.note_run(decision.backend)
    return result
