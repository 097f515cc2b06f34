"""What readers yield and the writer takes."""

from dataclasses import dataclass
from fractions import Fraction
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:  # refusals should not wait for PyTorch
    from torch import Tensor

UNSPECIFIED = 2  # in H.273's numbering of matrices, primaries and transfer curves
RGB, BT709, BT601 = 0, 1, 6
LIMITED_RANGE, FULL_RANGE = 1, 2


@dataclass(frozen=True)
class Frame:
    """RGB in [0, 1], float32 and shaped (3, height, width), shown from `time` for `duration` seconds."""

    pixels: "Tensor"
    time: Fraction
    duration: Fraction


@dataclass(frozen=True)
class Timing:
    """Frames lie at `start` plus a multiple of `tick`. `rate` is only nominal where they are unevenly spaced."""

    rate: Fraction
    tick: Fraction
    start: Fraction
    end: Fraction
    frames: int

    @classmethod
    def even(cls, rate: Fraction, frames: int, start: Fraction = Fraction(0)) -> "Timing":
        return cls(rate, 1 / rate, start, start + frames / rate, frames)


@dataclass(frozen=True)
class Colour:
    """How pixels are stored. The tags hold FFmpeg's numbers, and `chroma` is "420", "422", "444" or "rgb"."""

    depth: int = 8
    chroma: str = "rgb"
    matrix: int = UNSPECIFIED
    range: int = 0
    primaries: int = UNSPECIFIED
    transfer: int = UNSPECIFIED
    mastering_display: str | None = None  # this and the next in the notation of x264 and x265
    light_level: str | None = None


@dataclass(frozen=True)
class Picture:
    """The stored size of the frames, and how a player shows them."""

    width: int
    height: int
    colour: Colour = Colour()
    pixel_aspect: Fraction = Fraction(1)
    display_matrix: tuple[int, ...] | None = None  # rotation and mirroring


def orientation(display_matrix: tuple[int, ...] | None) -> tuple[bool, list[int]]:
    """Whether a player swaps rows and columns, and which it then reverses: -2 for the rows, -1 for the columns."""
    if display_matrix is None:
        return False, []
    a, b, _, c, d, *_ = display_matrix  # (x, y) is shown at (ax + cy, bx + dy)
    transposed = abs(b) > abs(a)
    down, right = (b, c) if transposed else (d, a)
    return transposed, [axis for axis, sign in ((-2, down), (-1, right)) if sign < 0]


def upright(packed: NDArray, display_matrix: tuple[int, ...] | None) -> NDArray:
    """RGB shaped (height, width, 3), turned as a player would turn it."""
    transposed, flips = orientation(display_matrix)
    planar = packed.transpose(2, 1, 0) if transposed else packed.transpose(2, 0, 1)
    return np.flip(planar, tuple(flips)).transpose(1, 2, 0)
