"""Depthwise convolution as functions, which take the eager way or the one that tracers can follow."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_variadic

from .. import backends, layout
from ..checks import PerAxis
from ..modes import is_eager, is_transformed
from ..torch_internals import is_exporting
from . import arguments, definition, eager, operator, stock, widening


def depthwise_conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    *,
    backend: str | None = None,
) -> Tensor:
    """`F.conv1d` with one group per input channel.

    `input` is (N, C, L) or (C, L), and `weight` is (C * multiplier, 1, kL).
    `padding="causal"` puts `dilation * (kL - 1)` zeros before the signal and none after it.
    `backend=None` follows `use_backend`.
    """
    return _convolve(depthwise_conv1d, 1, input, weight, bias, (stride, padding, dilation), backend)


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
    return _convolve(depthwise_conv2d, 2, input, weight, bias, (stride, padding, dilation), backend)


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
    return _convolve(depthwise_conv3d, 3, input, weight, bias, (stride, padding, dilation), backend)


def depthwise_conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    *,
    backend: str | None = None,
) -> Tensor:
    """`F.conv_transpose1d` with one group per input channel.

    `input` is (N, C, L) or (C, L), and `weight` is (C, multiplier, kL).
    `backend=None` follows `use_backend`.
    """
    window = (stride, padding, output_padding, dilation)
    return _convolve(depthwise_conv_transpose1d, 1, input, weight, bias, window, backend)


def depthwise_conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    *,
    backend: str | None = None,
) -> Tensor:
    """`F.conv_transpose2d` with one group per input channel, in the memory format of `input`.

    `input` is (N, C, H, W) or (C, H, W), and `weight` is (C, multiplier, kH, kW).
    `backend=None` follows `use_backend`.
    """
    window = (stride, padding, output_padding, dilation)
    return _convolve(depthwise_conv_transpose2d, 2, input, weight, bias, window, backend)


def depthwise_conv_transpose3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    *,
    backend: str | None = None,
) -> Tensor:
    """`F.conv_transpose3d` with one group per input channel, in the memory format of `input`.

    `input` is (N, C, T, H, W) or (C, T, H, W), and `weight` is (C, multiplier, kT, kH, kW).
    `backend=None` follows `use_backend`.
    """
    window = (stride, padding, output_padding, dilation)
    return _convolve(depthwise_conv_transpose3d, 3, input, weight, bias, window, backend)


def _convolve(
    function: Callable,
    axes: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    window: tuple,
    backend: str | None,
) -> Tensor:
    """`window` is what `arguments.check_window` takes."""
    if not torch.compiler.is_compiling() and has_torch_function_variadic(input, weight, bias):
        operands = (input, weight, bias)
        return handle_torch_function(function, operands, *operands, *window, backend=backend)
    backend = backends.requested(backend)
    if not isinstance(input, Tensor) or input.dim() != axes + 2:
        arguments.check_types(input, weight, bias)
        arguments.check_rank(input, axes)
        return _convolve_batch(input.unsqueeze(0), weight, bias, window, backend).squeeze(0)
    return _convolve_batch(input, weight, bias, window, backend)


def _convolve_batch(input: Tensor, weight: Tensor, bias: Tensor | None, window: tuple, backend: str) -> Tensor:
    if is_eager(input, weight, bias) and weight is not None and not input.is_meta:
        return eager.depthwise_conv(input, weight, bias, window, backend)
    arguments.check_types(input, weight, bias)
    window, transposed = arguments.check_window(input.dim() - 2, window), arguments.is_transposed(window)
    define = definition.for_window(window)
    if transposed:  # also for the definition, since ONNX Runtime refuses an output padding of a whole stride
        input, window = widening.padded(input, window)
    if torch.jit.is_tracing():
        # This tracer turns sizes into tensors, and what it saves should load without us.
        backends.take_definition(backend, "torch.jit.trace", has_cudnn=input.is_cuda)
        return define(input, weight, bias, *window)
    arguments.check_shapes(input.shape, weight.shape, None if bias is None else bias.shape, transposed)
    if is_transformed():
        backends.take_definition(backend, "torch.func or forward-mode differentiation", has_cudnn=input.is_cuda)
        return define(input, weight, bias, *window)
    # An exported graph holds only PyTorch's operators unless ours were asked for.
    if is_exporting() and backend in ("auto", "torch"):
        backends.note_definition()
        return define(input, weight, bias, *window)
    if (output := stock.compiled(input, weight, bias, window, backend)) is not None:
        return output
    channels_last = layout.is_channels_last(input.shape, input.stride())
    if not transposed:
        return operator.forward(input, weight, bias, *window, channels_last, backend)
    g = arguments.transposed_geometry(input.shape, weight.shape, window, channels_last)
    options = (g.stride, g.padding, g.dilation, channels_last, backend)
    return operator.transposed(*widening.multiplied(input, weight, channels_last), bias, g.input_shape, *options)
