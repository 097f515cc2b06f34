"""The table of depthwise convolutions that the operator, kernel and emulator tests share, and their oracle."""

import random
from typing import NamedTuple

import torch
import torch.nn.functional as F
from widekernel import ops
from widekernel.ops.depthwise.geometry import Geometry

DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


class Tensors(NamedTuple):
    input: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor | None
    grad_output: torch.Tensor


class Results(NamedTuple):
    output: torch.Tensor
    grad_input: torch.Tensor
    grad_weight: torch.Tensor
    grad_bias: torch.Tensor | None


def memory_format(rank, channels_last):
    if not channels_last or rank == 3:
        return torch.contiguous_format
    return torch.channels_last if rank == 4 else torch.channels_last_3d


class Case(NamedTuple):
    """A number stands for the same on every axis. `padding=None` is half the dilated kernel, rounded down."""

    name: str
    shape: tuple[int, ...]
    kernel: int | tuple[int, ...]
    stride: int | tuple[int, ...] = 1
    padding: int | tuple[int, ...] | str | None = None
    dilation: int | tuple[int, ...] = 1
    multiplier: int = 1
    bias: bool = True

    def per_axis(self, value):
        return value if isinstance(value, tuple) else (value,) * (len(self.shape) - 2)

    def reach(self):
        return tuple(d * (k - 1) for k, d in zip(self.per_axis(self.kernel), self.per_axis(self.dilation), strict=True))

    def options(self):
        """The keyword arguments of `F.conv2d` and of our functions."""
        padding = tuple(reach // 2 for reach in self.reach()) if self.padding is None else self.padding
        return {"stride": self.stride, "padding": padding, "dilation": self.dilation}

    def zeros(self):
        """Per axis, the number of zeros before and after the input."""
        padding = self.options()["padding"]
        if padding == "causal":
            return [(reach, 0) for reach in self.reach()]
        if padding == "same":
            return [(reach // 2, reach - reach // 2) for reach in self.reach()]
        return [(count, count) for count in self.per_axis(0 if padding == "valid" else padding)]

    def geometry(self, channels_last=False):
        batch, channels, *size = self.shape
        stride = self.per_axis(self.stride)
        axes = zip(size, self.zeros(), self.reach(), stride, strict=True)
        return Geometry(
            batch=batch,
            channels=channels,
            multiplier=self.multiplier,
            size=tuple(size),
            out_size=tuple((length + sum(zeros) - reach - 1) // step + 1 for length, zeros, reach, step in axes),
            kernel=self.per_axis(self.kernel),
            stride=stride,
            padding=tuple(before for before, _ in self.zeros()),
            dilation=self.per_axis(self.dilation),
            channels_last=channels_last,
        )

    def shapes(self):
        """Of input, weight and output."""
        geometry = self.geometry()
        return geometry.input_shape, geometry.weight_shape, geometry.output_shape

    def function(self):
        return getattr(ops, f"depthwise_conv{len(self.shape) - 2}d")

    def tensors(self, dtype, channels_last=False, device="cpu", seed=0):
        """Random operands, the same on every device."""
        generator = torch.Generator().manual_seed(seed)
        input_shape, weight_shape, output_shape = self.shapes()
        layout = memory_format(len(self.shape), channels_last)

        def draw(shape, layout=torch.contiguous_format):
            values = torch.randn(shape, generator=generator, dtype=torch.float64)
            return torch.empty(shape, dtype=dtype, device=device, memory_format=layout).copy_(values)

        return Tensors(
            draw(input_shape, layout),
            draw(weight_shape),
            draw(output_shape[1:2]) if self.bias else None,
            draw(output_shape, layout),
        )

    def exact(self, tensors):
        """PyTorch's own convolution and its gradients in float64, on the device of `tensors`."""
        input, weight, bias, grad_output = (
            None if tensor is None else tensor.detach().double().contiguous().requires_grad_() for tensor in tensors
        )
        padded = F.pad(input, [count for zeros in reversed(self.zeros()) for count in zeros])
        convolve = getattr(F, f"conv{input.dim() - 2}d")
        output = convolve(padded, weight, bias, self.stride, 0, self.dilation, input.shape[1])
        output.backward(grad_output.detach())
        return Results(output.detach(), input.grad, weight.grad, None if bias is None else bias.grad)


class TransposedCase(NamedTuple):
    name: str
    shape: tuple[int, ...]
    kernel: int | tuple[int, ...]
    stride: int | tuple[int, ...] = 1
    padding: int | tuple[int, ...] = 0
    output_padding: int | tuple[int, ...] = 0
    dilation: int | tuple[int, ...] = 1
    multiplier: int = 1
    bias: bool = True

    per_axis, tensors = Case.per_axis, Case.tensors

    def options(self):
        return {name: getattr(self, name) for name in ("stride", "padding", "output_padding", "dilation")}

    def function(self):
        return getattr(ops, f"depthwise_conv_transpose{len(self.shape) - 2}d")

    def shapes(self):
        batch, channels, *size = self.shape
        axes = zip(size, *map(self.per_axis, (self.kernel, *self.options().values())), strict=True)
        out_size = [(n - 1) * s - 2 * p + d * (k - 1) + extra + 1 for n, k, s, p, extra, d in axes]
        weight_shape = (channels, self.multiplier, *self.per_axis(self.kernel))
        return self.shape, weight_shape, (batch, channels * self.multiplier, *out_size)

    def exact(self, tensors):
        input, weight, bias, grad_output = (
            None if tensor is None else tensor.detach().double().contiguous().requires_grad_() for tensor in tensors
        )
        convolve = getattr(F, f"conv_transpose{input.dim() - 2}d")
        output = convolve(input, weight, bias, groups=input.shape[1], **self.options())
        output.backward(grad_output.detach())
        return Results(output.detach(), input.grad, weight.grad, None if bias is None else bias.grad)


CASES_2D = [
    Case("31x31", (3, 2, 32, 32), 31, bias=False),
    Case("31x31-on-56x56", (1, 2, 56, 56), 31),
    Case("29x29-on-28x28", (2, 3, 28, 28), 29, bias=False),
    Case("27x27-on-14x14", (17, 8, 14, 14), 27, bias=False),
    Case("31x31-on-7x7", (3, 8, 7, 7), 31),
    Case("13x13-on-12x4", (2, 5, 12, 4), 13),
    Case("13x13-on-a-wide-map", (1, 2, 19, 150), 13),
    Case("51x5", (2, 3, 23, 18), (51, 5)),
    Case("5x51", (2, 3, 18, 23), (5, 51)),
    Case("101x101", (1, 2, 9, 12), 101),
    Case("7x7", (2, 16, 15, 17), 7),
    Case("3x3", (2, 8, 9, 10), 3),
    Case("1x1", (2, 4, 5, 6), 1),
    Case("even-kernel", (2, 3, 11, 12), (4, 6)),
    Case("even-kernel-same", (2, 3, 11, 12), (8, 2), padding="same"),
    Case("same-dilated", (2, 3, 11, 12), (5, 4), padding="same", dilation=(2, 3)),
    Case("valid", (2, 3, 20, 17), 9, padding="valid"),
    Case("kernel-fills-the-map", (3, 4, 7, 7), 7, padding=0),
    Case("padding-beyond-the-kernel", (2, 3, 5, 6), 3, padding=(4, 7)),
    Case("stride-2", (2, 8, 16, 16), 3, stride=2, bias=False),
    Case("stride-2-13x13", (2, 3, 21, 18), 13, stride=2),
    Case("stride-beyond-the-kernel", (2, 3, 14, 17), 2, stride=(3, 5), padding=0),
    Case("dilation", (2, 4, 15, 16), 5, dilation=3),
    Case("multiplier-2", (2, 3, 12, 11), 7, multiplier=2),
    Case("all-at-once", (2, 3, 17, 19), (3, 4), stride=(2, 3), padding=(1, 5), dilation=(3, 2), multiplier=3),
    Case("1x1-map", (3, 5, 1, 1), 7),
    Case("one-row", (2, 5, 1, 21), 7),
    Case("one-column", (2, 5, 21, 1), 7),
    *(Case(f"batch-{batch}", (batch, 2, 6, 5), 7) for batch in (1, 257, 504)),
    *(Case(f"channels-{channels}", (3, channels, 6, 5), 7) for channels in (1, 23, 24, 25, 249)),
    Case("one-channel-multiplied", (2, 1, 6, 5), 3, multiplier=4),
    Case("over-65535-planes", (1025, 65, 2, 2), 3),
]

CASES_3D = [
    Case("3x3x3", (2, 6, 4, 9, 8), 3, bias=False),
    Case("5x1x1", (2, 4, 7, 5, 6), (5, 1, 1)),
    Case("1x3x3", (2, 4, 3, 7, 6), (1, 3, 3)),
    Case("3x5x7", (2, 3, 4, 8, 9), (3, 5, 7)),
    Case("7x7x7", (1, 2, 8, 9, 10), 7),
    Case("3x13x13", (2, 2, 3, 14, 14), (3, 13, 13)),
    Case("stride-1x2x2", (2, 5, 4, 9, 10), 3, stride=(1, 2, 2)),
    Case("one-frame", (2, 4, 1, 7, 8), 3),
    Case("even-kernel-same-3d", (2, 3, 5, 6, 7), (2, 3, 4), padding="same"),
    Case("all-at-once-3d", (2, 2, 8, 9, 10), (2, 3, 2), (2, 1, 3), (1, 0, 2), (2, 2, 1), multiplier=2),
]

CASES = CASES_2D + CASES_3D

CASES_1D = [
    Case("1d-51", (3, 4, 160), 51),
    Case("1d-255", (2, 3, 700), 255, bias=False),
    Case("1d-even-same", (2, 3, 21), 4, padding="same"),
    Case("1d-kernel-longer-than-the-signal", (2, 5, 9), 31),
    Case("1d-length-1", (257, 23, 1), 5),
    Case("1d-all-at-once", (2, 3, 37), 4, stride=3, padding=5, dilation=2, multiplier=2),
    Case("causal-31", (3, 4, 100), 31, padding="causal"),
    Case("causal-4", (1, 249, 16), 4, padding="causal", bias=False),
    Case("causal-255-on-40", (2, 1, 40), 255, padding="causal"),
    Case("causal-1", (2, 3, 7), 1, padding="causal"),
    Case("causal-length-1", (2, 3, 1), 3, padding="causal"),
    Case("causal-dilated", (2, 3, 50), 3, padding="causal", dilation=8),
    Case("causal-all-at-once", (2, 3, 38), 4, stride=3, padding="causal", dilation=2, multiplier=2),
    Case("causal-stride-beyond-the-kernel", (2, 3, 14), 2, stride=5, padding="causal"),
]

TRANSPOSED_CASES = [
    TransposedCase("transposed-5x5x5", (2, 4, 3, 4, 5), 5, stride=2, padding=2),
    TransposedCase("transposed-7x7", (3, 8, 9, 8), 7, stride=2, padding=3, output_padding=1),
    TransposedCase("transposed-stride-1", (2, 8, 12, 16), 13, padding=(6, 2)),
    TransposedCase("transposed-even-kernel", (1, 23, 5, 6), 4, stride=2, padding=1, bias=False),
    TransposedCase("transposed-stride-beyond-the-kernel", (2, 3, 4, 5), 2, stride=(3, 5), output_padding=(2, 4)),
    TransposedCase("transposed-padding-beyond-the-kernel", (2, 3, 9, 8), 3, stride=2, padding=(4, 6)),
    TransposedCase("transposed-1x1-map", (257, 249, 1, 1), 3, stride=2),
    TransposedCase("transposed-one-channel-multiplied", (2, 1, 4, 5), 3, stride=2, multiplier=4),
    TransposedCase("transposed-output-padding-beyond-the-stride", (2, 3, 4, 5), 3, (1, 2), 1, (2, 3), (3, 4)),
    TransposedCase("transposed-all-at-once", (2, 3, 4, 5), (3, 4), (2, 3), (1, 2), (1, 2), (3, 2), multiplier=3),
    TransposedCase("transposed-all-at-once-3d", (2, 2, 3, 2, 4), (2, 3, 2), (2, 1, 3), (1, 0, 2), (1, 1, 0), 2, 2),
    TransposedCase("transposed-1d", (2, 5, 33), 12, stride=2, padding=5),
    TransposedCase("transposed-1d-length-1", (2, 3, 1), 8, stride=4, output_padding=3, dilation=2, multiplier=2),
]


def random_case(seed):
    """Half of the draws have the unit stride, dilation and multiplier that the fastest kernels need."""
    draw = random.Random(seed)
    axes = draw.choice((2, 2, 3))
    plain = draw.random() < 0.5

    def per_axis(low, high):
        return tuple(draw.randint(low, high) for _ in range(axes))

    kernel = per_axis(1, 17 if axes == 2 else 5)
    stride, dilation = (per_axis(1, 1 if plain else 3) for _ in range(2))
    padding = draw.choice([None, "valid", per_axis(0, 6), "same" if max(stride) == 1 else None])
    size = per_axis(1, 40 if axes == 2 else 10)
    multiplier = 1 if plain else draw.randint(1, 3)
    shape = (draw.randint(2, 5), draw.randint(2, 9), *size)
    case = Case(f"seed-{seed}", shape, kernel, stride, padding, dilation, multiplier, draw.random() < 0.5)
    least = (reach + 1 - sum(zeros) for reach, zeros in zip(case.reach(), case.zeros(), strict=True))
    return case._replace(shape=(*shape[:2], *map(max, size, least)))
