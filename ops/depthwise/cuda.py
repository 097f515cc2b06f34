"""The three passes on our CUDA kernels."""

from math import prod

import torch
from torch import Tensor

from ... import moves
from ..runtime import gpu as runtime
from ..runtime.plan import MOST_INDICES, Gpu, Launch
from .geometry import Geometry, Sizes
from .plans import choice, helpers
from .plans.variants import sum_type


def unsupported_reason(geometry: Geometry, dtype: torch.dtype, device: torch.device) -> str | None:
    """Why the kernels cannot run."""
    if geometry.batch * max(prod(geometry.size), prod(geometry.out_size)) > MOST_INDICES:
        return f"one channel of the whole batch may have at most {MOST_INDICES:,} elements"
    if prod(geometry.weight_shape) > MOST_INDICES:
        return f"the weight may have at most {MOST_INDICES:,} elements"
    axes = zip(geometry.size, geometry.padding, geometry.kernel, geometry.dilation, geometry.stride, strict=True)
    if any(size + 2 * zeros + taps * gap + step > MOST_INDICES for size, zeros, taps, gap, step in axes):
        return f"an axis with its padding, dilated kernel and stride may span at most {MOST_INDICES:,} elements"
    return runtime.unsupported_reason(device)


def preferred(geometry: Geometry, dtype: torch.dtype, device: torch.device) -> bool:
    """Whether the kernels beat PyTorch's. On tiny inputs only the launch counts, and its kernels start sooner.

    They keep the promised accuracy only in bf16: cuDNN may use TF32, and its fp16 weight gradient can miss the bound.
    """
    pixels = geometry.batch * prod(geometry.size)
    tiny = pixels <= 128 and geometry.channels <= 128 and len(geometry.kernel) == 2 and max(geometry.kernel) <= 7
    return not (tiny and dtype == torch.bfloat16)


def forward(input: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, gpu: Gpu | None = None) -> Tensor:
    gpu = gpu or runtime.gpu_for(input.device)
    plan = choice.forward(geometry, input.dtype, gpu.properties)
    return _correlate(gpu, plan, input, weight, bias, geometry.output_shape, geometry.channels_last)


def input_gradient(grad_output: Tensor, weight: Tensor, geometry: Geometry, gpu: Gpu | None = None) -> Tensor:
    gpu = gpu or runtime.gpu_for(weight.device)
    plan = choice.input_gradient(geometry, weight.dtype, gpu.properties)
    return _correlate(gpu, plan, grad_output, weight, None, geometry.input_shape, geometry.channels_last)


def weight_gradient(input: Tensor, grad_output: Tensor, geometry: Geometry, gpu: Gpu | None = None) -> Tensor:
    gpu = gpu or runtime.gpu_for(input.device)
    launch, transposes = choice.weight_gradient(geometry, input.dtype, gpu.properties)
    if transposes:
        input, grad_output = (_transposed(gpu, tensor, channels_last=False) for tensor in (input, grad_output))
    grad_weight = gpu.empty(geometry.weight_shape, input.dtype)
    launch_in_splits(gpu, launch, input, grad_output, grad_weight)
    return grad_weight


def launch_in_splits(gpu: Gpu, launch: Launch, input: Tensor, grad_output: Tensor, grad_weight: Tensor) -> None:
    """Runs a weight-gradient kernel, and adds up its splits if it has several."""
    count, totals = launch.grid[1], grad_weight.numel()
    splits = gpu.empty((count, totals), sum_type(input.dtype)) if count > 1 else None
    gpu.launch(launch, input, grad_output, grad_weight, splits)
    if splits is not None:
        gpu.launch(helpers.sum_splits(totals, count, input.dtype), splits, grad_weight)


def _correlate(
    gpu: Gpu, plan: choice.Plan, source: Tensor, weight: Tensor, bias: Tensor | None, shape: Sizes, channels_last: bool
) -> Tensor:
    if plan.transposes:
        source = _transposed(gpu, source, channels_last=False)
    result = gpu.empty(shape, source.dtype, channels_last and not plan.transposes)
    gpu.launch(plan.launch, source, weight, bias, result)
    return _transposed(gpu, result, channels_last=True) if plan.transposes else result


def _transposed(gpu: Gpu, tensor: Tensor, channels_last: bool) -> Tensor:
    """A copy in the other memory format."""
    batch, channels, *size = tensor.shape
    rows, columns = (channels, prod(size)) if channels_last else (prod(size), channels)
    result = gpu.empty(tensor.shape, tensor.dtype, channels_last)
    gpu.launch(helpers.transpose(batch, rows, columns, tensor.dtype), tensor, result)
    return result


__getattr__ = moves.attributes_of(__name__)
