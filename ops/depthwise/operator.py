"""The three passes as `torch.library` operators, for 1-D, 2-D and 3-D alike, and the transposed convolution.

Each pass is linear in both of its operands and its two gradients are the other two passes, so derivatives of any
order run on the same backend. The transposed convolution is the input gradient with a bias.
`padding=None` is "same", and `padding=[]` is "causal". `channels_last` is the layout of the maps returned. `auto` is
settled when an operator runs, not when it is traced, so one graph serves every size.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from ...errors import InputError
from .. import backends, layout, modes, torch_internals
from ..checks import check_alike
from . import arguments
from .dispatch import Convolution
from .geometry import Geometry, Sizes

_OPTIONS = "SymInt[] stride, SymInt[]? padding, SymInt[] dilation, bool channels_last, str backend"
_OPTION_COUNT = len(_OPTIONS.split(","))
_library = torch.library.Library("widekernel", "FRAGMENT")


def _define(name: str, operands: str) -> Any:
    # A compiler that pads or permutes the operands would only cause copies.
    tags = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)
    _library.define(f"{name}({operands}, {_OPTIONS}) -> Tensor", tags=tags)
    return getattr(torch.ops.widekernel, name).default


forward = _define("depthwise_conv", "Tensor input, Tensor weight, Tensor? bias")
input_gradient = _define("depthwise_conv_input_gradient", "Tensor grad_output, Tensor weight, SymInt[] input_shape")
weight_gradient = _define("depthwise_conv_weight_gradient", "Tensor input, Tensor grad_output, SymInt[] kernel")
transposed = _define("depthwise_conv_transpose", "Tensor input, Tensor weight, Tensor? bias, SymInt[] output_shape")

Shapes = tuple[Sizes, Sizes, Sizes | None]  # of input, weight and bias


def bias_gradient(grad_output: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    axes = (0, 2, 3, 4)[: grad_output.dim() - 1]
    if grad_output.is_cuda or grad_output.element_size() > 2:
        return grad_output.sum(axes, dtype=dtype)
    # The CPU's half-precision sums round their partial results.
    return grad_output.sum(axes, dtype=torch.float32).to(grad_output.dtype)


def _geometry(shapes: Shapes, stride: Sizes, padding: Sizes | None, dilation: Sizes, channels_last: bool) -> Geometry:
    return arguments.checked_geometry(*shapes, stride, arguments.as_argument(padding), dilation, channels_last)


@lru_cache(maxsize=4096)
def _cached_convolution(
    shapes: Shapes, options: tuple, dtype: torch.dtype, device: torch.device, backend: str, cudnn_enabled: bool
) -> Convolution:
    return Convolution(_geometry(shapes, *options), dtype, device, backends.requested(backend))


def _convolution(shapes: Shapes, like: Tensor, options: tuple) -> Convolution:
    stride, padding, dilation, channels_last, backend = options
    hashable = (tuple(stride), None if padding is None else tuple(padding), tuple(dilation), channels_last)
    return _cached_convolution(shapes, hashable, like.dtype, like.device, backend, torch_internals.cudnn_enabled())


def forward_shapes(input: Tensor, weight: Tensor, bias: Tensor | None) -> Shapes:
    check_alike("input", input, "weight", weight)
    check_alike("input", input, "bias", bias)
    return input.shape, weight.shape, None if bias is None else bias.shape


def _input_gradient_shapes(grad_output: Tensor, weight: Tensor, input_shape: Sequence[int]) -> Shapes:
    check_alike("grad_output", grad_output, "weight", weight)
    return tuple(input_shape), weight.shape, None


def _weight_gradient_shapes(input: Tensor, grad_output: Tensor, kernel: Sequence[int]) -> Shapes:
    check_alike("input", input, "grad_output", grad_output)
    return input.shape, (grad_output.shape[1], 1, *kernel), None


def _transposed_shapes(input: Tensor, weight: Tensor, bias: Tensor | None, output_shape: Sequence[int]) -> Shapes:
    _, weight_shape, bias_shape = forward_shapes(input, weight, bias)
    if len(output_shape) < 2 or weight_shape[0] != output_shape[1]:
        raise InputError(f"output_shape must have weight's {weight_shape[0]} channels, got {tuple(output_shape)}")
    return tuple(output_shape), weight_shape, bias_shape


def _check_grad_output(grad_output: Tensor, geometry: Geometry, name: str = "grad_output") -> None:
    if grad_output.shape != geometry.output_shape:
        raise InputError(f"{name} must have shape {geometry.output_shape}, got {tuple(grad_output.shape)}")


def _run_forward(input: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    backends.hold_for_recomputation()  # for compiled code inside an eager checkpoint
    return _convolution(forward_shapes(input, weight, bias), input, options).forward(input, weight, bias)


def _run_input_gradient(grad_output: Tensor, weight: Tensor, input_shape: Sequence[int], *options: Any) -> Tensor:
    convolution = _convolution(_input_gradient_shapes(grad_output, weight, input_shape), weight, options)
    _check_grad_output(grad_output, convolution.geometry)
    return convolution.input_gradient(grad_output, weight)


def _run_weight_gradient(input: Tensor, grad_output: Tensor, kernel: Sequence[int], *options: Any) -> Tensor:
    convolution = _convolution(_weight_gradient_shapes(input, grad_output, kernel), input, options)
    _check_grad_output(grad_output, convolution.geometry)
    return convolution.weight_gradient(input, grad_output)


def _run_transposed(
    input: Tensor, weight: Tensor, bias: Tensor | None, output_shape: Sequence[int], *options: Any
) -> Tensor:
    backends.hold_for_recomputation()
    convolution = _convolution(_transposed_shapes(input, weight, bias, output_shape), input, options)
    _check_grad_output(input, convolution.geometry, "input")
    return convolution.input_gradient(input, weight, bias)


def _fake_forward(input: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    geometry = _geometry(forward_shapes(input, weight, bias), *options[:-1])
    return layout.empty(input, geometry.output_shape, geometry.channels_last)


def _fake_input_gradient(grad_output: Tensor, weight: Tensor, input_shape: Sequence[int], *options: Any) -> Tensor:
    geometry = _geometry(_input_gradient_shapes(grad_output, weight, input_shape), *options[:-1])
    return layout.empty(weight, geometry.input_shape, geometry.channels_last)


def _fake_weight_gradient(input: Tensor, grad_output: Tensor, kernel: Sequence[int], *options: Any) -> Tensor:
    geometry = _geometry(_weight_gradient_shapes(input, grad_output, kernel), *options[:-1])
    return layout.empty(input, geometry.weight_shape)


def _fake_transposed(
    input: Tensor, weight: Tensor, bias: Tensor | None, output_shape: Sequence[int], *options: Any
) -> Tensor:
    geometry = _geometry(_transposed_shapes(input, weight, bias, output_shape), *options[:-1])
    return layout.empty(input, geometry.input_shape, geometry.channels_last)


def _save_operands(ctx: Any, inputs: tuple, output: Tensor) -> None:
    """Each operand is needed only for the gradient of the other."""
    first, second, ctx.options = inputs[0], inputs[1], inputs[-_OPTION_COUNT:]
    ctx.shapes = first.shape, second.shape
    ctx.save_for_backward(first if second.requires_grad else None, second if first.requires_grad else None)


def _differentiate_forward(ctx: Any, grad_output: Tensor) -> tuple:
    input, weight = ctx.saved_tensors
    input_shape, weight_shape = ctx.shapes
    needed = ctx.needs_input_grad
    return (
        input_gradient(grad_output, weight, input_shape, *ctx.options) if needed[0] else None,
        weight_gradient(input, grad_output, weight_shape[2:], *ctx.options) if needed[1] else None,
        bias_gradient(grad_output) if needed[2] else None,
        *(None for _ in ctx.options),
    )


def _differentiate_input_gradient(ctx: Any, grad: Tensor) -> tuple:
    grad_output, weight = ctx.saved_tensors
    _, weight_shape = ctx.shapes
    needed = ctx.needs_input_grad
    return (
        forward(grad, weight, None, *ctx.options) if needed[0] else None,
        weight_gradient(grad, grad_output, weight_shape[2:], *ctx.options) if needed[1] else None,
        None,
        *(None for _ in ctx.options),
    )


def _differentiate_weight_gradient(ctx: Any, grad: Tensor) -> tuple:
    input, grad_output = ctx.saved_tensors
    input_shape, _ = ctx.shapes
    needed = ctx.needs_input_grad
    return (
        input_gradient(grad_output, grad, input_shape, *ctx.options) if needed[0] else None,
        forward(input, grad, None, *ctx.options) if needed[1] else None,
        None,
        *(None for _ in ctx.options),
    )


def _differentiate_transposed(ctx: Any, grad: Tensor) -> tuple:
    grad_input, grad_weight, *nothing = _differentiate_input_gradient(ctx, grad)
    return grad_input, grad_weight, bias_gradient(grad) if ctx.needs_input_grad[2] else None, *nothing


def _forward_flops(input: Sizes, weight: Sizes, *_: Any, out_shape: Sizes, **__: Any) -> int:
    return 2 * prod(out_shape) * prod(weight[2:])


def _input_gradient_flops(grad_output: Sizes, weight: Sizes, *_: Any, **__: Any) -> int:
    return 2 * prod(grad_output) * prod(weight[2:])


def _weight_gradient_flops(input: Sizes, grad_output: Sizes, kernel: Sizes, *_: Any, **__: Any) -> int:
    return 2 * prod(grad_output) * prod(kernel)


def _register(operator: Any, run: Callable, fake: Callable, differentiate: Callable, flops: Callable) -> None:
    _library.impl(operator, run, "CompositeExplicitAutograd")
    torch.library.register_fake(operator, fake, lib=_library)
    torch.library.register_autograd(operator, differentiate, setup_context=_save_operands, lib=_library)
    register_flop_formula(operator.overloadpacket)(flops)


_register(forward, _run_forward, _fake_forward, _differentiate_forward, _forward_flops)
_register(
    input_gradient, _run_input_gradient, _fake_input_gradient, _differentiate_input_gradient, _input_gradient_flops
)
_register(
    weight_gradient, _run_weight_gradient, _fake_weight_gradient, _differentiate_weight_gradient, _weight_gradient_flops
)
_register(transposed, _run_transposed, _fake_transposed, _differentiate_transposed, _input_gradient_flops)
modes.register_autocast(_library, forward)
modes.register_autocast(_library, transposed)
