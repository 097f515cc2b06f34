"""Squeeze-and-excitation: `activation(input * sigmoid(up(relu(down(mean of each map)))))`.

The operands are the input, and the weight and bias of `down` and then of `up`. A weight is a matrix, or a 1x1 kernel.
"""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from .. import layout
from ..binding import Operands
from ..layout import Sizes
from ..runtime.plan import Gpu
from . import arguments, definition, plans
from .batch import in_form
from .cuda import TableMaps, problem_of
from .operator import Form, FusedOperator, Passes, is_channels_last


class Options(NamedTuple):
    activation: str


class SqueezeExcite(FusedOperator):
    def mismatch(self, operands: Operands, options: Options) -> str | None:
        input, down_weight, down_bias, up_weight, up_bias = operands
        if mismatch := arguments.input_mismatch(input, 3, 0, options.activation):
            return mismatch
        if down_weight.dim() < 2:
            return f"down_weight must have shape (hidden, channels), got {tuple(down_weight.shape)}"
        channels, hidden, unit_axes = input.shape[1], down_weight.shape[0], (1,) * (down_weight.dim() - 2)
        return (
            arguments.operand_mismatch(input, (hidden, channels, *unit_axes), (("down_weight", down_weight),))
            or arguments.operand_mismatch(input, (hidden,), (("down_bias", down_bias),))
            or arguments.operand_mismatch(input, (channels, hidden, *unit_axes), (("up_weight", up_weight),))
            or arguments.operand_mismatch(input, (channels,), (("up_bias", up_bias),))
        )

    def unsupported_reason(self, operands: Operands, options: Options) -> str | None:
        if not operands[1].numel() or sum(operands[1].shape[:2]) > plans.MOST_EXCITED:
            return f"there must be hidden units, and at most {plans.MOST_EXCITED:,} of them and the channels together"
        return arguments.maps_unsupported_reason(operands[0], operands[0].dtype, operands[1:])

    def definition(self, operands: Operands, options: Options) -> Tensor:
        x = definition.ACTIVATIONS[options.activation](definition.squeeze_excite(*operands))
        return in_form(x, self.results(operands, options)[0])

    def results(self, operands: Operands, options: Options) -> list[Form]:
        """The extras are the table and the hidden units."""
        input, batch = operands[0], operands[0].shape[0]
        extras = (batch, 4, input.shape[1]), (batch, operands[1].shape[0])
        return [Form(input.shape, input.dtype, is_channels_last(input)), *(Form(e, torch.float32) for e in extras)]

    def gradient_form(self, operands: Operands, index: int, options: Options) -> Form:
        operand = operands[index]
        return Form(operand.shape, operand.dtype, index == 0 and is_channels_last(operand))

    def bind(self, operands: Operands, options: Options, gpu: Gpu) -> Passes:
        form = self.results(operands, options)[0]
        problem = problem_of(form, form, operands[1].dtype, plans.TABLE, activation=options.activation)
        return _Passes(TableMaps(problem, form, form, gpu), operands[1].shape)


class _Passes(Passes):
    def __init__(self, maps: TableMaps, down_shape: Sizes) -> None:
        self._maps, problem, gpu, (hidden, channels, *unit_axes) = maps, maps.problem, maps.gpu, down_shape
        self._table = gpu.bind(plans.excitation("table", problem, hidden, maps.statistics.records))
        self._slopes = gpu.bind(plans.excitation("slopes", problem, hidden, maps.gradient_sums.records))
        self._gradients = gpu.bind(plans.excitation_gradients(problem, hidden))
        self._new_hidden = gpu.allocator((problem.batch, hidden), torch.float32)
        self._new_terms = gpu.allocator((problem.batch, channels + hidden), torch.float32)
        shapes = down_shape, (hidden,), (channels, hidden, *unit_axes), (channels,)
        self._new_gradients = [gpu.allocator(tuple(shape), problem.parameter_dtype) for shape in shapes]

    def compile_ahead(self, needed: Sequence[bool]) -> None:
        self._maps.compile_ahead()

    def forward(self, operands: Operands) -> tuple[Tensor, ...]:
        maps, hidden = self._maps, self._new_hidden()
        input, table = layout.dense(operands[0], maps.input_format), maps.new_table()
        self._table(maps.record_statistics((input,), maps.absent), *operands[1:], table, hidden)
        return maps.apply(input, table), table, hidden

    def backward(self, grad_output: Tensor, operands: Operands, extras: Operands, needed: Sequence[bool]) -> list:
        maps, (table, hidden), terms = self._maps, extras, self._new_terms()

        def find_slopes(records: Tensor, slopes: Tensor) -> None:
            self._slopes(records, operands[1], operands[3], table, hidden, slopes, terms)

        grad_input = maps.input_gradient(operands[0], table, grad_output, find_slopes, needed[0])
        gradients = [new() if need else None for new, need in zip(self._new_gradients, needed[1:], strict=True)]
        if any(needed[1:]):
            self._gradients(terms, table, hidden, *gradients)
        return [grad_input, *gradients]


def _forward_flops(shapes: list[Sizes], *_: Any, **__: Any) -> int:
    return 4 * shapes[0][0] * prod(shapes[1])


def _backward_flops(*arguments: Any, **_: Any) -> int:
    needed, shapes = arguments[2:4]
    return _forward_flops(shapes) // 2 * (needed[0] + needed[1] + any(needed[:3]) + needed[3])


OPERATOR = SqueezeExcite("squeeze_excite", Options, "str activation")
register_flop_formula(OPERATOR.forward.overloadpacket)(_forward_flops)
register_flop_formula(OPERATOR.backward.overloadpacket)(_backward_flops)
