"""Undoes soft telecine: film on an NTSC DVD has even frames, which flags show for three fields and two in turn."""

from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

FIELD = Fraction(1001, 60000)
FILM_RATE = Fraction(24000, 1001)
_SLACK = 0.1  # fields; Matroska rounds to milliseconds


def without_pulldown(stamps: NDArray[np.int64], tick: Fraction, codec: str) -> NDArray[np.int64] | None:
    """The rising `stamps` with each such pair of frames evened out, or None if this is no telecine.

    MPEG-2 mixes film with video. In other codecs, a few such pairs are more likely part of a variable rate.
    """
    fields = np.diff(stamps) * float(tick / FIELD)
    middles = np.flatnonzero((np.abs(fields[:-1] - 3) < _SLACK) & (np.abs(fields[1:] - 2) < _SLACK)) + 1
    has_cadence = bool((np.diff(middles) == 2).any())
    if not has_cadence or (codec != "mpeg2video" and 2 * len(middles) + 2 < 0.9 * len(fields)):
        return None
    evened = stamps.copy()
    evened[middles] = (stamps[middles - 1] + stamps[middles + 1]) // 2
    return evened
