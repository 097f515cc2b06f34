"""A linear layer or a 1x1 convolution under autocast, as one node of autograd's graph.

PyTorch's own takes up to nine nodes, rounds the weight's gradient only to widen it again, and sums the bias's slowly.
The products themselves are still cuBLAS's.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import binding, layout, modes
from .binding import Gradients, Operands
from .norm import cuda as norms
from .norm import fusion, operator


def linear(layer: nn.Module, x: Tensor) -> Tensor:
    """`layer(x)`."""
    is_plain = type(layer) is nn.Linear and fusion.uses_kernels(x) and fusion.is_unobserved(layer)
    output = attempt(x, layer.weight, layer.bias, -1) if is_plain else None
    return layer(x) if output is None else output


def pointwise(conv: Any, x: Tensor) -> Tensor:
    """`conv(x)` for a layer that `fusion.is_pointwise`, on and to channels-last."""
    weight = conv.weight
    if (output := attempt(x, weight, conv.bias, 1)) is not None:
        return output
    # Either view is the same matrix, but DDP warns unless the gradient comes back with the weight's strides.
    matrix = (weight if weight.stride(-1) == 1 else weight.movedim(1, -1)).flatten(1)
    return F.linear(x.movedim(1, -1), matrix, conv.bias).movedim(-1, 1)


def attempt(input: Tensor, weight: Any, bias: Any, axis: int) -> Tensor | None:
    """Mixes the channels on `axis`. `None` unless they lie innermost in a dense input, and autocast rounds the rest."""
    operands = input, weight, bias
    if not (modes.is_eager(*operands) and torch.is_grad_enabled() and torch.is_autocast_enabled(input.device.type)):
        return None
    product = _products(operands, (axis, modes.autocast_dtype(input)))
    if product is None:
        return None
    return binding.run(product, operands if input.dtype == product.dtype else (input.to(product.dtype), weight, bias))


def _bind(operands: Operands, options: tuple[int, torch.dtype]) -> "_Product | None":
    (input, weight, bias), (axis, dtype) = operands, options
    if dtype.itemsize != 2 or input.dim() < 2 or not input.is_floating_point() or weight.dim() < 2:
        return None
    if any(each.dtype != torch.float32 or each.device != input.device for each in (weight, bias) if each is not None):
        return None
    if not input.numel() or not weight.numel() or operator.device_unsupported_reason(input.device, dtype):
        return None
    fits = weight.shape[1] == weight[0].numel() == input.shape[axis]
    fits &= bias is None or bias.shape == weight.shape[:1]
    is_dense = weight.is_contiguous() and input.movedim(axis, -1).is_contiguous()
    return _Product(input, weight, axis % input.dim(), dtype) if fits and is_dense else None


_products = binding.Bindings(_bind)


class _Product:
    """A `binding.Call`. Results are reshaped in place, since a view made inside a node could not be changed later."""

    def __init__(self, input: Tensor, weight: Tensor, axis: int, dtype: torch.dtype) -> None:
        self.dtype, self._axis, self._device = dtype, axis, input.device
        outputs, inputs = weight.shape[:2]
        rows = input.numel() // inputs
        self._input, self._output = (_geometry(input.shape, axis, channels) for channels in (inputs, outputs))
        self._weight = weight.shape, weight.stride()
        self._input_rows, self._output_rows = ((rows, inputs), (inputs, 1)), ((rows, outputs), (outputs, 1))
        self._matrix, self._transposed = ((outputs, inputs), (inputs, 1)), ((inputs, outputs), (1, inputs))

    def forward(self, operands: Operands, needed: Sequence[bool] | None) -> tuple[Tensor, Operands]:
        input, weight, bias = operands
        rows, rounded = input.as_strided(*self._input_rows), weight.to(self.dtype).as_strided_(*self._transposed)
        output = torch.mm(rows, rounded) if bias is None else torch.addmm(bias.to(self.dtype), rows, rounded)
        saved = () if needed is None else (input if needed[1] else None, *(weight, rounded) * needed[0])
        return output.as_strided_(*self._output), saved

    def backward(self, grad_output: Tensor, saved: Operands, needed: Sequence[bool]) -> Gradients:
        if grad_output.stride() != self._output[1]:
            grad_output = grad_output.movedim(self._axis, -1).contiguous()
        rows = layout.dense(grad_output.as_strided(*self._output_rows), torch.contiguous_format)
        return (
            torch.mm(rows, saved[2].as_strided(*self._matrix)).as_strided_(*self._input) if needed[0] else None,
            self._weight_gradient(rows, saved[0]) if needed[1] else None,
            self._channel_sums(rows) if needed[2] else None,
        )

    def _weight_gradient(self, rows: Tensor, input: Tensor) -> Tensor:
        return product_in_float32(rows.T, input.as_strided(*self._input_rows)).as_strided_(*self._weight)

    def traced_backward(self, grad_output: Tensor, saved: Operands, needed: Sequence[bool]) -> Gradients:
        last = grad_output.movedim(self._axis, -1)
        rows, grad_input, grad_weight = last.flatten(0, -2), None, None
        if needed[0]:
            grad_input = F.linear(last, saved[1].flatten(1).T.to(self.dtype)).movedim(-1, self._axis)
        if needed[1]:
            grad_weight = (rows.T @ saved[0].movedim(self._axis, -1).flatten(0, -2)).view(self._weight[0])
        return grad_input, grad_weight, rows.sum(0) if needed[2] else None

    @cached_property
    def _channel_sums(self) -> Any:
        gpu = operator.runtime.gpu_for(self._device)
        return norms.channel_sums(operator.Form(self._output_rows[0], self.dtype), torch.float32, gpu)


def product_in_float32(left: Tensor, right: Tensor) -> Tensor:
    return torch.mm(left, right, out_dtype=torch.float32)


def _geometry(shape: Sequence[int], axis: int, channels: int) -> tuple[torch.Size, tuple[int, ...]]:
    """The shape and strides of a dense tensor that has `channels` on `axis`, innermost."""
    like = torch.empty(*shape[:axis], *shape[axis + 1 :], channels, device="meta").movedim(-1, axis)
    return like.shape, like.stride()
