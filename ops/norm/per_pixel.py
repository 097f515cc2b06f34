"""LayerNorm over the last axis. The operands are input, weight and bias."""

from collections.abc import Sequence
from math import gcd, prod
from typing import NamedTuple

import torch
from torch import Tensor

from .. import layout
from ..binding import Operands
from ..runtime.plan import Gpu, GpuProperties, Launch, Variant, ceil_div, divisor
from . import arguments, definition, plans
from .cuda import TermSums
from .operator import Form, FusedOperator, Passes

_THREADS, _LANE_CHANNELS = 256, 16
MOST_CHANNELS = _THREADS * _LANE_CHANNELS
_MOST_LANE_ROWS = 1024  # longer sums would lose accuracy in fp32


class Options(NamedTuple):
    eps: float
    dtype: torch.dtype  # of the output


class LayerNorm(FusedOperator):
    def mismatch(self, operands: Operands, options: Options) -> str | None:
        input, weight, bias = operands
        return arguments.input_mismatch(input, 1, options.eps) or arguments.operand_mismatch(
            input, input.shape[-1:], (("weight", weight), ("bias", bias))
        )

    def unsupported_reason(self, operands: Operands, options: Options) -> str | None:
        input = operands[0]
        if input.shape[-1] > MOST_CHANNELS or prod(input.shape[:-1]) > plans.MOST_ROWS:
            return f"the kernels take at most {plans.MOST_ROWS:,} rows of {MOST_CHANNELS:,} channels"
        return arguments.types_unsupported_reason(input, options.dtype, operands[1:])

    def definition(self, operands: Operands, options: Options) -> Tensor:
        input, weight, bias = operands
        return definition.layer_norm(input, weight, bias, options.eps).to(options.dtype)

    def results(self, operands: Operands, options: Options) -> list[Form]:
        shape = operands[0].shape
        return [Form(shape, options.dtype), Form((prod(shape[:-1]), 2), torch.float32)]

    def gradient_form(self, operands: Operands, index: int, options: Options) -> Form:
        return Form(operands[index].shape, operands[index].dtype)

    def bind(self, operands: Operands, options: Options, gpu: Gpu) -> Passes:
        input, (output, moments) = self.gradient_form(operands, 0, options), self.results(operands, options)
        return _Passes(input, output, moments, arguments.parameter_dtype(operands[1:]), options.eps, gpu)


def launches(
    rows: int, channels: int, dtypes: Sequence[torch.dtype], eps: float, properties: GpuProperties
) -> tuple[Launch, Launch]:
    """Forward and backward. `dtypes` are those of the input, the output and the parameters."""
    columns = gcd(channels, 8 if max(dtypes[0].itemsize, dtypes[1].itemsize) == 2 else 4)
    lanes = 1 << (ceil_div(channels, _LANE_CHANNELS) - 1).bit_length()
    settings = plans.type_settings(*dtypes) | {
        "COLUMNS": columns,
        "ITEMS": _LANE_CHANNELS // columns,
        "THREADS": _THREADS,
    }
    sizes = (rows, channels, *divisor(lanes), *plans.as_integers(eps))

    def launch(name: str, blocks: int, shared_bytes: int) -> Launch:
        variant = Variant(plans.KERNELS / f"layer_norm_{name}.cu", tuple(settings.items()))
        return Launch(variant, (blocks, 1, 1), _THREADS, shared_bytes, sizes)

    blocks = ceil_div(rows, _THREADS // lanes)
    resident = max(2 * properties.multiprocessors, ceil_div(blocks, _MOST_LANE_ROWS))
    return launch("forward", blocks, 128), launch("backward", min(blocks, resident), 4 * MOST_CHANNELS)


class _Passes(Passes):
    def __init__(self, input: Form, output: Form, moments: Form, dtype: torch.dtype, eps: float, gpu: Gpu) -> None:
        rows, channels = moments.shape[0], input.shape[-1]
        forward, backward = launches(rows, channels, (input.dtype, output.dtype, dtype), eps, gpu.properties)
        self._forward, self._backward = gpu.bind(forward), gpu.bind(backward)
        self._new_input, self._new_output, self._new_moments = (
            gpu.allocator(*form) for form in (input, output, moments)
        )
        self._new_terms = gpu.allocator((backward.grid[0], 2, channels), torch.float32)
        self._sum_terms = TermSums(backward.grid[0], channels, dtype, gpu)

    def forward(self, operands: Operands) -> tuple[Tensor, ...]:
        output, moments = self._new_output(), self._new_moments()
        self._forward(*map(_dense, operands), moments, output)
        return output, moments

    def backward(self, grad_output: Tensor, operands: Operands, extras: Operands, needed: Sequence[bool]) -> list:
        grad_input = self._new_input() if needed[0] else None
        terms = self._new_terms() if needed[1] or needed[2] else None
        self._backward(_dense(operands[0]), _dense(operands[1]), extras[0], _dense(grad_output), grad_input, terms)
        return [grad_input, *self._sum_terms(terms, needed[1:])]


def _dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else layout.dense(tensor, torch.contiguous_format)


OPERATOR = LayerNorm("layer_norm", Options, "float eps, ScalarType dtype")
