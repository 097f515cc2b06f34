"""Bounds, well above real use, that turn a typo or a broken header into an error."""

import re
from fractions import Fraction
from pathlib import Path

from ..errors import InputError

MAX_SIDE = 16384
MAX_PIXELS = 8192 * 8192
MAX_IMAGE_SIZE = 4096  # the side of a classifier's input
MAX_VOXELS = 2**30  # of a volume, over all its channels, as stored and as resampled
MAX_PNG_TEXT = 32 * 2**20  # bytes of one compressed chunk, unpacked
MAX_FACTOR = 128
MAX_STILL_STEPS = 10_000  # from one of two images to the other
MAX_GIF_RATE = 50  # browsers show a shorter frame for a tenth of a second
MAX_RATE = 1000  # Matroska counts in milliseconds


def check_size(path: Path, width: int, height: int) -> None:
    if max(width, height) > MAX_SIDE or width * height > MAX_PIXELS:
        raise InputError(
            f"{path} is {width}x{height}; the limits are {MAX_SIDE} pixels a side and {MAX_PIXELS:,} pixels a frame"
        )


def positive_fraction(name: str, value: Fraction | float | str) -> Fraction:
    """Read 2, 2.5 or "60000/1001". A float stands for the simple fraction that it was rounded from."""
    try:
        # Fraction would spend minutes on writing out 1e999999999.
        number = Fraction(float(value) if isinstance(value, str) and "e" in value.lower() else value)
    except (TypeError, ValueError, OverflowError, ZeroDivisionError):
        raise InputError(f"{name} must be a number or a fraction such as 60000/1001, not {value!r}") from None
    number = number.limit_denominator(10_000)
    if number <= 0:
        raise InputError(f"{name} must be positive, not {value!r}")
    return number


def frame_rate(name: str, value: Fraction | float | str) -> Fraction:
    """As `positive_fraction`, and 23.976, 29.97, 59.94 and their like stand for the exact NTSC rates."""
    rate = positive_fraction(name, value)
    ntsc = Fraction(6000 * round(rate * Fraction(1001, 6000)), 1001)
    return ntsc if ntsc and abs(ntsc - rate) < Fraction(1, 200) else rate


def seconds(name: str, value: Fraction | float | str) -> Fraction:
    """Read 90, 1.5, "1:30" or "0:01:30.5"."""
    if not isinstance(value, str):
        return positive_fraction(name, value) if value else Fraction(0)
    if not re.fullmatch(r"([0-9]{1,9}:){0,2}([0-9]{1,9}\.?[0-9]{0,20}|\.[0-9]{1,20})", value.strip()):
        raise InputError(f"{name} must be in seconds, or a time such as 1:30 or 0:01:30.5, not {value!r}")
    parts = reversed(value.split(":"))
    return sum((Fraction(part) * 60**place for place, part in enumerate(parts)), Fraction(0))
