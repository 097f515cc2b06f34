"""Runs a BatchNorm layer on the kernels, in eager mode only: a compiler fuses PyTorch's operators by itself."""

from typing import Any

import torch
from torch import Tensor, nn

from .. import backends, layout, modes
from ..runtime import gpu as runtime
from ..runtime.plan import Gpu
from . import cuda, definition, plans
from .definition import Operands

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def gpu_of(input: Tensor) -> Gpu | None:
    return runtime.gpu_for(input.device) if input.is_cuda and not runtime.unsupported_reason(input.device) else None


def can_run(norm: Any, input: Tensor, residual: Tensor | None = None) -> bool:
    """Whether the kernels do just what this layer would. Otherwise the caller runs it, and gets its errors too."""
    if type(norm) is not nn.BatchNorm2d or not norm.training or not modes.is_eager(input) or gpu_of(input) is None:
        return False
    if input.dim() != 4 or not layout.is_channels_last(input.shape, input.stride()) or input.dtype not in _DTYPES:
        return False
    channels = input.shape[1]
    if not channels or channels % plans.COLUMNS or not 1 < input.numel() // channels <= plans.MOST_ROWS:
        return False
    if norm.momentum is None or not norm.track_running_stats or not norm.eps > 0:
        return False
    vectors: tuple[Any, ...] = (norm.weight, norm.bias, norm.running_mean, norm.running_var)
    return (
        all(_is_like(vector, (channels,), torch.float32, input.device) and vector.is_contiguous() for vector in vectors)
        and _is_like(norm.num_batches_tracked, (), torch.int64, input.device)
        and (residual is None or _is_like(residual, input.shape, input.dtype, input.device))
        and backends.requested(None) in backends.WITH_OUR_KERNELS
    )


def _is_like(tensor: Any, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> bool:
    return modes.is_unwatched(tensor) and tensor.shape == shape and tensor.dtype == dtype and tensor.device == device


def batch_norm(norm: Any, input: Tensor, activation: str, residual: Tensor | None, keep: Tensor | None) -> Tensor:
    """`activation(keep * norm(input) + residual)`, where `can_run` allows it."""
    batch, channels, height, width = input.shape
    options = (activation, residual is not None, norm.eps, norm.momentum)
    problem = plans.Problem(input.dtype, batch, height * width, channels, *options)
    running = (norm.running_mean, norm.running_var, norm.num_batches_tracked)
    residual = None if residual is None else _dense(residual)
    return _BatchNorm.apply(_dense(input), residual, keep, norm.weight, norm.bias, running, problem, gpu_of(input))


def _dense(tensor: Tensor) -> Tensor:
    return layout.dense(tensor, torch.channels_last)


class _BatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *tensors, running, ctx.problem, ctx.gpu = arguments
        operands = Operands(*tensors)
        output, moments = cuda.forward(operands, running, ctx.problem, ctx.gpu)
        if not ctx.problem.backward_reads_residual:
            operands = operands._replace(residual=None)
        ctx.save_for_backward(*operands, moments)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple:
        *tensors, moments = ctx.saved_tensors
        operands = Operands(*tensors)
        if torch.is_grad_enabled() or not modes.is_eager(grad_output):
            return *_by_definition(operands, grad_output, ctx.problem), None, None, None
        # A hook on saved tensors, such as `save_on_cpu`, may hand them back in another layout.
        residual = None if operands.residual is None else _dense(operands.residual)
        operands = operands._replace(input=_dense(operands.input), residual=residual)
        return *cuda.backward(operands, moments, _dense(grad_output), ctx.problem, ctx.gpu), None, None, None


def _by_definition(operands: Operands, grad_output: Tensor, problem: plans.Problem) -> list[Tensor | None]:
    again = torch.is_grad_enabled()
    with torch.enable_grad():
        # Through fresh views, or a residual's gradient would include what reaches it by way of the input.
        views: list[Any] = [None if tensor is None else tensor.view_as(tensor) for tensor in operands]
        output = definition.batch_norm(Operands(*views), problem.activation, problem.eps)
    wanted = {index: view for index, view in enumerate(views) if view is not None and view.requires_grad}
    found = torch.autograd.grad(output, list(wanted.values()), grad_output, create_graph=again) if wanted else ()
    gradients = list(map(dict(zip(wanted, found, strict=True)).get, range(len(views))))
    if problem.has_residual and not problem.backward_reads_residual:
        gradients[1] = grad_output
    return gradients
