"""DCNv4 in plain PyTorch: the specification, and the backend `torch`.

    output[n, v, u, g, d] = sum over points k of weight[k] * bilinear(value[n, :, :, g, d], y[k], x[k])

`Geometry` says where the points lie. They are listed column by column. Neighbours outside the map count as zero, and a
point a whole pixel or more outside adds nothing to any result. A NaN offset makes NaN of its group's output and of its
point's gradients.

The neighbours of all 3x3 points take 36 times the memory of the output, so the passes take one band of pixels at a
time. They multiply and sum, where a matrix product might round to TF32.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .geometry import Geometry

# Elements of a band's neighbours. A CPU wants them in its cache, and other devices want few launches.
_CPU_BAND, _ACCELERATOR_BAND = 2**20, 2**26


class _Points(NamedTuple):
    """Each tensor begins with the axes (pixels..., groups, points)."""

    rows: Tensor  # (..., 2, 2): the neighbours in `_table`, by y and then x
    coeffs: Tensor  # (..., 2, 2): for x and then y, those of the lower and the upper neighbour
    weights: Tensor
    counts: Tensor  # whether it is near enough to the map, or NaN

    def bilinear(self) -> Tensor:
        return self.coeffs[..., 1, :, None] * self.coeffs[..., 0, None, :]

    def factors(self) -> Tensor:
        return (self.weights[..., None, None] * self.bilinear())[..., None]


def dcnv4(geometry: Geometry, value: Tensor, offset_mask: Tensor) -> Tensor:
    """The whole formula as one band, which tracers and transforms can follow."""
    points = _locate(geometry, offset_mask, *_anchors(geometry, value.device))
    return _sample(_table(geometry, value), points).to(value.dtype)


def forward(geometry: Geometry, value: Tensor, offset_mask: Tensor, output: Tensor) -> None:
    table = _table(geometry, value)
    for band, points in _bands(geometry, offset_mask):
        output.flatten(0, 2)[band] = _sample(table, points)


def backward(
    geometry: Geometry,
    grad_output: Tensor,
    value: Tensor,
    offset_mask: Tensor,
    grad_value: Tensor | None,
    grad_offset_mask: Tensor | None,
) -> None:
    table = _table(geometry, value)
    grad_table = None if grad_value is None else torch.zeros_like(table)
    for band, points in _bands(geometry, offset_mask):
        grad = _widened(grad_output.flatten(0, 2)[band]).view(-1, geometry.groups, 1, 1, 1, geometry.group_channels)
        if grad_table is not None:
            grad_table.index_add_(0, points.rows.flatten(), (points.factors() * grad).flatten(0, -2))
        if grad_offset_mask is not None:
            used = _point_gradients(points, (F.embedding(points.rows, table) * grad).sum(-1), geometry.offset_scale)
            grad_offset_mask.flatten(0, 2)[band] = F.pad(used, (0, geometry.columns - used.shape[1]))
    if grad_value is not None and grad_table is not None:
        height, width = geometry.size
        grad_value.copy_(grad_table.view(geometry.batch, height + 2, width + 2, -1)[:, 1:-1, 1:-1])


def _widened(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def _table(geometry: Geometry, value: Tensor) -> Tensor:
    """One row for each group of each pixel, with a ring of zeros around the map. Row 0 is in the ring."""
    return F.pad(_widened(value), (0, 0, 1, 1, 1, 1)).reshape(-1, geometry.group_channels)


def _anchors(geometry: Geometry, device: torch.device) -> tuple[Tensor, Tensor]:
    """The sample of each output pixel, and the (x, y) of its window's centre."""
    ys, xs = (
        torch.arange(length, device=device) * stride + (center - padding)
        for length, stride, center, padding in zip(
            geometry.out_size, geometry.stride, geometry.center, geometry.padding, strict=True
        )
    )
    samples, ys, xs = torch.meshgrid(torch.arange(geometry.batch, device=device), ys, xs, indexing="ij")
    return samples, torch.stack((xs, ys), -1)


def _grid(geometry: Geometry, device: torch.device) -> Tensor:
    """The (x, y) of each point about the centre. Made on the device, as a CUDA graph cannot hold a copy to it."""
    rows, columns = geometry.kernel
    taps = torch.arange(geometry.points, device=device)
    if geometry.remove_center:
        taps = taps + (taps >= columns // 2 * rows + rows // 2)
    xs = taps // rows * geometry.dilation[1] - geometry.center[1]
    return torch.stack((xs, taps % rows * geometry.dilation[0] - geometry.center[0]), -1)


def _locate(
    geometry: Geometry, offset_mask: Tensor, samples: Tensor, centers: Tensor, precision: torch.dtype | None = None
) -> _Points:
    (height, width), groups, count = geometry.size, geometry.groups, geometry.points
    device = offset_mask.device
    by_group = _widened(offset_mask[..., : 3 * count * groups]).unflatten(-1, (groups, 3 * count))
    offsets = by_group[..., : 2 * count].unflatten(-1, (count, 2)).to(precision or by_group.dtype)
    # Only this short way from the centre is ever a float, so the far side of a wide map is as exact as the near one.
    shifts = (offsets + _grid(geometry, device)) * geometry.offset_scale
    is_nan = shifts.isnan()
    whole = shifts.detach().masked_fill(is_nan, 0).clamp(-(2.0**40), 2.0**40).floor()
    fractions = shifts - whole
    lower = centers[..., None, None, :] + whole.long()
    (x, y), (x_begun, y_begun) = lower.unbind(-1), ((lower >= 0) | ((lower == -1) & (fractions > 0))).unbind(-1)
    is_lost = is_nan[..., 0] | is_nan[..., 1]
    is_inside = x_begun & y_begun & (x < width) & (y < height) & ~is_lost
    counts = is_inside | is_lost

    pixels = (samples[..., None, None] * (height + 2) + y + 1) * (width + 2) + x + 1
    steps = torch.arange(2, device=device)
    rows = (pixels * groups + torch.arange(groups, device=device)[:, None])[..., None, None]
    rows = (rows + (steps[:, None] * (width + 2) + steps) * groups) * is_inside[..., None, None]
    fractions = torch.where(counts[..., None], fractions, 0).to(by_group.dtype)
    weights = torch.where(counts, by_group[..., 2 * count :], 0)
    return _Points(rows, torch.stack((1 - fractions, fractions), -1), weights, counts)


def _sample(table: Tensor, points: _Points) -> Tensor:
    return (F.embedding(points.rows, table) * points.factors()).flatten(-4, -2).sum(-2).flatten(-2)


def _point_gradients(points: _Points, dots: Tensor, offset_scale: float) -> Tensor:
    """`dots` holds each neighbour's product with the output's gradient."""
    by_x = (points.coeffs[..., 1, :] * (dots[..., 1] - dots[..., 0])).sum(-1)
    by_y = (points.coeffs[..., 0, :] * (dots[..., 1, :] - dots[..., 0, :])).sum(-1)
    offsets = torch.stack((by_x, by_y), -1) * (offset_scale * points.weights[..., None])
    weights = (points.bilinear() * dots).sum((-2, -1))
    offsets = torch.where(points.coeffs.isnan().any(-1).any(-1, keepdim=True), torch.nan, offsets)
    offsets = torch.where(points.counts[..., None], offsets, 0)
    return torch.cat((offsets.flatten(-2), torch.where(points.counts, weights, 0)), -1).flatten(-2)


def _bands(geometry: Geometry, offset_mask: Tensor) -> Iterator[tuple[slice, _Points]]:
    device = offset_mask.device
    samples, centers = (anchor.flatten(0, 2) for anchor in _anchors(geometry, device))
    # Rounding a point onto a whole pixel would give its offset the slope of the wrong side.
    precision = torch.float64 if device.type in ("cpu", "cuda") else None
    budget = _CPU_BAND if device.type == "cpu" else _ACCELERATOR_BAND
    step = max(1, budget // (4 * geometry.points * geometry.groups * max(geometry.group_channels, 8)))
    for first in range(0, len(samples), step):
        band = slice(first, first + step)
        yield band, _locate(geometry, offset_mask.flatten(0, 2)[band], samples[band], centers[band], precision)
