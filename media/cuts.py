"""Tells a hard cut from motion: a cut is a difference that moving the picture does not explain."""

import torch
import torch.nn.functional as F
from torch import Tensor

_SIZE = 64  # the side of a thumbnail, which is the unit of the next three
_PAN = 24
_BLOCK = 8
_REACH = 3
_VISIBLE = 0.025  # below this mean difference a morph does no harm
_UNEXPLAINED = 0.42  # as a share of the contrast


def thumbnail(pixels: Tensor) -> Tensor:
    """Shrink a (3, height, width) frame for `is_cut`. The blur hides shifts by a fraction of a pixel."""
    small = F.adaptive_avg_pool2d(pixels.float(), _SIZE).cpu()
    return F.avg_pool2d(small, 3, stride=1, padding=1, count_include_pad=False)


def is_cut(first: Tensor, second: Tensor) -> bool:
    """Whether the thumbnails of two neighbouring frames belong to different shots."""
    if (first - second).abs().mean() < _VISIBLE:
        return False
    first, second = _overlap(first, second)
    contrast = sum((image - image.mean((1, 2), keepdim=True)).abs().mean() for image in (first, second)) / 2
    residual = max(_residual(first, second), _residual(second, first))
    return bool(residual > _VISIBLE and residual > _UNEXPLAINED * contrast)


def _overlap(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Crop both to what they share under the pan with the least mean squared error."""
    shifts = torch.arange(-_PAN, _PAN + 1, device=first.device)

    def correlate(left: Tensor, right: Tensor) -> Tensor:
        size = (2 * _SIZE, 2 * _SIZE)
        spectrum = torch.fft.rfft2(left, size).conj() * torch.fft.rfft2(right, size)
        return torch.fft.irfft2(spectrum.sum(0), size)[shifts][:, shifts]

    ones = torch.ones_like(first)
    squares = correlate(first**2, ones) + correlate(ones, second**2) - 2 * correlate(first, second)
    best = int((squares / torch.outer(_SIZE - shifts.abs(), _SIZE - shifts.abs())).argmin())
    down, right = (index - _PAN for index in divmod(best, len(shifts)))

    def kept(shift: int) -> slice:
        return slice(max(shift, 0), _SIZE + min(shift, 0))

    return first[:, kept(-down), kept(-right)], second[:, kept(down), kept(right)]


def _residual(first: Tensor, second: Tensor) -> float:
    """The mean difference left once each block has found its best match nearby, as objects and zooms need."""
    _, height, width = first.shape
    moved = F.pad(second, (_REACH,) * 4, mode="replicate").unfold(1, height, 1).unfold(2, width, 1)
    differences = (moved - first[:, None, None]).abs().mean(0).flatten(0, 1)
    return float(F.avg_pool2d(differences, _BLOCK, ceil_mode=True).amin(0).mean())
