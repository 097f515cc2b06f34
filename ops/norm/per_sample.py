"""GroupNorm and global response normalisation, whose coefficients belong to one sample and depend on several channels.

The operands are input, weight and bias. A small kernel between the two of each pass turns their sums into a table.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import layout
from ..binding import Operands
from ..runtime.plan import Gpu
from . import arguments, definition, plans
from .batch import in_form
from .cuda import TableMaps, TermSums, problem_of
from .operator import Form, FusedOperator, Passes, is_channels_last

_SCHEMA = "int groups, float eps, str activation, ScalarType dtype, bool channels_last"


class Options(NamedTuple):
    groups: int
    eps: float
    activation: str
    dtype: torch.dtype  # of the output
    channels_last: bool  # of the output


class GroupNorm(FusedOperator):
    kernels = "group_norm"
    fewest_axes = 2

    def mismatch(self, operands: Operands, options: Options) -> str | None:
        input, weight, bias = operands
        if mismatch := arguments.input_mismatch(input, self.fewest_axes, options.eps, options.activation):
            return mismatch
        if options.groups < 1 or input.shape[1] % options.groups:
            return f"num_groups must divide the input's {input.shape[1]} channels, got {options.groups}"
        return arguments.operand_mismatch(input, input.shape[1:2], (("weight", weight), ("bias", bias)))

    def unsupported_reason(self, operands: Operands, options: Options) -> str | None:
        return arguments.maps_unsupported_reason(operands[0], options.dtype, operands[1:])

    def definition(self, operands: Operands, options: Options) -> Tensor:
        x = definition.ACTIVATIONS[options.activation](self.normalised(operands, options))
        return in_form(x, self.results(operands, options)[0])

    def normalised(self, operands: Operands, options: Options) -> Tensor:
        input, weight, bias = operands
        return definition.group_norm(input, options.groups, weight, bias, options.eps)

    def results(self, operands: Operands, options: Options) -> list[Form]:
        input = operands[0]
        table = Form((input.shape[0], 4, input.shape[1]), torch.float32)
        return [Form(input.shape, options.dtype, options.channels_last), table]

    def bind(self, operands: Operands, options: Options, gpu: Gpu) -> Passes:
        output = self.results(operands, options)[0]
        input = Form(output.shape, operands[0].dtype, is_channels_last(operands[0]))
        dtype = arguments.parameter_dtype(operands[1:])
        problem = problem_of(input, output, dtype, plans.TABLE, activation=options.activation, eps=options.eps)
        return _Passes(TableMaps(problem, input, output, gpu), self.kernels, options.groups)


class GlobalResponseNorm(GroupNorm):
    kernels = "response_norm"
    fewest_axes = 3

    def normalised(self, operands: Operands, options: Options) -> Tensor:
        input, weight, bias = operands
        return definition.global_response_norm(input, weight, bias, options.eps)


class _Passes(Passes):
    def __init__(self, maps: TableMaps, kernels: str, groups: int) -> None:
        self._maps, problem, gpu = maps, maps.problem, maps.gpu
        self._table = gpu.bind(plans.table(f"{kernels}_table", problem, groups, maps.statistics.records))
        self._slopes = gpu.bind(plans.table(f"{kernels}_slopes", problem, groups, maps.gradient_sums.records))
        self._sum_terms = TermSums(problem.batch, problem.channels, problem.parameter_dtype, gpu)

    def compile_ahead(self, needed: Sequence[bool]) -> None:
        self._maps.compile_ahead()

    def forward(self, operands: Operands) -> tuple[Tensor, ...]:
        maps, (input, weight, bias) = self._maps, operands
        input, table = layout.dense(input, maps.input_format), maps.new_table()
        self._table(maps.record_statistics((input,), maps.absent), weight, bias, table)
        return maps.apply(input, table), table

    def backward(self, grad_output: Tensor, operands: Operands, extras: Operands, needed: Sequence[bool]) -> list:
        (input, weight, _), (table,), terms = operands, extras, self._maps.new_pairs()

        def find_slopes(records: Tensor, slopes: Tensor) -> None:
            self._slopes(records, weight, table, slopes, terms)

        grad_input = self._maps.input_gradient(input, table, grad_output, find_slopes, needed[0])
        return [grad_input, *self._sum_terms(terms, needed[1:])]


GROUP_NORM = GroupNorm("group_norm", Options, _SCHEMA)
GLOBAL_RESPONSE_NORM = GlobalResponseNorm("global_response_norm", Options, _SCHEMA)
