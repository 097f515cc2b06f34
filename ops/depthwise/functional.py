"""Depthwise convolution as functions, which take the eager way or the one that tracers can follow."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_variadic

from .. import backends, layout
from ..checks import PerAxis
from ..modes import is_eager, is_transformed
from ..torch_internals import is_exporting
from . import arguments, definition, eager, operator, stock


def depthwise_conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    *,
    backend: str | None = None,
) -> Tensor:
    """`F.conv2d` with one group per input channel, in the memory format of `input`.

    `input` is (N, C, H, W) or (C, H, W), and `weight` is (C * multiplier, 1, kH, kW).
    `backend=None` follows `use_backend`.
    """
    if not torch.compiler.is_compiling() and has_torch_function_variadic(input, weight, bias):
        operands = (input, weight, bias)
        return handle_torch_function(depthwise_conv2d, operands, *operands, stride, padding, dilation, backend=backend)
    return _depthwise_conv(2, input, weight, bias, stride, padding, dilation, backends.requested(backend))


def depthwise_conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    *,
    backend: str | None = None,
) -> Tensor:
    """`F.conv3d` with one group per input channel, in the memory format of `input`.

    `input` is (N, C, T, H, W) or (C, T, H, W), and `weight` is (C * multiplier, 1, kT, kH, kW).
    `backend=None` follows `use_backend`.
    """
    if not torch.compiler.is_compiling() and has_torch_function_variadic(input, weight, bias):
        operands = (input, weight, bias)
        return handle_torch_function(depthwise_conv3d, operands, *operands, stride, padding, dilation, backend=backend)
    return _depthwise_conv(3, input, weight, bias, stride, padding, dilation, backends.requested(backend))


def _depthwise_conv(
    axes: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    backend: str,
) -> Tensor:
    if not isinstance(input, Tensor) or input.dim() != axes + 2:
        arguments.check_types(input, weight, bias)
        arguments.check_rank(input, axes)
        return _depthwise_conv(axes, input.unsqueeze(0), weight, bias, stride, padding, dilation, backend).squeeze(0)
    if is_eager(input, weight, bias) and weight is not None and not input.is_meta:
        return eager.depthwise_conv(input, weight, bias, stride, padding, dilation, backend)
    return _traceable(input, weight, bias, stride, padding, dilation, backend)


def _traceable(
    input: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any, dilation: Any, backend: str
) -> Tensor:
    arguments.check_types(input, weight, bias)
    options = arguments.check_options(input.dim() - 2, stride, padding, dilation)
    if torch.jit.is_tracing():
        # This tracer turns sizes into tensors, and what it saves should load without us.
        return _by_definition(input, weight, bias, options, backend, "torch.jit.trace")
    arguments.check_shapes(input.shape, weight.shape, None if bias is None else bias.shape)
    if is_transformed():
        return _by_definition(input, weight, bias, options, backend, "torch.func or forward-mode differentiation")
    # An exported graph holds only PyTorch's operators unless ours were asked for.
    if is_exporting() and backend in ("auto", "torch"):
        backends.note_definition()
        return definition.depthwise_conv(input, weight, bias, *options)
    if (output := stock.compiled(input, weight, bias, options, backend)) is not None:
        return output
    return operator.forward(
        input, weight, bias, *options, layout.is_channels_last(input.shape, input.stride()), backend
    )


def _by_definition(
    input: Tensor, weight: Tensor, bias: Tensor | None, options: tuple, backend: str, circumstance: str
) -> Tensor:
    backends.take_definition(backend, circumstance, has_cudnn=input.is_cuda)
    return definition.depthwise_conv(input, weight, bias, *options)
