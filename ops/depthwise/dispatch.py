"""Settles which backend runs a depthwise convolution, and runs its passes on tensors of any strides."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import backends, layout
from ..backends import Decision
from ..runtime.gpu import gpu_for
from . import aten, cpu, cuda, cudnn
from .geometry import Geometry

_KERNELS = {"cpu": cpu, "cuda": cuda}


def decide(backend: str, geometry: Geometry, dtype: torch.dtype, device: torch.device) -> Decision:
    if backend == "cudnn":
        absence = cudnn.absence(device)
        return Decision("torch", absence, forced=True) if absence else Decision("cudnn", "it was asked for")
    geometry = geometry._replace(batch=max(1, geometry.batch))
    decision = backends.decide_without_cudnn(backend, _KERNELS, geometry, dtype, device)
    if backend != "auto" or decision.forced:
        return decision
    if _KERNELS[device.type].preferred(geometry, dtype, device):
        return Decision("custom", "our kernels can run, and the shape rule prefers them")
    return Decision("torch", "the shape rule prefers PyTorch's kernels")


class _InFloat32:
    """PyTorch's passes for half-precision tensors on the CPU, where it would round its partial sums."""

    @staticmethod
    def forward(input: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
        return aten.forward(input.float(), weight.float(), None if bias is None else bias.float(), geometry).to(
            input.dtype
        )

    @staticmethod
    def input_gradient(grad_output: Tensor, weight: Tensor, geometry: Geometry, bias: Tensor | None) -> Tensor:
        return aten.input_gradient(grad_output.float(), weight.float(), geometry, bias).to(weight.dtype)

    @staticmethod
    def weight_gradient(input: Tensor, grad_output: Tensor, geometry: Geometry) -> Tensor:
        return aten.weight_gradient(input.float(), grad_output.float(), geometry).to(input.dtype)


class _WithGeometry:
    """Passes that take the geometry with each call."""

    def __init__(self, passes: Any, geometry: Geometry) -> None:
        self.forward = partial(passes.forward, geometry=geometry)
        self.input_gradient = lambda grad_output, weight, bias: passes.input_gradient(
            grad_output, weight, geometry, bias
        )
        self.weight_gradient = partial(passes.weight_gradient, geometry=geometry)


class Convolution:
    """One geometry, dtype and device on one backend. Made once and kept, so that a pass does little but launch.

    Its passes take the weight in `self.weight_dtype`. That is the `weight_dtype` offered if they can round it
    themselves, and else `dtype`.
    """

    def __init__(
        self,
        geometry: Geometry,
        dtype: torch.dtype,
        device: torch.device,
        backend: str,
        weight_dtype: torch.dtype | None = None,
    ) -> None:
        decision = decide(backend, geometry, dtype, device)
        if decision.forced:
            backends.notify_once(f"depthwise convolution runs on backend 'torch': {decision.reason}")
        self.geometry, self.backend, self.weight_dtype = geometry, decision.backend, dtype
        self.is_plain_pytorch = False
        self.passes: Any
        if self.backend == "custom" and device.type == "cuda":
            if weight_dtype == torch.float32 and dtype.itemsize == 2:
                self.weight_dtype = weight_dtype
            self.passes = cuda.Passes(geometry, dtype, self.weight_dtype, gpu_for(device))
        elif self.backend != "torch":
            self.passes = _WithGeometry(cudnn if self.backend == "cudnn" else cpu, geometry)
        else:
            self.is_plain_pytorch = not (backend == "auto" and device.type == "cpu" and dtype.itemsize == 2)
            self.passes = _WithGeometry(aten if self.is_plain_pytorch else _InFloat32, geometry)
        self.memory_format = layout.memory_format(len(geometry.input_shape), geometry.channels_last)
        self.input_strides = layout.dense_strides(geometry.input_shape, geometry.channels_last)
        self.output_strides = layout.dense_strides(geometry.output_shape, geometry.channels_last)
        self.weight_strides = layout.dense_strides(geometry.weight_shape, False)

    def forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not self.geometry.batch:
            return input.new_empty_strided(self.geometry.output_shape, self.output_strides)
        bias = None if bias is None else bias.contiguous()
        output = self.passes.forward(layout.dense(input, self.memory_format), weight.contiguous(), bias)
        backends.note_run(self.backend)
        return layout.with_strides(output, self.output_strides, self.memory_format)

    def input_gradient(self, grad_output: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Also the forward pass of the transposed convolution, which may have a `bias`."""
        if not self.geometry.batch:
            return grad_output.new_empty_strided(self.geometry.input_shape, self.input_strides)
        grad_output = layout.dense(grad_output, self.memory_format)
        bias = None if bias is None else bias.contiguous()
        grad_input = self.passes.input_gradient(grad_output, weight.contiguous(), bias)
        backends.note_run(self.backend)
        return layout.with_strides(grad_input, self.input_strides, self.memory_format)

    def weight_gradient(self, input: Tensor, grad_output: Tensor) -> Tensor:
        if not self.geometry.batch:
            return input.new_zeros(self.geometry.weight_shape, dtype=self.weight_dtype)
        grad_weight = self.passes.weight_gradient(
            layout.dense(input, self.memory_format), layout.dense(grad_output, self.memory_format)
        )
        backends.note_run(self.backend)
        return layout.with_strides(grad_weight, self.weight_strides, torch.contiguous_format)
