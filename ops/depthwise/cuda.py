"""The three passes on our CUDA kernels."""

from math import prod

import torch
from torch import Tensor

from ..runtime import gpu as runtime
from ..runtime.plan import Gpu, Launch
from .geometry import Geometry
from .plans import choice, direct
from .plans.variants import sum_type

_MOST_INDICES = 2**31 - 2**20  # kernels count in 32 bits, and overshoot by up to a block


def obstacle(geometry: Geometry, dtype: torch.dtype, device: torch.device) -> str | None:
    """Why the kernels cannot run."""
    if geometry.batch * max(prod(geometry.size), prod(geometry.out_size)) > _MOST_INDICES:
        return f"one channel of the whole batch may have at most {_MOST_INDICES:,} elements"
    if prod(geometry.weight_shape) > _MOST_INDICES:
        return f"the weight may have at most {_MOST_INDICES:,} elements"
    return runtime.obstacle(device)


def preferred(geometry: Geometry, dtype: torch.dtype, device: torch.device) -> bool:
    """Whether the kernels are faster than PyTorch."""
    return True


def forward(input: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, gpu: Gpu | None = None) -> Tensor:
    gpu = gpu or runtime.gpu_for(input.device)
    output = gpu.empty(geometry.output_shape, input.dtype, geometry.channels_last)
    gpu.launch(choice.forward(geometry, input.dtype, gpu.card), input, weight, bias, output)
    return output


def input_gradient(grad_output: Tensor, weight: Tensor, geometry: Geometry, gpu: Gpu | None = None) -> Tensor:
    gpu = gpu or runtime.gpu_for(weight.device)
    grad_input = gpu.empty(geometry.input_shape, weight.dtype, geometry.channels_last)
    gpu.launch(choice.input_gradient(geometry, weight.dtype, gpu.card), grad_output, weight, None, grad_input)
    return grad_input


def weight_gradient(input: Tensor, grad_output: Tensor, geometry: Geometry, gpu: Gpu | None = None) -> Tensor:
    gpu = gpu or runtime.gpu_for(input.device)
    grad_weight = gpu.empty(geometry.weight_shape, input.dtype)
    launch_in_shares(gpu, choice.weight_gradient(geometry, input.dtype, gpu.card), input, grad_output, grad_weight)
    return grad_weight


def launch_in_shares(gpu: Gpu, launch: Launch, input: Tensor, grad_output: Tensor, grad_weight: Tensor) -> None:
    """Runs a weight-gradient kernel, and adds up its shares if it has several."""
    count, totals = launch.grid[1], grad_weight.numel()
    shares = gpu.empty((count, totals), sum_type(input.dtype)) if count > 1 else None
    gpu.launch(launch, input, grad_output, grad_weight, shares)
    if shares is not None:
        gpu.launch(direct.sum_shares(totals, count, input.dtype), shares, grad_weight)
