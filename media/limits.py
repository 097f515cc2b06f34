"""Bounds, well above real use, that turn a typo or a broken header into an error."""

from fractions import Fraction
from pathlib import Path

from ..errors import InputError

MAX_SIDE = 16384
MAX_PIXELS = 8192 * 8192
MAX_IMAGE_SIZE = 4096  # the side of a classifier's input
MAX_PNG_TEXT = 32 * 2**20  # bytes of one compressed chunk, unpacked
MAX_FACTOR = 128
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
