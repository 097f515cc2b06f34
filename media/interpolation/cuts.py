"""Tells a hard cut from motion: a cut is a difference that motion does not explain."""

from collections.abc import Sequence
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

_SIZE = 64  # the side of a thumbnail, which is the unit of the next three
_PAN = 24
_BLOCK = 8
_REACH = 3
_PADDED = 96  # holds a thumbnail and a pan without wrapping round
_VISIBLE = 0.025  # below this mean difference a morph does no harm
_UNEXPLAINED = 0.42  # as a fraction of the contrast
_ALIASING = 0.3  # a residual below this fraction of the difference is aliasing of fine texture, not a cut
NEIGHBOURS = 3
# Any one rule makes a cut. Each sets minimums for residual / contrast, the residual, and residual / a neighbour's.
_RULES = ((0.6, _VISIBLE, 0), (_UNEXPLAINED, _VISIBLE, 2), (0.15, 0.004, 5))


def thumbnail(pixels: Tensor) -> Tensor:
    """Shrink a (3, height, width) frame for `is_cut`. The blur hides shifts by a fraction of a pixel."""
    small = F.adaptive_avg_pool2d(pixels.float(), _SIZE).cpu()
    return F.avg_pool2d(small, 3, stride=1, padding=1, count_include_pad=False)


class Change:
    """How the thumbnails of two neighbouring frames differ. The search for motion runs only if it is asked for."""

    def __init__(self, first: Tensor, second: Tensor) -> None:
        self._pair = first, second
        self.difference = float((first - second).abs().mean())

    @cached_property
    def _aligned(self) -> tuple[Tensor, Tensor]:
        return _overlap(*self._pair)

    @cached_property
    def residual(self) -> float:
        """The mean difference that motion does not explain."""
        first, second = self._aligned
        return min(self.difference, max(_residual(first, second), _residual(second, first)))

    def exceeds(self, fraction: float, floor: float) -> bool:
        """Whether the residual is over `floor`, and over this fraction of the frames' contrast."""
        if self.difference <= max(floor, fraction * _contrast(*self._pair)):
            return False
        return self.residual > max(floor, fraction * _contrast(*self._aligned), _ALIASING * self.difference)


def is_cut(first: Tensor, second: Tensor) -> bool:
    """Whether the thumbnails of two neighbouring frames belong to different shots, judged by these two alone."""
    return Change(first, second).exceeds(_UNEXPLAINED, _VISIBLE)


def is_cut_among(change: Change, neighbours: Sequence[Change]) -> bool:
    """As `is_cut`, knowing the changes of up to `NEIGHBOURS` pairs on each side.

    Fast motion lasts several frames while a cut is one outlier, which reveals cuts within a scene and in the dark.
    """
    if not neighbours:
        return change.exceeds(_UNEXPLAINED, _VISIBLE)
    return any(
        change.exceeds(fraction, floor)
        and all(other.residual * lead <= change.residual for other in neighbours if lead)
        for fraction, floor, lead in _RULES
    )


def _contrast(first: Tensor, second: Tensor) -> float:
    return sum(float((image - image.mean((1, 2), keepdim=True)).abs().mean()) for image in (first, second)) / 2


def _overlap(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Crop both to what they share under the pan with the least mean squared error."""
    shifts = torch.arange(-_PAN, _PAN + 1, device=first.device)

    def spectra(image: Tensor) -> Tensor:
        planes = torch.cat([image, image.square().sum(0, keepdim=True), torch.ones_like(image[:1])])
        return torch.fft.rfft2(planes, (_PADDED, _PADDED))

    # For every shift at once, the sum of first^2 + second^2 - 2 first second over the overlap.
    one, other = spectra(first).conj(), spectra(second)
    spectrum = one[-2] * other[-1] + one[-1] * other[-2] - 2 * (one[:-2] * other[:-2]).sum(0)
    squares = torch.fft.irfft2(spectrum, (_PADDED, _PADDED))[shifts][:, shifts]
    best = int((squares / torch.outer(_SIZE - shifts.abs(), _SIZE - shifts.abs())).argmin())
    down, right = (index - _PAN for index in divmod(best, len(shifts)))

    def kept(shift: int) -> slice:
        return slice(max(shift, 0), _SIZE + min(shift, 0))

    return first[:, kept(-down), kept(-right)], second[:, kept(down), kept(right)]


def _residual(first: Tensor, second: Tensor) -> float:
    """The mean difference left once each block has found its best match nearby, as objects and zooms need."""
    _, height, width = first.shape
    moved = F.pad(second, (_REACH,) * 4, mode="replicate").unfold(1, height, 1).unfold(2, width, 1)
    differences = torch.sub(moved, first[:, None, None], out=first.new_empty(moved.shape)).abs_().sum(0)
    return float(F.avg_pool2d(differences.flatten(0, 1), _BLOCK, ceil_mode=True).amin(0).mean()) / len(first)
