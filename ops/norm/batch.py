"""BatchNorm with its epilogue: `activation(keep * layer_scale * norm(input) + residual)`.

The operands are input, residual, keep, layer scale, weight, bias, running mean, running variance and batch count.
Outside training and without running statistics nothing is normalised, which leaves the epilogue alone.
"""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from .. import layout
from ..binding import Operands
from ..runtime.plan import Gpu
from . import arguments, definition, plans
from .cuda import Maps, problem_of
from .operator import Form, FusedOperator, Passes, packed

SCHEMA = "bool training, float? momentum, float eps, str activation, ScalarType dtype, bool channels_last"


class Options(NamedTuple):
    training: bool  # whether the batch's own statistics are used
    momentum: float | None
    eps: float
    activation: str
    dtype: torch.dtype  # of the output, the residual and `keep`
    channels_last: bool  # of the output and the residual


class BatchNorm(FusedOperator):
    def mismatch(self, operands: Operands, options: Options) -> str | None:
        input, residual, keep, layer_scale, weight, bias, *running = operands
        vectors = (("layer_scale", layer_scale), ("weight", weight), ("bias", bias))
        return (
            arguments.input_mismatch(input, 2, options.eps, options.activation)
            or arguments.operand_mismatch(input, input.shape, (("residual", residual),))
            or arguments.operand_mismatch(input, input.shape[:1], (("keep", keep),))
            or arguments.operand_mismatch(input, input.shape[1:2], vectors)
            or statistics_mismatch(input, input.shape, running, options.training, options.momentum)
        )

    def unsupported_reason(self, operands: Operands, options: Options) -> str | None:
        for operand in operands[1:3]:
            if operand is not None and operand.dtype != options.dtype:
                return "the residual and keep must have the output's dtype"
        return arguments.maps_unsupported_reason(operands[0], options.dtype, operands[3:8])

    def definition(self, operands: Operands, options: Options) -> Tensor:
        input, residual, keep, layer_scale, weight, bias, *running = operands
        x = definition.batch_norm(input, weight, bias, running, options.training, options.momentum, options.eps)
        x = definition.epilogue(x, options.activation, residual, keep, layer_scale)
        return in_form(x, self.results(operands, options)[0])

    def results(self, operands: Operands, options: Options) -> list[Form]:
        input = operands[0]
        return [Form(input.shape, options.dtype, options.channels_last), Form((2 * input.shape[1] + 1,), torch.float32)]

    def gradient_form(self, operands: Operands, index: int, options: Options) -> Form:
        return self.results(operands, options)[0] if index == 1 else super().gradient_form(operands, index, options)

    def bind(self, operands: Operands, options: Options, gpu: Gpu) -> Passes:
        return BatchPasses(self.maps(operands, options, gpu))

    def maps(self, operands: Operands, options: Options, gpu: Gpu) -> Maps:
        input, output = self.gradient_form(operands, 0, options), self.results(operands, options)[0]
        problem = problem_of(
            *(input, output, arguments.parameter_dtype(operands[3:8])),
            source=plans.SPLITS if options.training else plans.RUNNING,
            activation=options.activation,
            has_residual=operands[1] is not None,
            eps=options.eps if options.training or operands[6] is not None else 0.0,
            momentum=-1.0 if options.momentum is None else options.momentum,
        )
        return Maps(problem, input, output, gpu)

    def for_backward(self, operands: Operands, options: Options) -> Operands:
        input, residual, *rest = operands[:6] if options.training else operands[:8]
        return input, None if options.activation == "none" else residual, *rest, *(None,) * (7 - len(rest))

    def summand(self, operands: Operands, options: Options) -> int | None:
        return 1 if operands[1] is not None and options.activation == "none" else None

    def traced(self, operands: Operands, options: Options) -> Tensor:
        if not options.training:
            return super().traced(operands, options)
        # An operator that changes its operands cannot be differentiated.
        output, moments = self.forward(*packed((*operands[:6], None, None, None)), *options)
        move_statistics(operands[6:], moments, output.shape, options.momentum, options.eps)
        return output


class BatchPasses(Passes):
    def __init__(self, maps: Maps) -> None:
        self.maps = maps

    def compile_ahead(self, needed: Sequence[bool]) -> None:
        self.maps.compile_ahead()

    def forward(self, operands: Operands) -> tuple[Tensor, ...]:
        return self.maps.normalise(self.leading(operands), operands[6:])

    def backward(self, grad_output: Tensor, operands: Operands, extras: Operands, needed: Sequence[bool]) -> list:
        grad_output = layout.dense(grad_output, self.maps.output_format)
        return [*self.maps.differentiate(self.leading(operands), extras[0], grad_output, needed), None, None, None]

    def leading(self, operands: Operands) -> Operands:
        input, residual, keep = operands[:3]
        return (
            layout.dense(input, self.maps.input_format),
            None if residual is None else layout.dense(residual, self.maps.output_format),
            None if keep is None else keep.contiguous(),
            *operands[3:6],
        )


def statistics_mismatch(
    input: Tensor, shape: Sequence[int], running: Operands, training: bool, momentum: float | None
) -> str | None:
    """`shape` is that of the maps to be normalised."""
    mean, variance, batches = running
    if (mean is None) != (variance is None):
        return "running_mean and running_var must be given together"
    if training and shape[0] * prod(shape[2:]) == 1:
        return f"training needs more than one value per channel, got an input of shape {tuple(shape)}"
    if batches is not None and (batches.dtype != torch.int64 or batches.dim() or batches.device != input.device):
        return f"num_batches_tracked must be one int64 value on {input.device}"
    if momentum is None and training and mean is not None and batches is None:
        return "momentum=None needs num_batches_tracked"
    if momentum is not None and momentum < 0:
        return f"momentum must not be negative, got {momentum}"
    return arguments.operand_mismatch(input, (shape[1],), (("running_mean", mean), ("running_var", variance)))


def move_statistics(
    running: Operands, moments: Tensor, shape: Sequence[int], momentum: float | None, eps: float
) -> None:
    """What the kernels do in eager mode. `moments` starts with the means and the inverse deviations."""
    mean, variance, batches = running
    channels, count = shape[1], shape[0] * prod(shape[2:])
    if batches is not None:
        batches.add_(1)
    if mean is not None and count:
        weight = 1 / batches if momentum is None else momentum
        unbiased = (moments[channels : 2 * channels] ** -2 - eps).clamp(min=0) * (count / (count - 1))
        mean.copy_(mean + weight * (moments[:channels] - mean))
        variance.copy_(variance + weight * (unbiased - variance))


def in_form(x: Tensor, form: Form) -> Tensor:
    return x.to(form.dtype).contiguous(memory_format=layout.memory_format(x.dim(), form.channels_last))


OPERATOR = BatchNorm("batch_norm", Options, SCHEMA)
