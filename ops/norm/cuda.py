"""The launches of kernels/tiles.cuh for one problem. Maps are dense in its layouts, aligned, and not empty."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import layout
from ..binding import Operands
from ..runtime.plan import Gpu
from . import plans
from .operator import DTYPES, Form
from .plans import Problem

FEWEST_SUMMED = 2**20  # below this, one launch of PyTorch's sum is sooner done than two of ours


def problem_of(input: Form, output: Form, parameter_dtype: torch.dtype, source: int, **rest: Any) -> Problem:
    batch, channels, *size = input.shape
    planar_input, planar_output = (not form.channels_last and prod(size) > 1 for form in (input, output))
    dtypes = input.dtype, output.dtype, parameter_dtype
    return Problem(*dtypes, batch, channels, prod(size), planar_input, planar_output, source, **rest)


class Step(NamedTuple):
    """A first kernel, which writes records."""

    launch: Callable[..., None]
    new_records: Callable[[], Tensor]
    records: int


class Maps:
    """`leading` is what the kernels take first: the inputs, residual, keep, layer scale, weights and biases."""

    def __init__(self, problem: Problem, input: Form, output: Form, gpu: Gpu) -> None:
        self.problem, self.gpu = problem, gpu
        self.input_format = layout.memory_format(len(input.shape), input.channels_last)
        self.output_format = layout.memory_format(len(output.shape), output.channels_last)
        self.new_input, self.new_output = gpu.allocator(*input), gpu.allocator(*output)
        self.new_vector = gpu.allocator((problem.channels,), problem.parameter_dtype)
        self.new_moments = gpu.allocator((2 * problem.branches * problem.channels + 1,), torch.float32)
        self.absent = (None,) * problem.branches

    @cached_property
    def statistics(self) -> Step:
        return self._step(plans.statistics, 2 * self.problem.branches * self.problem.channels + 1)

    @cached_property
    def gradient_sums(self) -> Step:
        return self._step(plans.gradient_sums, (1 + self.problem.branches) * self.problem.channels)

    @cached_property
    def forward(self) -> Callable[..., None]:
        records = self.statistics.records if self.problem.source == plans.SPLITS else 0
        return self.gpu.bind(plans.forward(self.problem, self.gpu.properties, records))

    @cached_property
    def backward(self) -> Callable[..., None]:
        return self.gpu.bind(plans.backward(self.problem, self.gpu.properties, self.gradient_sums.records))

    @cached_property
    def parameter_gradients(self) -> Callable[..., None]:
        return self.gpu.bind(plans.backward(self.problem, self.gpu.properties, self.gradient_sums.records, False))

    def compile_ahead(self) -> None:
        """For a call that will be differentiated."""
        problem, properties = self.problem, self.gpu.properties
        launches = [plans.forward(problem, properties, 0), plans.gradient_sums(problem, properties).launch]
        self.gpu.compile_ahead(*launches, plans.backward(problem, properties, 0))

    def record_statistics(self, inputs: Operands, batches: Operands) -> Tensor:
        launch, new_records, _ = self.statistics
        records = new_records()
        launch(*inputs, *batches, records)
        return records

    def normalise(self, leading: Operands, running: Operands) -> tuple[Tensor, Tensor]:
        """The output, and the moments for `differentiate`. `running` is the means, variances and batch counts."""
        branches, records = self.problem.branches, None
        if self.problem.source == plans.SPLITS:
            records = self.record_statistics(leading[:branches], running[2 * branches :])
        output, moments = self.new_output(), self.new_moments()
        self.forward(*leading, *running, records, moments, output)
        return output, moments

    def add(self, inputs: Operands) -> Tensor:
        """With running statistics but none given, the forward kernel only adds, and changes the dtype and layout."""
        output = self.new_output()
        self.forward(*inputs, None, None, None, *self.absent * 5, None, None, output)
        return output

    def differentiate(self, leading: Operands, moments: Tensor, grad_output: Tensor, needed: Sequence[bool]) -> list:
        """A gradient for each of `leading`."""
        branches = self.problem.branches
        of_maps = self.new_map_gradients(leading, needed)
        of_vectors = [self.new_vector() if need else None for need in needed[branches + 2 : 3 * branches + 3]]
        is_fixed = self.problem.source == plans.RUNNING
        launch, new_records, _ = self.gradient_sums
        records = new_records()
        launch(*leading, moments, grad_output, records, *of_maps)
        if not is_fixed and any(needed[: branches + 1]):
            self.backward(*leading, moments, grad_output, records, *of_maps, *of_vectors)
        elif any(needed[branches + 2 : 3 * branches + 3]):
            self.parameter_gradients(*leading, moments, grad_output, records, *of_maps, *of_vectors)
        return [*of_maps, None, *of_vectors]

    def new_map_gradients(self, leading: Operands, needed: Sequence[bool]) -> list:
        """Of the inputs, and of the residual if the gradients depend on it."""
        branches = self.problem.branches
        gradients = [self.new_input() if need else None for need in needed[:branches]]
        return [*gradients, self.new_output() if needed[branches] and leading[branches] is not None else None]

    def _step(self, choose: Callable[..., plans.Plan], record_size: int) -> Step:
        launch, count = choose(self.problem, self.gpu.properties)
        return Step(self.gpu.bind(launch), self.gpu.allocator((count, record_size), torch.float32), count)


class TableMaps(Maps):
    """For coefficients that belong to one sample. See kernels/tables.cuh."""

    def __init__(self, problem: Problem, input: Form, output: Form, gpu: Gpu) -> None:
        super().__init__(problem, input, output, gpu)
        self.new_table = gpu.allocator((problem.batch, 4, problem.channels), torch.float32)
        self.new_pairs = gpu.allocator((problem.batch, 2, problem.channels), torch.float32)

    def apply(self, input: Tensor, table: Tensor) -> Tensor:
        output = self.new_output()
        self.forward(input, *(None,) * 8, table, None, output)
        return output

    def input_gradient(
        self, input: Tensor, table: Tensor, grad_output: Tensor, find_slopes: Callable[..., None], needed: bool
    ) -> Tensor | None:
        """Calls `find_slopes(records, slopes)` between the two kernels, even if the gradient is not `needed`."""
        leading = layout.dense(input, self.input_format), *(None,) * 5, table
        grad_output = layout.dense(grad_output, self.output_format)
        launch, new_records, _ = self.gradient_sums
        records, slopes = new_records(), self.new_pairs()
        launch(*leading, grad_output, records, None, None)
        find_slopes(records, slopes)
        if not needed:
            return None
        self.backward(*leading, grad_output, slopes, grad_input := self.new_input(), *(None,) * 4)
        return grad_input


def channel_sums(form: Form, dtype: torch.dtype, gpu: Gpu) -> Callable[[Tensor], Tensor]:
    """A bias's gradient, in `dtype`, from that of maps in `form`. PyTorch's sum takes several times as long."""
    batch, channels, *size = form.shape
    is_small = prod(form.shape) < FEWEST_SUMMED
    if is_small or form.dtype not in DTYPES or batch * max(channels, prod(size)) > plans.MOST_ROWS:
        return partial(torch.sum, dim=(0, *range(2, len(form.shape))), dtype=dtype)
    plan = plans.channel_sums(problem_of(form, form, torch.float32, plans.SPLITS), gpu.properties)
    launch, new_terms = gpu.bind(plan.launch), gpu.allocator((plan.records, 2, channels), torch.float32)
    add_up = TermSums(plan.records, channels, dtype, gpu)

    def run(maps: Tensor) -> Tensor:
        launch(maps, terms := new_terms())
        return add_up(terms, (False, True))[1]

    return run


class TermSums:
    """Adds up `count` terms of a weight's gradient and of a bias's, as far as those are needed."""

    def __init__(self, count: int, channels: int, dtype: torch.dtype, gpu: Gpu) -> None:
        self._launch = gpu.bind(plans.sum_terms(count, channels, dtype))
        self._new_vector = gpu.allocator((channels,), dtype)

    def __call__(self, terms: Tensor | None, needed: Sequence[bool]) -> list:
        gradients = [self._new_vector() if need else None for need in needed]
        if any(needed):
            self._launch(terms, *gradients)
        return gradients
