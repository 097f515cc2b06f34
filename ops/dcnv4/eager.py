"""The short way from a call on ordinary tensors to the kernels, which take less time than the dispatcher does."""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import modes
from ..checks import check_alike
from . import arguments, operator
from .dispatch import Sampling
from .geometry import Sizes


class _Call(NamedTuple):
    sampling: Sampling
    settings: tuple  # as the operators take them


@lru_cache(maxsize=4096, typed=True)
def _checked_call(
    value_shape: Sizes, offset_mask_shape: Sizes, dtype: torch.dtype, device: torch.device, backend: str, *given: Any
) -> _Call:
    options = arguments.checked_options(*given)
    geometry = arguments.checked_geometry(value_shape, offset_mask_shape, options)
    return _Call(Sampling(geometry, dtype, device, backend), (*options, backend))


class DeformableSampling(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, offset_mask: Tensor, call: _Call) -> Tensor:
        ctx.call = call
        ctx.save_for_backward(value, offset_mask)
        return call.sampling.forward(value, offset_mask)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple:
        value, offset_mask = ctx.saved_tensors
        needed = ctx.needs_input_grad[:2]
        if torch.is_grad_enabled() or not modes.is_eager(grad_output):
            return *operator.gradients(grad_output, value, offset_mask, needed, ctx.call.settings), None
        return *ctx.call.sampling.backward(grad_output, value, offset_mask, *needed), None


def dcnv4(value: Tensor, offset_mask: Tensor, given: tuple, backend: str) -> Tensor:
    """`given` holds the options as the caller wrote them."""
    device = value.device
    if torch.is_autocast_enabled(device.type):
        value, offset_mask = modes.autocast(device.type, value, offset_mask)
    check_alike("value", value, "offset_mask", offset_mask)
    try:
        hash(given)
    except TypeError:  # a list cannot be a key
        given = arguments.checked_options(*given)
    call = _checked_call(value.shape, offset_mask.shape, value.dtype, device, backend, *given)
    if torch.is_grad_enabled() and (value.requires_grad or offset_mask.requires_grad):
        return DeformableSampling.apply(value, offset_mask, call)
    return call.sampling.forward(value, offset_mask)
