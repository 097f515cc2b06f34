"""Parallel depthwise convolutions of one input, each with its BatchNorm: `activation(sum of norm(conv(input)))`.

The operands are the input, and then for all branches the kernels, weights, biases, running means, running variances
and batch counts. Kernels have odd sizes and keep the map's size. Each convolution's result is rounded to `dtype`.
"""

from collections.abc import Sequence
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from .. import layout
from ..binding import Operands
from ..depthwise import cuda as depthwise
from ..depthwise.definition import depthwise_conv
from ..depthwise.geometry import Geometry
from ..layout import Sizes
from ..runtime.plan import Gpu
from . import arguments, batch, definition, plans
from .cuda import Maps, problem_of
from .operator import Form, FusedOperator, Passes, is_channels_last, packed, unpacked


class Options(NamedTuple):
    """As `batch.Options`. Here `dtype` is also what the convolutions compute in."""

    training: bool
    momentum: float | None
    eps: float
    activation: str
    dtype: torch.dtype
    channels_last: bool
    dilations: Sizes  # of each branch in turn, for each axis


def prefers_planar(shape: Sizes) -> bool:
    """The convolutions are faster on contiguous maps. The norms' kernels change the layout quickly if those align."""
    return not prod(shape[2:]) % 4


class Branches(FusedOperator):
    def mismatch(self, operands: Operands, options: Options) -> str | None:
        input, branches = operands[0], _by_branch(operands)
        if input.dim() not in (4, 5) or 0 in input.shape[1:]:
            return f"input must have shape (N, C, H, W) or (N, C, T, H, W), got {tuple(input.shape)}"
        if not branches or len(options.dilations) != len(branches) * (input.dim() - 2) or min(options.dilations) < 1:
            return "there must be at least one branch, and a positive dilation for each of its axes"
        for kernel, weight, bias, *running in branches:
            if kernel.dim() != input.dim() or any(length % 2 == 0 for length in kernel.shape[2:]):
                return f"a kernel must have the input's {input.dim()} axes and odd sizes, got {tuple(kernel.shape)}"
            if mismatch := (
                arguments.operand_mismatch(input, (input.shape[1], 1, *kernel.shape[2:]), (("a kernel", kernel),))
                or arguments.operand_mismatch(input, input.shape[1:2], (("weight", weight), ("bias", bias)))
                or batch.statistics_mismatch(input, input.shape, running, options.training, options.momentum)
            ):
                return mismatch
            if not options.training and running[0] is None:
                return "outside training, each branch needs running_mean and running_var"
        return arguments.input_mismatch(input, 4, options.eps, options.activation)

    def unsupported_reason(self, operands: Operands, options: Options) -> str | None:
        count = len(operands) // 6
        if count > plans.MOST_BRANCHES:
            return f"the kernels take at most {plans.MOST_BRANCHES} branches"
        for kernel, dilation in zip(operands[1 : 1 + count], _dilations(operands, options), strict=True):
            if kernel.dtype not in (options.dtype, torch.float32):
                return f"a kernel must be in float32 or {options.dtype}"
            if kernel.numel() > plans.MOST_ROWS or max(dilation) * prod(kernel.shape[2:]) > plans.MOST_ROWS // 2:
                return "a kernel is too large"
        vectors = operands[1 + count : 1 + 5 * count]
        if arguments.parameter_dtype(vectors) not in (options.dtype, torch.float32):
            return f"parameters must be in float32 or {options.dtype}"
        return arguments.maps_unsupported_reason(operands[0], options.dtype, vectors)

    def definition(self, operands: Operands, options: Options) -> Tensor:
        input, total = operands[0].to(options.dtype), None
        for branch, dilation in zip(_by_branch(operands), _dilations(operands, options), strict=True):
            kernel, weight, bias, *running = branch
            x = depthwise_conv(input, kernel.to(options.dtype), None, (1,) * len(dilation), None, dilation)
            x = definition.batch_norm(x, weight, bias, running, *options[:3])
            total = x if total is None else total + x
        assert total is not None
        return batch.in_form(definition.ACTIVATIONS[options.activation](total), self.results(operands, options)[0])

    def results(self, operands: Operands, options: Options) -> list[Form]:
        """The extras are the moments, each convolution's result, and the input as they read it unless it is so."""
        input, count = operands[0], len(operands) // 6
        inner = Form(input.shape, options.dtype, is_channels_last(input) and not prefers_planar(input.shape))
        converts = inner.dtype != input.dtype or inner.channels_last != is_channels_last(input)
        moments = Form((2 * count * input.shape[1] + 1,), torch.float32)
        return [inner._replace(channels_last=options.channels_last), moments, *[inner] * (count + converts)]

    def gradient_form(self, operands: Operands, index: int, options: Options) -> Form:
        operand = operands[index]
        return Form(operand.shape, operand.dtype, index == 0 and is_channels_last(operand))

    def bind(self, operands: Operands, options: Options, gpu: Gpu) -> Passes:
        return _Passes(
            operands, options, self.gradient_form(operands, 0, options), self.results(operands, options), gpu
        )

    def for_backward(self, operands: Operands, options: Options) -> Operands:
        kept = 1 + (3 if options.training else 5) * (len(operands) // 6)
        return *operands[:kept], *(None,) * (len(operands) - kept)

    def traced(self, operands: Operands, options: Options) -> Tensor:
        if not options.training:
            return super().traced(operands, options)
        output, moments, *_ = self.forward(*packed(self.for_backward(operands, options)), *options)
        for index, branch in enumerate(_by_branch(operands)):
            own = moments[2 * index * output.shape[1] :]
            batch.move_statistics(branch[3:], own, output.shape, options.momentum, options.eps)
        return output


class _Passes(Passes):
    def __init__(self, operands: Operands, options: Options, input: Form, results: list[Form], gpu: Gpu) -> None:
        self._count = count = len(operands) // 6
        self._input, (output, _, self._inner, *_), self._gpu = input, results, gpu
        self._input_format = layout.memory_format(len(input.shape), input.channels_last)
        self._converter = self._adder(input, self._inner, 1) if len(results) > 2 + count else None
        problem = problem_of(
            *(self._inner, output, arguments.parameter_dtype(operands[1 + count : 1 + 5 * count])),
            source=plans.SPLITS if options.training else plans.RUNNING,
            branches=count,
            activation=options.activation,
            eps=options.eps,
            momentum=-1.0 if options.momentum is None else options.momentum,
        )
        self._maps = Maps(problem, self._inner, output, gpu)
        self._convolutions = [
            depthwise.Passes(_geometry(self._inner, kernel.shape[2:], dilation), options.dtype, kernel.dtype, gpu)
            for kernel, dilation in zip(operands[1 : 1 + count], _dilations(operands, options), strict=True)
        ]

    def compile_ahead(self, needed: Sequence[bool]) -> None:
        for convolution, kernel_needed in zip(self._convolutions, needed[1:], strict=False):
            convolution.compile_ahead(True, needed[0], kernel_needed)
        self._maps.compile_ahead()

    def forward(self, operands: Operands) -> tuple[Tensor, ...]:
        count, input = self._count, layout.dense(operands[0], self._input_format)
        converted = () if self._converter is None else (self._converter.add((input,)),)
        input = converted[0] if converted else input
        pairs = zip(self._convolutions, operands[1 : 1 + count], strict=True)
        results = [convolution.forward(input, kernel.contiguous(), None) for convolution, kernel in pairs]
        leading = *results, None, None, None, *operands[1 + count : 1 + 3 * count]
        return *self._maps.normalise(leading, operands[1 + 3 * count :]), *results, *converted

    def backward(self, grad_output: Tensor, operands: Operands, extras: Operands, needed: Sequence[bool]) -> list:
        count, maps = self._count, self._maps
        *results, input = (layout.dense(each, maps.input_format) for each in (*extras[1:], operands[0])[: count + 1])
        leading = *results, None, None, None, *operands[1 + count : 1 + 3 * count]
        wanted = [needed[0] or need for need in needed[1 : 1 + count]]
        wanted += [False, False, False, *needed[1 + count : 1 + 3 * count]]
        gradients = maps.differentiate(leading, extras[0], layout.dense(grad_output, maps.output_format), wanted)
        of_input, of_kernels = [], []
        for index, convolution in enumerate(self._convolutions):
            gradient, gradients[index] = gradients[index], None  # frees each once it is used
            of_kernels.append(convolution.weight_gradient(input, gradient) if needed[1 + index] else None)
            if needed[0]:
                of_input.append(convolution.input_gradient(gradient, operands[1 + index].contiguous()))
        grad_input = self._gradient_adder.add(of_input) if needed[0] else None
        return [grad_input, *of_kernels, *gradients[count + 3 :], *(None,) * (3 * count)]

    @cached_property
    def _gradient_adder(self) -> Maps:
        return self._adder(self._inner, self._input, self._count)

    def _adder(self, input: Form, output: Form, count: int) -> Maps:
        return Maps(problem_of(input, output, torch.float32, plans.RUNNING, branches=count), input, output, self._gpu)


def _by_branch(operands: Operands) -> list[Operands]:
    count = len(operands) // 6
    return [operands[1 + index :: count] for index in range(count)]


def _dilations(operands: Operands, options: Options) -> list[Sizes]:
    axes = operands[0].dim() - 2
    return [tuple(options.dilations[start : start + axes]) for start in range(0, len(options.dilations), axes)]


def _geometry(maps: Form, kernel: Sizes, dilation: Sizes) -> Geometry:
    count, channels, *rest = maps.shape
    size, stride = tuple(rest), (1,) * len(rest)
    padding = tuple(step * (taps // 2) for step, taps in zip(dilation, kernel, strict=True))
    return Geometry(count, channels, 1, size, size, tuple(kernel), stride, padding, dilation, maps.channels_last)


def _flops(shapes: list[Sizes], present: list[bool], passes: Sequence[int]) -> int:
    input, *kernels = unpacked(shapes, present)[: 1 + len(present) // 6]
    return 2 * prod(input) * sum(prod(kernel[2:]) * count for kernel, count in zip(kernels, passes, strict=False))


def _forward_flops(shapes: list[Sizes], present: list[bool], *_: Any, **__: Any) -> int:
    return _flops(shapes, present, [1] * len(present))


def _backward_flops(*arguments: Any, **_: Any) -> int:
    needed, shapes, present = arguments[2:5]
    return _flops(shapes, present, [needed[0] + need for need in needed[1:]])


OPERATOR = Branches("depthwise_branches", Options, f"{batch.SCHEMA}, int[] dilations")
register_flop_formula(OPERATOR.forward.overloadpacket)(_forward_flops)
register_flop_formula(OPERATOR.backward.overloadpacket)(_backward_flops)
