"""Settles which backend runs a separable convolution, and runs its passes."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .. import backends, binding, layout
from ..backends import Decision
from ..runtime.gpu import gpu_for
from . import arguments, cpu, cuda, definition

_KERNELS = {"cpu": cpu, "cuda": cuda}


def decide(backend: str, input_shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Decision:
    return backends.decide_without_cudnn(backend, _KERNELS, input_shape, dtype, device)


class Pass:
    """One pass on one backend, bound to its operands' shapes and strides.

    `options` holds the result's role, whether the result is channels-last, and the backend asked for.
    """

    def __init__(self, operands: binding.Operands, options: tuple[str, bool, str]) -> None:
        role, self._channels_last, backend = options
        self._shape = arguments.checked_shape(role, operands)
        dtype, device = operands[0].dtype, operands[0].device
        input_shape = self._shape if role == "input" else operands[arguments.operand_roles(role).index("input")].shape
        decision = decide(backends.requested(backend), input_shape, dtype, device)
        if decision.forced:
            backends.notify_once(f"sepconv runs on backend 'torch': {decision.reason}")
        self._backend = decision.backend
        self._is_empty = any(operand.numel() == 0 for operand in operands)
        self._launch: Callable[..., Tensor] | None = None
        if self._backend == "custom" and device.type == "cuda":
            self._launch = cuda.bind(role, self._shape, dtype, self._channels_last, gpu_for(device))
        else:
            self._fill = getattr(cpu if self._backend == "custom" else definition, arguments.pass_name(role))

    def __call__(self, operands: binding.Operands) -> Tensor:
        if self._is_empty:
            return layout.empty(operands[0], self._shape, self._channels_last).zero_()
        if self._launch:
            result = self._launch(*operands)
        else:
            result = layout.empty(operands[0], self._shape, self._channels_last)
            self._fill(*operands, result)
        backends.note_run(self._backend)
        return result


bindings = binding.Bindings(Pass)


def run(role: str, operands: binding.Operands, channels_last: bool, backend: str) -> Tensor:
    return bindings(operands, (role, channels_last, backend))(operands)
