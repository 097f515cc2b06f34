"""Fused normalisations that together take every path of the CUDA kernels."""

from typing import NamedTuple
from unittest import mock

import torch
from emulator import GPUS
from torch import bfloat16, float16, float32
from widekernel.ops import layout
from widekernel.ops.norm import batch, branches, cuda, excitation, per_pixel, per_sample
from widekernel.ops.norm.operator import Form
from widekernel.ops.runtime.plan import GpuProperties

from .dry_run import RecordingGpu

EPS = 1e-3
ONE = GpuProperties(90, 1, GPUS[90].shared_bytes)  # here a thread takes many tiles, as it would of a large batch
OPERATORS = {
    "batch": batch.OPERATOR,
    "branches": branches.OPERATOR,
    "layer": per_pixel.OPERATOR,
    "group": per_sample.GROUP_NORM,
    "response": per_sample.GLOBAL_RESPONSE_NORM,
    "excitation": excitation.OPERATOR,
}


class Trial(NamedTuple):
    name: str
    kind: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    activation: str = "none"
    layouts: str = "LL"  # of input and output: channels-last or contiguous
    extras: str = ""  # any of: residual keep scale plain (no weight or bias) untracked eval
    output_dtype: torch.dtype | None = None
    parameter_dtype: torch.dtype = float32
    momentum: float | None = 0.3
    groups: int = 1  # or hidden units
    kernels: tuple = ()  # each branch's height, width and dilation
    properties: GpuProperties = GPUS[90]

    def __str__(self):
        return f"{self.kind}-{self.name}-{str(self.dtype).removeprefix('torch.')}".replace(" ", "_")

    @property
    def operator(self):
        return OPERATORS[self.kind]

    def options(self, dtype=None):
        dtype = dtype or self.output_dtype or self.dtype
        if self.kind == "layer":
            return per_pixel.Options(EPS, dtype)
        if self.kind == "excitation":
            return excitation.Options(self.activation)
        if self.kind in ("group", "response"):
            return per_sample.Options(self.groups, EPS, self.activation, dtype, self._is_last(1))
        settings = ("eval" not in self.extras, self.momentum, EPS, self.activation, dtype, self._is_last(1))
        if self.kind == "batch":
            return batch.Options(*settings)
        return branches.Options(*settings, tuple(step for *_, step in self.kernels for _ in self.shape[2:]))

    def tensors(self, device="cpu"):
        """The operands and the output's gradient."""
        generator, output_dtype = torch.Generator().manual_seed(0), self.output_dtype or self.dtype
        channels, count = self.shape[-1 if self.kind == "layer" else 1], len(self.kernels) or 1

        def random(*shape):
            return torch.empty(shape, device="meta") if device == "meta" else torch.randn(shape, generator=generator)

        def in_layout(tensor, side, dtype):
            return tensor.to(dtype).contiguous(memory_format=layout.memory_format(tensor.dim(), self._is_last(side)))

        def vectors(present, change=lambda x: x):
            return [change(random(channels)).to(self.parameter_dtype) if present else None for _ in range(count)]

        per_channel = (channels,) if self.kind == "layer" else (channels, *[1] * (len(self.shape) - 2))
        input = in_layout(random(*self.shape) * random(*per_channel).exp() + random(*per_channel), 0, self.dtype)
        residual, grad_output = (in_layout(random(*self.shape), 1, output_dtype) for _ in range(2))
        affine = [*vectors("plain" not in self.extras), *vectors("plain" not in self.extras)]
        tracked = "untracked" not in self.extras
        running = [*vectors(tracked), *vectors(tracked, torch.exp)]
        running += [torch.tensor(7, device=input.device) if tracked else None for _ in range(count)]
        if self.kind == "branches":
            frames = (3,) * (len(self.shape) - 4)
            kernels = [random(channels, 1, *frames, *size).to(output_dtype).float() for *size, _ in self.kernels]
            return [input.to(output_dtype).to(self.dtype), *kernels, *affine, *running], grad_output
        if self.kind == "excitation":
            shapes = (self.groups, channels), (self.groups,), (channels, self.groups), (channels,)
            layers = [(random(*shape) / shape[-1] ** 0.5).to(self.parameter_dtype) for shape in shapes]
            return [
                input,
                *(None if each.dim() == 1 and "plain" in self.extras else each for each in layers),
            ], grad_output
        if self.kind != "batch":
            return [input, *affine], grad_output
        keep = (torch.arange(self.shape[0], device=input.device) % 3 != 1).mul(1.25).to(output_dtype)
        optional = {"residual": residual, "keep": keep, "scale": vectors(True)[0]}
        return [
            input,
            *(each if name in self.extras else None for name, each in optional.items()),
            *affine,
            *running,
        ], grad_output

    def needed(self, operands):
        """The operands that have a gradient from the kernels."""
        statistics = {"batch": 3, "branches": 3 * len(self.kernels)}.get(self.kind, 0)
        left_out = {2, self.operator.summand(operands, self.options())} if self.kind == "batch" else ()
        return [
            each is not None and place < len(operands) - statistics and place not in left_out
            for place, each in enumerate(operands)
        ]

    def run(self, operands, grad_output, gpu, needed=None):
        """The output, the operands afterwards, and their gradients."""
        device, options = gpu.empty((0,), self.dtype).device, self.options()
        operands = [None if each is None else each.to(device, copy=True) for each in operands]
        passes = self.operator.bind(operands, options, gpu)
        output, *extras = passes.forward(operands)
        kept = self.operator.for_backward(operands, options)
        return output, operands, passes.backward(grad_output.to(device), kept, extras, needed or self.needed(operands))

    def exact(self, operands, grad_output):
        """The same by the definition in float64."""
        needed = self.needed(operands)
        wide = [each if each is None else (each.double() if each.dim() else each).clone() for each in operands]
        sources = [each.requires_grad_() for each, need in zip(wide, needed, strict=True) if need]
        output = self.operator.definition(wide, self.options(torch.float64))
        found = iter(torch.autograd.grad(output, sources, grad_output.double()))
        return output.detach(), wide, [next(found) if need else None for need in needed]

    def launches(self):
        gpu = RecordingGpu(self.properties)
        self.run(*self.tensors("meta"), gpu)
        return gpu.launches

    def variants(self):
        return {launch.variant for launch in self.launches()}

    def _is_last(self, side):
        return self.layouts[side] == "L" and self.kind != "layer" and len(self.shape) > 3


class SumTrial(NamedTuple):
    """The sums over all but the channels, which are a bias's gradient."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    channels_last: bool
    properties: GpuProperties = ONE

    def __str__(self):
        return f"sums-{'x'.join(map(str, self.shape))}-{str(self.dtype).removeprefix('torch.')}"

    def run(self, maps, gpu):
        with mock.patch.object(cuda, "FEWEST_SUMMED", 0):
            add_up = cuda.channel_sums(Form(*self[:3]), float32, gpu)
        return add_up(gpu.empty(*self[:3]).copy_(maps))

    def variants(self):
        gpu = RecordingGpu(self.properties)
        self.run(gpu.empty(self.shape, self.dtype), gpu)
        return {launch.variant for launch in gpu.launches}


SUMS = [SumTrial((3, 20, 31, 9), bfloat16, True), SumTrial((2, 3, 40, 30), float32, False)]
NORM = [
    Trial("more splits than parts", "batch", (3, 4, 61, 57), float32),
    Trial("few rows", "batch", (2, 8, 1, 3), float32, extras="plain untracked"),
    Trial("strips and a tail", "batch", (3, 68, 13, 17), float32, "gelu", properties=ONE),
    Trial("long splits", "batch", (5, 24, 15, 19), bfloat16, "relu", extras="residual keep", properties=ONE),
    Trial("odd channels", "batch", (4, 23, 7, 7), float16, "hardswish", extras="residual keep scale", momentum=None),
    Trial("clips", "batch", (3, 5, 4, 20, 22), bfloat16, "silu", "CC", properties=ONE),
    Trial("odd planes", "batch", (3, 3, 7, 7), float16, "relu6", "CC", "residual", parameter_dtype=float16),
    Trial("to planar", "batch", (3, 20, 6, 14), bfloat16, "relu", "LC"),
    Trial("frozen", "batch", (3, 12, 9, 5), bfloat16, "relu", extras="eval residual"),
    Trial(
        "layer scale",
        "batch",
        (4, 12, 5, 7),
        bfloat16,
        extras="eval untracked plain residual keep scale",
        output_dtype=float32,
    ),
    Trial("two", "branches", (2, 12, 6, 10), float32, "gelu", kernels=((5, 5, 1), (3, 3, 2))),
    Trial(
        "from float32",
        "branches",
        (2, 6, 6, 6),
        float32,
        output_dtype=bfloat16,
        kernels=((5, 1, 1), (1, 3, 1), (3, 3, 1)),
    ),
    Trial("six", "branches", (2, 4, 5, 7), float32, layouts="CC", extras="eval", kernels=((3, 3, 1),) * 6),
    Trial("narrow", "layer", (3, 50, 24), bfloat16, properties=ONE),
    Trial("to 16 bits", "layer", (70, 100), float32, output_dtype=float16, extras="plain"),
    Trial("several warps", "layer", (11, 1031), float16, output_dtype=float32, properties=ONE),
    Trial("groups", "group", (3, 12, 40, 30), float32, "silu", groups=3),
    Trial("instances", "group", (2, 3, 4, 6, 10), bfloat16, layouts="CC", groups=3, output_dtype=float32),
    Trial("to channels-last", "group", (2, 8, 3, 5, 7), float16, layouts="CL", groups=8),
    Trial("wide", "response", (3, 68, 6, 7), float32, properties=ONE),
    Trial("gates", "excitation", (3, 140, 9, 5), float32, groups=35),
    Trial("gated clips", "excitation", (2, 5, 4, 20, 22), bfloat16, "silu", "CC", "plain", groups=9),
]
