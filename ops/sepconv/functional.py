"""Separable convolution with per-pixel filters, as a function."""

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_variadic

from .. import backends, layout
from ..modes import autocast_if_enabled, is_eager, is_transformed
from ..torch_internals import is_exporting
from . import arguments, definition, eager, operator


def sepconv(input: Tensor, vertical: Tensor, horizontal: Tensor, *, backend: str | None = None) -> Tensor:
    """Filters each pixel's window by its own pair of 1-D filters, which all channels share.

        output[n, c, y, x] = sum over i, j of vertical[n, i, y, x] * horizontal[n, j, y, x] * input[n, c, y + i, x + j]

    `vertical` is (N, Kv, H, W), `horizontal` is (N, Kh, H, W), and `input` comes padded: (N, C, H + Kv - 1,
    W + Kh - 1). The output is (N, C, H, W), in the memory format of `input`. `backend=None` follows `use_backend`.
    """
    if not torch.compiler.is_compiling() and has_torch_function_variadic(input, vertical, horizontal):
        tensors = (input, vertical, horizontal)
        return handle_torch_function(sepconv, tensors, *tensors, backend=backend)
    backend = backends.requested(backend)
    operands = {"input": input, "vertical": vertical, "horizontal": horizontal}
    arguments.check_ranks(operands)
    if is_eager(input, vertical, horizontal) and not input.is_meta:
        return eager.sepconv(input, vertical, horizontal, backend)
    if torch.jit.is_tracing():
        return _by_definition(operands, backend, "torch.jit.trace")
    if is_transformed():
        return _by_definition(operands, backend, "torch.func or forward-mode differentiation")
    if is_exporting() and backend != "custom":
        return _by_definition(operands, backend, "torch.export")
    channels_last = operator.is_channels_last(input)
    if backends.compiles_definition(backend, "sepconv"):
        output = _by_definition(operands, backend, "torch.compile")
        return output.contiguous(memory_format=layout.memory_format(4, channels_last))
    return operator.forward(input, vertical, horizontal, channels_last, backend)


def _by_definition(operands: dict[str, Tensor], backend: str, circumstance: str) -> Tensor:
    """For graphs that should load without us, and for transforms, which registered operators cannot serve."""
    backends.take_definition(backend, circumstance)
    operands = dict(zip(operands, autocast_if_enabled(*operands.values()), strict=True))
    arguments.check_alike(operands)
    if not torch.jit.is_tracing():  # that tracer turns sizes into tensors
        arguments.result_shape(operands)
    return definition.sepconv(**operands)
