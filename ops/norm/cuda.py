"""The two passes on our CUDA kernels. Maps are dense, channels-last and aligned; parameters and statistics are fp32."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..runtime.plan import Gpu
from . import plans
from .definition import Operands


def forward(operands: Operands, running: Sequence[Tensor], problem: plans.Problem, gpu: Gpu) -> tuple[Tensor, Tensor]:
    """The output, and the moments for `backward`. Updates `running`: the mean, the variance and the batch count."""
    plan, input = plans.choose(problem, gpu.properties), operands.input
    splits = gpu.empty((plan.splits, 2, problem.channels), torch.float32)
    gpu.launch(plan.statistics, input, splits)
    moments = gpu.empty((2, problem.channels), torch.float32)
    output = gpu.empty(input.shape, input.dtype, channels_last=True)
    gpu.launch(plan.forward, *operands, splits, *running, moments, output)
    return output, moments


def backward(
    operands: Operands, moments: Tensor, grad_output: Tensor, problem: plans.Problem, gpu: Gpu
) -> tuple[Tensor | None, ...]:
    """A gradient for each operand."""
    plan, input = plans.choose(problem, gpu.properties), operands.input
    splits = gpu.empty((plan.splits, 2, problem.channels), torch.float32)
    gpu.launch(plan.gradient_sums, *operands, moments, grad_output, splits)
    grad_input = gpu.empty(input.shape, input.dtype, channels_last=True)
    grad_residual = grad_output if problem.has_residual else None
    if problem.backward_reads_residual:
        grad_residual = gpu.empty(input.shape, input.dtype, channels_last=True)
    grad_weight, grad_bias = (gpu.empty((problem.channels,), torch.float32) for _ in range(2))
    gpu.launch(
        plan.backward, *operands, moments, grad_output, splits, grad_input, grad_residual, grad_weight, grad_bias
    )
    return grad_input, grad_residual, None, grad_weight, grad_bias
