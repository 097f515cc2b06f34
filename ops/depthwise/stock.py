"""The backends `torch` and `cudnn` under `torch.compile`, as ATen's operators: a comparison holds nothing of ours."""

from typing import Any

import torch
from torch import Tensor

from .. import backends, layout, modes, torch_internals
from ..checks import check_alike
from . import arguments, aten, cudnn, definition
from .geometry import Geometry


def compiled(input: Tensor, weight: Tensor, bias: Tensor | None, window: tuple, backend: str) -> Tensor | None:
    """The output, or `None` if the registered operator is to run."""
    if backend in backends.WITH_OUR_KERNELS or not torch.compiler.is_compiling() or torch_internals.is_exporting():
        return None
    absence = _cudnn_absence(input.device)
    if (backend == "torch" or absence) and backends.compiles_definition(backend, "depthwise convolution", absence):
        return definition.for_window(window)(input, weight, bias, *window)
    input, weight, bias = modes.autocast_if_enabled(input, weight, bias)  # type: ignore[arg-type]
    check_alike("input", input, "weight", weight)
    check_alike("input", input, "bias", bias)
    _check_cudnn_runs(input.dim(), input.dtype, input.device)
    backends.note_definition(on_cudnn=True)
    if arguments.is_transposed(window):  # ATen gives these to cuDNN by itself
        return definition.depthwise_conv_transpose(input, weight, bias, *window)
    stride, padding, dilation = window
    channels_last = layout.is_channels_last(input.shape, input.stride())
    geometry = arguments.checked_geometry(
        input.shape, weight.shape, None, stride, arguments.as_argument(padding), dilation, channels_last
    )
    output = _OnCudnn.apply(input, weight, geometry)
    return output if bias is None else output + bias.view(-1, *(1,) * len(stride))


@torch_internals.run_while_tracing
def _cudnn_absence(device: torch.device) -> str:
    return cudnn.absence(device) or ""


@torch_internals.run_while_tracing
def _check_cudnn_runs(rank: int, dtype: torch.dtype, device: torch.device) -> None:
    """Traced tensors cannot be asked, so small ones are: ATen avoids some releases of cuDNN by rank and dtype."""
    shape, weight_shape = (1, 8, *[3] * (rank - 2)), (8, 1, *[3] * (rank - 2))
    geometry = arguments.checked_geometry(shape, weight_shape, None, 1, 1, 1, False)
    grad_output, weight = (torch.empty(each, dtype=dtype, device=device) for each in (shape, weight_shape))
    cudnn.transposed(grad_output, weight, geometry)


class _OnCudnn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
        ctx.geometry = geometry
        ctx.save_for_backward(input, weight)
        return cudnn.forward(input, weight, None, geometry)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple:
        input, weight = ctx.saved_tensors
        # The compiler drops a gradient that nothing reads.
        grad_input = aten.crop(torch.convolution(*cudnn.transposed(grad_output, weight, ctx.geometry)), ctx.geometry)
        return grad_input, cudnn.weight_gradient(input, grad_output, ctx.geometry), None
