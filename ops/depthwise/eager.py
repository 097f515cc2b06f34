"""The short way from a call on ordinary tensors to the kernels.

A training step makes hundreds of depthwise calls and is close to being bound by the host. So when nothing is watching
the dispatcher, a call looks up all that its shapes imply and goes around the registered operators.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import backends, layout, modes
from . import arguments, definition, operator
from .dispatch import Convolution
from .geometry import Sizes


class _Call(NamedTuple):
    convolution: Convolution
    options: tuple[Sizes, Sizes | None, Sizes]  # stride, padding and dilation, as the operators take them
    backend: str  # as it was asked for


@lru_cache(maxsize=4096, typed=True)
def _checked_call(
    shapes: operator.Shapes,
    input_strides: Sizes,
    dtype: torch.dtype,
    device: torch.device,
    backend: str,
    cudnn_enabled: bool,
    stride: Any,
    padding: Any,
    dilation: Any,
) -> _Call:
    channels_last = layout.is_channels_last(shapes[0], input_strides)
    geometry = arguments.checked_geometry(*shapes, stride, padding, dilation, channels_last)
    options = arguments.check_options(len(geometry.size), stride, padding, dilation)
    return _Call(Convolution(geometry, dtype, device, backend), options, backend)


class DepthwiseConvolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None, call: _Call) -> Tensor:
        ctx.call = call
        ctx.weight_strides = weight.stride() if weight.is_contiguous() else None
        needed = ctx.needs_input_grad
        ctx.save_for_backward(input if needed[1] else None, weight if needed[0] else None)
        return call.convolution.forward(input, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple:
        input, weight = ctx.saved_tensors
        convolution, options, backend = ctx.call
        needs_input, needs_weight, needs_bias, _ = ctx.needs_input_grad
        grad_input = grad_weight = None
        if torch.is_grad_enabled() or torch.compiler.is_compiling() or not modes.is_unwatched(grad_output):
            geometry = convolution.geometry
            options = (*options, geometry.channels_last, backend)
            if needs_input:
                grad_input = operator.input_gradient(grad_output, weight, geometry.input_shape, *options)
            if needs_weight:
                grad_weight = operator.weight_gradient(input, grad_output, geometry.kernel, *options)
        else:
            if needs_input and needs_weight:
                grad_output = layout.dense(grad_output, convolution.memory_format)  # one copy at most, for both
            if needs_input:
                grad_input = convolution.input_gradient(grad_output, weight)
            if needs_weight:
                grad_weight = convolution.weight_gradient(input, grad_output)
                # A channels-last weight differs only in the stride of its axis of length 1, but DDP warns of that.
                if ctx.weight_strides not in (None, convolution.weight_strides):
                    grad_weight.as_strided_(grad_weight.shape, ctx.weight_strides)
        return grad_input, grad_weight, operator.bias_gradient(grad_output) if needs_bias else None, None


def depthwise_conv(
    input: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any, dilation: Any, backend: str
) -> Tensor:
    """`input` has a batch axis."""
    device_type = "cuda" if input.is_cuda else input.device.type
    if torch.is_autocast_enabled(device_type):
        input, weight, bias = modes.autocast(device_type, input, weight, bias)
    shapes = operator.forward_shapes(input, weight, bias)
    try:
        hash((stride, padding, dilation))
    except TypeError:  # a list cannot be a key
        stride, padding, dilation = arguments.check_options(input.dim() - 2, stride, padding, dilation)
        padding = padding or "same"
    cudnn_enabled = torch._C._get_cudnn_enabled()
    call = _checked_call(
        shapes, input.stride(), input.dtype, input.device, backend, cudnn_enabled, stride, padding, dilation
    )
    convolution = call.convolution
    if convolution.is_plain_pytorch:
        backends.note_run("torch")
        output = definition.depthwise_conv(input, weight, bias, *call.options)
        return output.contiguous(memory_format=convolution.memory_format)
    if torch.is_grad_enabled() and (
        input.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad)
    ):
        return DepthwiseConvolution.apply(input, weight, bias, call)
    return convolution.forward(input, weight, bias)
