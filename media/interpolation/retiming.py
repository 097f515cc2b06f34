"""Decides, in exact fractions, which frames the output has and when each is shown."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction

from ...errors import InputError
from ..limits import MAX_FACTOR, MAX_RATE, frame_rate, positive_fraction
from ..video.clip import Timing

Number = Fraction | float | str


@dataclass(frozen=True)
class Slot:
    """An output frame. `position` runs from 0 at a source frame towards 1 at the next."""

    position: Fraction
    time: Fraction
    duration: Fraction


def read_choice(factor: Number | None, fps: Number | None, slow: Number | None) -> tuple[str, Number, Fraction]:
    """The name of the one that is given, its value and its number. Refuses what is wrong whatever the source."""
    choices = {"factor": factor, "fps": fps, "slow": slow}
    given = {name: value for name, value in choices.items() if value is not None} or {"factor": 2}
    if len(given) > 1:
        raise InputError(f"give one of factor, fps and slow, not {' and '.join(given)}")
    [(name, value)] = given.items()
    if name == "fps":
        number = frame_rate(name, value)
        _check_rate(name, value, number)
    else:
        number = positive_fraction(name, value)
        _check_factor(name, value, number)
    return name, value, number


def _check_factor(name: str, value: Number, factor: Fraction) -> None:
    if factor > MAX_FACTOR:
        raise InputError(f"{name}={value} makes more than {MAX_FACTOR} frames for each source frame, the limit")
    if factor < 1 and name != "fps":
        raise InputError(f"{name} must be at least 1, not {value}")


def _check_rate(name: str, value: Number, rate: Fraction) -> None:
    if rate > MAX_RATE:
        raise InputError(f"{name}={value} gives too many frames a second; the limit is {MAX_RATE}")


class Retiming:
    """Takes one of `factor`, `fps` and `slow`; with none, it doubles the rate."""

    def __init__(
        self, source: Timing, *, factor: Number | None = None, fps: Number | None = None, slow: Number | None = None
    ) -> None:
        name, value, number = read_choice(factor, fps, slow)
        self.source = source
        self.factor = number / source.rate if name == "fps" else number
        self.stretch = number if name == "slow" else Fraction(1)
        _check_factor(name, value, self.factor)
        rate = source.rate * self.factor / self.stretch
        _check_rate(name, value, rate)
        # An even source stays even where frames are lost. In an uneven one, each interval is divided.
        self._even = name == "fps" or source.tick * source.rate == 1
        if self._even:
            tick, frames = 1 / rate, math.ceil((source.end - source.start) * self.stretch * rate)
        else:
            tick, frames = source.tick * self.stretch / self.factor.numerator, math.ceil(source.frames * self.factor)
        self.output = Timing(rate, tick, source.start, self.shown_at(source.end), frames)

    def shown_at(self, time: Fraction) -> Fraction:
        """The output's time for a moment of the source."""
        return self.source.start + (time - self.source.start) * self.stretch

    def slots(self, index: int, time: Fraction, duration: Fraction) -> Iterator[Slot]:
        """The output frames that fall while source frame `index` is shown."""
        start = self.source.start
        # The first frame also stands in for any before it that could not be decoded.
        if self._even:
            rate, period, elapsed = self.output.rate * self.stretch, self.output.tick, time - start
            for step in range(math.ceil(elapsed * rate) if index else 0, math.ceil((elapsed + duration) * rate)):
                yield Slot(max(step / rate - elapsed, Fraction(0)) / duration, start + step * period, period)
        else:
            if index == 0 and time > start:
                yield Slot(Fraction(0), start, (time - start) * self.stretch)
            for step in range(math.ceil(index * self.factor), math.ceil((index + 1) * self.factor)):
                position = step / self.factor - index
                yield Slot(position, self.shown_at(time + position * duration), duration * self.stretch / self.factor)
