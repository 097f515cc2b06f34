"""Pairs each frame with the one that it moves towards, across repeats, held drawings and cuts."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from itertools import chain, pairwise
from typing import Literal, NamedTuple, TypeVar

import numpy as np
import torch
import torch.nn.functional as F

from ..video.colour import planes_to_rgb
from ..video.planes import Planes, StoredFrame
from .cuts import NEIGHBOURS, Change, is_cut_among, thumbnail

Item = TypeVar("Item")
Kind = Literal["motion", "repeat", "cut", "end"]

_PREVIEW_SIDE = 192  # the least rows and columns that the search for cuts reads
_PAUSE_SECONDS, _PAUSE_FRAMES = 1, 10  # a frame longer than both is a pause, as in screen recordings
_HOLD_SECONDS, _HOLD_FRAMES = Fraction(21, 100), Fraction(9, 2)  # a drawing longer than both stands still
# Lossy codecs repeat no frame exactly. So a change, in 8-bit levels, is a repeat below the first of these, and up to
# the second where the frames nearby change far more.
_NO_CHANGE, _FAINT_CHANGE, _FRACTION_OF_NEARBY = 2.0, 12.0, 0.2
_BLOCK = 8


class Pair(NamedTuple):
    """One source frame, shown from `time` for `duration`. `first` turns into `second` over the span `motion`."""

    first: Planes
    second: Planes
    kind: Kind
    time: Fraction
    duration: Fraction
    motion: tuple[Fraction, Fraction]

    def progress(self, position: Fraction) -> Fraction:
        """How far the motion has come, at this fraction of the frame's duration."""
        start, end = self.motion
        if self.kind != "motion":
            return Fraction(0)
        return max(self.time + position * self.duration - start, Fraction(0)) / (end - start)


@dataclass
class _Drawing:
    planes: Planes
    frames: list[tuple[Fraction, Fraction]]  # the time and duration of each frame that shows it


class Pairing:
    """With `animation`, repeated frames are one drawing, and its motion is spread over them."""

    def __init__(self, rate: Fraction, detect_cuts: bool, animation: bool) -> None:
        self._period, self._detect_cuts, self._animation = 1 / rate, detect_cuts, animation
        self._frames = self._repeats = 0

    @property
    def mostly_repeats(self) -> bool:
        """Of the frames so far. On twos, every second frame is one."""
        return self._repeats >= max(3, 0.45 * self._frames) and self._frames - self._repeats > 1

    def pairs(self, frames: Iterator[StoredFrame]) -> Generator[Pair, None, None]:
        """A pair waits until the changes on both sides of it are known."""
        pause = max(Fraction(_PAUSE_SECONDS), _PAUSE_FRAMES * self._period)
        for (first, second, change), around in _with_neighbours(_steps(self._drawings(frames))):
            kind: Kind
            if second is None or change is None:
                second, kind = first, "end"
            elif not change.difference and second.planes.equals(first.planes):
                kind = "repeat"
            else:
                others = [other for *_, other in around if other is not None]
                is_cut = self._detect_cuts and (first.frames[-1][1] > pause or is_cut_among(change, others))
                kind = "cut" if is_cut else "motion"
            yield from self._spread(first, second.planes, kind)

    def _spread(self, drawing: _Drawing, following: Planes, kind: Kind) -> Iterator[Pair]:
        start, end = drawing.frames[0][0], sum(drawing.frames[-1], Fraction(0))
        if self._animation and end - start > max(_HOLD_SECONDS, _HOLD_FRAMES * self._period):
            start = end - self._period
        for number, (time, duration) in enumerate(drawing.frames, 1):
            shown: Kind = "repeat" if kind == "cut" and number < len(drawing.frames) else kind  # a cut counts once
            yield Pair(drawing.planes, following, shown, time, duration, (start, end))

    def _drawings(self, frames: Iterator[StoredFrame]) -> Iterator[_Drawing]:
        first = next(frames)
        drawing, self._frames = _Drawing(first.planes, [(first.time, first.duration)]), 1
        changes = (
            (frame, self._change(before.planes, frame.planes)) for before, frame in pairwise(chain([first], frames))
        )
        for (frame, change), around in _with_neighbours(changes):
            limit = min(_FRACTION_OF_NEARBY * max((other for _, other in around), default=0), _FAINT_CHANGE)
            self._frames, self._repeats = self._frames + 1, self._repeats + (change <= limit)
            limit = max(limit, _NO_CHANGE)
            # Also against the drawing's first frame, so that a slow fade is not lost.
            if self._animation and change <= limit and self._change(drawing.planes, frame.planes) <= limit:
                drawing.frames.append((frame.time, frame.duration))
            else:
                yield drawing
                drawing = _Drawing(frame.planes, [(frame.time, frame.duration)])
        yield drawing

    def _change(self, first: Planes, second: Planes) -> float:
        """The largest mean difference in a block, so that a moving mouth counts. A preview does for the notice."""
        if not first.stored_as(second.colour):
            return float("inf")
        step, largest = 1 if self._animation else _preview_step(first), 0.0
        for one, other in zip(first.arrays, second.arrays, strict=True):
            difference = np.subtract(one[::step, ::step], other[::step, ::step], dtype=np.float32)
            planes = torch.from_numpy(np.atleast_3d(difference)).abs_().permute(2, 0, 1)
            largest = max(largest, float(F.avg_pool2d(planes, _BLOCK, ceil_mode=True).max()))
        depth = 8 * first.arrays[0].itemsize if first.colour.chroma == "rgb" else first.colour.depth
        return largest / 2 ** (depth - 8)


def _steps(drawings: Iterator[_Drawing]) -> Iterator[tuple[_Drawing, _Drawing | None, Change | None]]:
    first = next(drawings)
    before = _thumbnail(first.planes)
    for second in drawings:
        after = _thumbnail(second.planes)
        yield first, second, Change(before, after)
        first, before = second, after
    yield first, None, None


def _with_neighbours(items: Iterable[Item]) -> Iterator[tuple[Item, list[Item]]]:
    """Each item, with up to `NEIGHBOURS` on each side."""
    waiting: deque[Item] = deque()
    earlier: deque[Item] = deque(maxlen=NEIGHBOURS)

    def release() -> tuple[Item, list[Item]]:
        item = waiting.popleft()
        around = [*earlier, *waiting]
        earlier.append(item)
        return item, around

    for item in items:
        waiting.append(item)
        if len(waiting) > NEIGHBOURS:
            yield release()
    while waiting:
        yield release()


def _preview_step(planes: Planes) -> int:
    return max(1, min(planes.size) // _PREVIEW_SIDE)


def _thumbnail(planes: Planes) -> torch.Tensor:
    return thumbnail(planes_to_rgb(planes, step=_preview_step(planes)).clamp_(0, 1))
