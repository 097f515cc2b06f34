"""Fused normalisations that together take every path of the CUDA kernels."""

from typing import NamedTuple

import torch
from emulator import GPUS
from torch import bfloat16, float16, float32
from widekernel.ops.norm import cuda, plans
from widekernel.ops.norm.definition import Operands
from widekernel.ops.runtime.plan import GpuProperties

EPS, MOMENTUM = 1e-3, 0.3
ONE = GpuProperties(90, 1, GPUS[90].shared_bytes)  # here a thread takes many rows, as it would of a large batch


class Trial(NamedTuple):
    name: str
    shape: tuple[int, int, int, int]
    dtype: torch.dtype
    activation: str = "none"
    residual: bool = False
    drops: bool = False
    properties: GpuProperties = GPUS[90]

    def __str__(self):
        return f"{self.name}-{str(self.dtype).removeprefix('torch.')}".replace(" ", "_")

    @property
    def problem(self):
        batch, channels, height, width = self.shape
        return plans.Problem(self.dtype, batch, height * width, channels, self.activation, self.residual, EPS, MOMENTUM)

    def tensors(self):
        """The operands and the output's gradient."""
        generator = torch.Generator().manual_seed(0)
        input, residual, grad_output = (
            torch.randn(self.shape, generator=generator).to(memory_format=torch.channels_last) for _ in range(3)
        )
        weight, bias, mean, spread = torch.randn(4, self.shape[1], generator=generator)
        input = input * spread.exp()[:, None, None] + 3 * mean[:, None, None]
        keep = (torch.arange(self.shape[0]) % 3 != 1).mul(1.25).view(-1, 1, 1, 1)
        optional = (residual.to(self.dtype) if self.residual else None, keep.to(self.dtype) if self.drops else None)
        return Operands(input.to(self.dtype), *optional, weight, bias), grad_output.to(self.dtype)

    def running(self):
        channels = self.shape[1]
        return torch.linspace(-1, 1, channels), torch.linspace(0.5, 2, channels), torch.tensor(7)

    def run(self, operands, grad_output, gpu):
        """The output, the running statistics and each operand's gradient. Takes and gives CPU tensors."""
        device = gpu.empty((0,), self.dtype).device
        operands = Operands(*(None if tensor is None else tensor.to(device) for tensor in operands))
        running = [tensor.to(device) for tensor in self.running()]
        output, moments = cuda.forward(operands, running, self.problem, gpu)
        gradients = cuda.backward(operands, moments, grad_output.to(device), self.problem, gpu)
        return [None if tensor is None else tensor.cpu() for tensor in (output, *running, *gradients)]

    def variants(self):
        return {launch.variant for launch in plans.choose(self.problem, self.properties)[1:]}


NORM = [
    Trial("more splits than slots", (3, 4, 41, 37), float32),
    Trial("few rows", (2, 8, 1, 3), float32),
    Trial("a strip and a tail", (3, 68, 13, 17), float32, "gelu", properties=ONE),
    Trial("long splits", (5, 12, 15, 19), bfloat16, "relu", residual=True, drops=True, properties=ONE),
    Trial("stochastic depth", (4, 128, 7, 7), float16, residual=True, drops=True),
]
