"""Estimates the motion between two frames, coarse to fine, with one small network that all scales share.

A motion is (N, 2, h, w): for what each cell shows at `time`, its step right and down from the first frame to the
second. The two frames of a sample are neighbours in a batch of 2N, called `pairs`.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...ops.alignment import cuda as kernels
from ...ops.norm.fusion import is_unobserved
from .frames import pad_to_multiple

CELL = 4  # pixels of a scale's frame to a cell of its motion
_SEARCH = 4  # cells that are compared in each direction
_BLOCK = 8  # cells along a side of the blocks that are compared by one matrix product
_COARSEST = 18  # scales are added until the shorter side has at most this many cells
_FEATURES = 48


class Residual(nn.Module):
    """It has no biases, each of which would cost a GPU about as much as its convolution."""

    def __init__(self, width: int, dilation: int = 1) -> None:
        super().__init__()
        self.first = nn.Conv2d(width, width, 3, padding=dilation, dilation=dilation, bias=False)
        self.second = nn.Conv2d(width, width, 3, padding=1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.second(F.leaky_relu(self.first(x), 0.1, inplace=True))


def activated(layer: nn.Conv2d, x: Tensor, before: Tensor | None = None, after: Tensor | None = None) -> Tensor:
    """`leaky_relu(layer(x) + before) + after`, for a layer with a bias."""
    assert layer.bias is not None
    gpu = kernels.gpu_for_inference(x, layer.weight, layer.bias, *(t for t in (before, after) if t is not None))
    if gpu and is_unobserved(layer):
        products = F.conv2d(x, layer.weight, None, layer.stride, layer.padding)
        return kernels.add_and_activate(products, layer.bias, before, after, gpu)
    hidden = F.leaky_relu(layer(x) if before is None else before + layer(x), 0.1, inplace=True)
    return hidden if after is None else after + hidden


class Stack(nn.Sequential):
    """A convolution with a bias, its activation, and then `layers`."""

    def __init__(self, first: nn.Conv2d, *layers: nn.Module) -> None:
        super().__init__(first, nn.Identity(), *layers)  # saved weights count the activation as a layer

    def forward(self: Any, input: Tensor) -> Tensor:
        first, *layers = self
        hidden = activated(first, input)
        for layer in layers:
            hidden = layer(hidden)
        return hidden


def zeroed(layer: nn.Conv2d) -> nn.Conv2d:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def for_layer(x: Tensor, layer: nn.Conv2d, fold: int = 1) -> Tensor:
    """In the layer's dtype and layout, with each `fold` x `fold` pixels stacked as channels: all in one copy."""
    kind = x.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else layer.weight.dtype
    cells = x.unflatten(3, (-1, fold)).unflatten(2, (-1, fold)).permute(0, 2, 4, 1, 3, 5)
    return cells.to(dtype, memory_format=torch.contiguous_format, copy=True).flatten(3).permute(0, 3, 1, 2)


def enlarge(motion: Tensor, factor: int) -> Tensor:
    return F.interpolate(motion, scale_factor=factor, mode="bilinear")


def offsets_to_frames(motion: Tensor, time: Tensor) -> Tensor:
    """Where each cell lies in the first and in the second frame, relative to itself: (2N, 2, h, w)."""
    return (motion[:, None] * torch.stack((-time, 1 - time), 1)).flatten(0, 1)


def warp(maps: Tensor, offsets: Tensor, mode: str = "bilinear") -> tuple[Tensor, Tensor]:
    """The maps read at their offsets, and whether each offset leaves its map."""
    height, width = offsets.shape[2:]
    x, y = (
        torch.linspace(1 / size - 1, 1 - 1 / size, size, device=offsets.device, dtype=offsets.dtype)
        for size in (width, height)
    )
    grid = torch.stack((x.add(offsets[:, 0], alpha=2 / width), y[:, None].add(offsets[:, 1], alpha=2 / height)), 1)
    outside = grid.detach().abs().amax(1, keepdim=True) > 1
    return F.grid_sample(maps, grid.permute(0, 2, 3, 1), mode, "border", align_corners=False), outside


def warp_features(features: Tensor, offsets: Tensor, layer: nn.Conv2d, to_compare: bool = False) -> tuple[Tensor, ...]:
    """For `layer`, both frames' warped features side by side.

    `to_compare` adds each frame's at unit length, and whether its offsets leave the map.
    """
    if gpu := kernels.gpu_for_inference(features, offsets):
        return kernels.warp_features(features, offsets, gpu, to_compare)
    warped, outside = warp(features.to(offsets.dtype, memory_format=torch.contiguous_format), offsets)
    both = for_layer(warped.unflatten(0, (-1, 2)).flatten(1, 2), layer)
    return (both, for_layer(F.normalize(warped, eps=1e-3), layer), outside) if to_compare else (both,)


def correlate(first: Tensor, second: Tensor) -> Tensor:
    """The dot product of each cell of `first` with the 9x9 cells of `second` around it: (N, 81, h, w).

    Whole blocks are multiplied and the wanted band is cut out, which moves far less memory than 81 shifted products.
    """
    batch, channels, height, width = first.shape
    rows, columns = -(-height // _BLOCK), -(-width // _BLOCK)
    right, bottom = columns * _BLOCK - width, rows * _BLOCK - height
    window, span = _BLOCK + 2 * _SEARCH, 2 * _SEARCH + 1

    def blocks(features: Tensor, margin: int) -> Tensor:
        cells = F.pad(features.permute(0, 2, 3, 1), (0, 0, margin, margin + right, margin, margin + bottom))
        side = _BLOCK + 2 * margin
        cells = cells.unfold(1, side, _BLOCK).unfold(2, side, _BLOCK).permute(0, 1, 2, 4, 5, 3)
        return cells.reshape(batch, rows, columns, side**2, channels)

    products = blocks(first, 0) @ blocks(second, _SEARCH).mT
    sample, row, column, cell, _ = products.stride()
    band = products.as_strided(
        (batch, rows, _BLOCK, columns, _BLOCK, span, span),
        (sample, row, _BLOCK * cell + window, column, cell + 1, window, 1),
    )
    return band.reshape(batch, rows * _BLOCK, columns * _BLOCK, span**2)[:, :height, :width].permute(0, 3, 1, 2)


def halve(pairs: Tensor) -> Tensor:
    return pad_to_multiple(F.avg_pool2d(pairs, 2), CELL)


class MotionEstimator(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.encoder = Stack(
            nn.Conv2d(3 * CELL**2, 64, 3, padding=1),
            nn.Conv2d(64, _FEATURES, 3, padding=1, bias=False),
            Residual(_FEATURES),
        )
        self.refiner = Stack(
            nn.Conv2d((2 * _SEARCH + 1) ** 2 + 2 * _FEATURES + 7, width, 1),
            *(Residual(width, dilation) for dilation in (1, 2, 4, 1)),
        )
        self.correction = zeroed(nn.Conv2d(width, 2, 3, padding=1, bias=False))

    def forward(self, pairs: Tensor, time: Tensor) -> list[Tensor]:
        """The motion at the scale of `pairs` and at all coarser ones, finest first, each in its own cells."""
        coarser = self(halve(pairs), time) if min(pairs.shape[2:]) > CELL * _COARSEST else []
        return [self.refine(pairs, time, coarser[0] if coarser else None)[0], *coarser]

    def refine(self, pairs: Tensor, time: Tensor, coarser: Tensor | None) -> tuple[Tensor, Tensor]:
        """Corrects the next coarser scale's motion. Also gives the features that the correction came from."""
        features = self.encoder(for_layer(pairs.sub(0.5), self.correction, CELL).mul_(4))
        height, width = features.shape[2:]
        if coarser is None:
            motion = pairs.new_zeros(len(time), 2, height, width)
        else:  # each scale learns from its own loss
            motion = enlarge(coarser.detach() * 2, 2)[:, :, :height, :width]

        offsets = offsets_to_frames(motion, time)
        warped, unit, outside = warp_features(features, offsets, self.correction, to_compare=True)
        first, second = unit.unflatten(0, (-1, 2)).unbind(1)
        # Only bounded or relative forms of the motion, so that larger ones than any in training look familiar.
        hints = (
            motion.tanh(),
            motion - F.avg_pool2d(motion, 5, stride=1, padding=2, count_include_pad=False),
            outside.view(-1, 2, height, width),
            (time - 0.5).expand(-1, 1, height, width),
        )
        matches, known = (
            for_layer(part, self.correction) for part in (correlate(first * 4, second), torch.cat(hints, 1))
        )
        hidden = self.refiner(torch.cat((matches, warped, known), 1))
        return motion + self.correction(hidden), hidden
