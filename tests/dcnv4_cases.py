"""Operands for DCNv4, and its results in float64 by the formula, one point and neighbour at a time."""

import itertools
from typing import NamedTuple

import torch
from torch.nn.modules.utils import _pair

NAMES = ("output", "grad_value", "grad_offset_mask")


class Case(NamedTuple):
    batch: int = 2
    size: tuple = (6, 7)
    groups: int = 2
    group_channels: int = 16
    kernel_size: int | tuple = 3
    stride: int | tuple = 1
    padding: int | tuple = 1
    dilation: int | tuple = 1
    offset_scale: float = 1.0
    remove_center: bool = False
    padded: bool = True

    @property
    def options(self):
        names = ("kernel_size", "stride", "padding", "dilation", "groups", "offset_scale", "remove_center")
        return {name: getattr(self, name) for name in names}

    @property
    def taps(self):
        """(column, row) of each point."""
        rows, columns = _pair(self.kernel_size)
        taps = itertools.product(range(columns), range(rows))
        return [tap for tap in taps if not self.remove_center or tap != (columns // 2, rows // 2)]

    @property
    def axes(self):
        return list(zip(self.size, *map(_pair, self[4:8]), strict=True))

    def offsets(self, offset_mask):
        """A view (N, Ho, Wo, group, point, 2)."""
        return self._by_group(offset_mask)[..., : 2 * len(self.taps)].unflatten(-1, (-1, 2))

    def weights(self, offset_mask):
        return self._by_group(offset_mask)[..., 2 * len(self.taps) :]

    def _by_group(self, offset_mask):
        return offset_mask[..., : 3 * len(self.taps) * self.groups].unflatten(-1, (self.groups, -1))


def draw(case, dtype=torch.float32, device="cpu"):
    """The value, `offset_mask` and the output's gradient. Padding columns hold NaN, as nothing may read them."""
    out_size = [(size + 2 * p - d * (k - 1) - 1) // s + 1 for size, k, s, p, d in case.axes]
    channels, used = case.groups * case.group_channels, 3 * len(case.taps) * case.groups
    shapes = ((*case.size, channels), (*out_size, used + -used % 8 * case.padded), (*out_size, channels))
    generator = torch.Generator().manual_seed(0)
    tensors = [torch.randn(case.batch, *shape, generator=generator) for shape in shapes]
    case.offsets(tensors[1]).mul_(1.5)
    tensors[1][..., used:] = torch.nan
    return [tensor.to(device, dtype) for tensor in tensors]


def _coordinates(axis, tap, offsets, positions, scale):
    _, kernel, stride, padding, dilation = axis
    center = dilation * (kernel - 1) // 2
    return positions * stride - padding + center + scale * (tap * dilation - center + offsets)


def formula(value, offset_mask, case):
    (height, width), planes = case.size, value.unflatten(-1, (case.groups, -1))
    n, v, u, g = torch.meshgrid(*map(torch.arange, (*offset_mask.shape[:3], case.groups)), indexing="ij")
    points = zip(case.taps, case.offsets(offset_mask).unbind(-2), case.weights(offset_mask).unbind(-1), strict=True)
    total = 0
    for (i, j), offsets, weight in points:
        x = _coordinates(case.axes[1], i, offsets[..., 0], u, case.offset_scale)
        y = _coordinates(case.axes[0], j, offsets[..., 1], v, case.offset_scale)
        near = (x > -1) & (x < width) & (y > -1) & (y < height)
        x, y = x.where(near, 0), y.where(near, 0)
        left, top = x.detach().floor(), y.detach().floor()
        across, down = ((left, left + 1 - x), (left + 1, x - left)), ((top, top + 1 - y), (top + 1, y - top))
        for (column, x_coeff), (row, y_coeff) in itertools.product(across, down):
            inside = near & (column >= 0) & (column < width) & (row >= 0) & (row < height)
            neighbour = planes[n, row.long().clamp(0, height - 1), column.long().clamp(0, width - 1), g]
            total = total + (weight * x_coeff * y_coeff * inside)[..., None] * neighbour
    return total.flatten(3)


def passes(function, tensors, **options):
    operands = [tensor.detach().requires_grad_() for tensor in tensors[:2]]
    output = function(*operands, **options)
    return [output.detach(), *torch.autograd.grad(output, operands, tensors[2])]


def exact(tensors, case):
    return passes(formula, [tensor.cpu().double() for tensor in tensors], case=case)
