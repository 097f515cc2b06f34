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
from .cuda import Maps, TermSums, problem_of
from .operator import Form, FusedOperator, Passes, is_channels_last

_SCHEMA = "int groups, float eps, str activation, ScalarType dtype"


class Options(NamedTuple):
    groups: int
    eps: float
    activation: str
    dtype: torch.dtype  # of the output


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
        return [Form(input.shape, options.dtype, is_channels_last(input)), table]

    def bind(self, operands: Operands, options: Options, gpu: Gpu) -> Passes:
        output = self.results(operands, options)[0]
        input = output._replace(dtype=operands[0].dtype)
        dtype = arguments.parameter_dtype(operands[1:])
        problem = problem_of(input, output, dtype, plans.TABLE, activation=options.activation, eps=options.eps)
        return _Passes(Maps(problem, input, output, gpu), self.kernels, options.groups)


class GlobalResponseNorm(GroupNorm):
    kernels = "response_norm"
    fewest_axes = 3

    def normalised(self, operands: Operands, options: Options) -> Tensor:
        input, weight, bias = operands
        return definition.global_response_norm(input, weight, bias, options.eps)


class _Passes:
    def __init__(self, maps: Maps, kernels: str, groups: int) -> None:
        self._maps, problem, gpu = maps, maps.problem, maps.gpu
        self._table = gpu.bind(plans.table(f"{kernels}_table", problem, groups, maps.statistics.records))
        self._slopes = gpu.bind(plans.table(f"{kernels}_slopes", problem, groups, maps.gradient_sums.records))
        self._new_table = gpu.allocator((problem.batch, 4, problem.channels), torch.float32)
        self._new_pairs = gpu.allocator((problem.batch, 2, problem.channels), torch.float32)
        self._sum_terms = TermSums(problem.batch, problem.channels, problem.parameter_dtype, gpu)

    def forward(self, operands: Operands) -> tuple[Tensor, ...]:
        maps, (input, weight, bias) = self._maps, operands
        input = layout.dense(input, maps.input_format)
        table, output = self._new_table(), maps.new_output()
        self._table(maps.record_statistics((input,), maps.absent), weight, bias, table)
        maps.forward(input, *(None,) * 8, table, None, output)
        return output, table

    def backward(self, grad_output: Tensor, operands: Operands, extras: Operands, needed: Sequence[bool]) -> list:
        maps, (input, weight, _), (table,) = self._maps, operands, extras
        leading = layout.dense(input, maps.input_format), *(None,) * 5, table
        grad_output = layout.dense(grad_output, maps.output_format)
        launch, new_records, _ = maps.gradient_sums
        records, slopes, terms = new_records(), self._new_pairs(), self._new_pairs()
        launch(*leading, grad_output, records, None, None)
        self._slopes(records, weight, table, slopes, terms)
        grad_input = maps.new_input() if needed[0] else None
        if needed[0]:
            maps.backward(*leading, grad_output, slopes, grad_input, *(None,) * 4)
        return [grad_input, *self._sum_terms(terms, needed[1:])]


GROUP_NORM = GroupNorm("group_norm", Options, _SCHEMA)
GLOBAL_RESPONSE_NORM = GlobalResponseNorm("global_response_norm", Options, _SCHEMA)
