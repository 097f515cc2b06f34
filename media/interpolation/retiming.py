"""Decides, in exact fractions, which frames the output has and when each is shown."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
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
    """The name, value and number of the one that sets the rate. Refuses what is wrong whatever the source."""
    choices = {"factor": factor, "fps": fps, "slow": slow}
    given = {name: value for name, value in choices.items() if value is not None} or {"factor": 2}
    if "factor" in given and len(given) > 1:
        raise InputError(f"give factor alone, or fps, slow or both, not {' and '.join(given)}")
    numbers = {}
    for name, value in given.items():
        if name == "fps":
            numbers[name] = frame_rate(name, value)
            _check_rate(name, value, numbers[name])
        else:
            numbers[name] = positive_fraction(name, value)
            _check_factor(name, value, numbers[name])
    name = next(iter(given))
    return name, given[name], numbers[name]


def _check_factor(name: str, value: Number, factor: Fraction, most: float = MAX_FACTOR) -> None:
    if factor > most:
        raise InputError(f"{name}={value} makes more than {most} frames for each source frame, the limit")
    if factor < 1 and name != "fps":
        raise InputError(f"{name} must be at least 1, not {value}")


def _check_rate(name: str, value: Number, rate: Fraction) -> None:
    if rate > MAX_RATE:
        raise InputError(f"{name}={value} gives too many frames a second; the limit is {MAX_RATE}")


class Retiming:
    """Takes `factor`, or `fps`, `slow` or both; with none, it doubles the rate.

    Unless `bounded`, frames that come after the end of `source` get their slots too.
    """

    def __init__(
        self,
        source: Timing,
        *,
        factor: Number | None = None,
        fps: Number | None = None,
        slow: Number | None = None,
        bounded: bool = False,
        most_factor: float = MAX_FACTOR,
    ) -> None:
        name, value, number = read_choice(factor, fps, slow)
        self.source, self._bounded = source, bounded
        self.stretch = Fraction(1) if slow is None else positive_fraction("slow", slow)
        self.factor = number * self.stretch / source.rate if name == "fps" else number
        asked = f"{value} with slow={slow}" if name == "fps" and slow is not None else value
        _check_factor(name, asked, self.factor, most_factor)
        rate = source.rate * self.factor / self.stretch
        _check_rate(name, value, rate)
        # An even source stays even where frames are lost. In an uneven one, each interval is divided.
        self._even = name == "fps" or source.tick * source.rate == 1
        if self._even:
            tick, frames = 1 / rate, math.ceil((source.end - source.start) * self.stretch * rate)
        else:
            tick, frames = source.tick * self.stretch / self.factor.numerator, math.ceil(source.frames * self.factor)
        self.output = Timing(rate, tick, source.start, self.shown_at(source.end), frames)

    def at_rate(self, fps: Number) -> "Retiming":
        """The same span and speed, at a lower rate."""
        most = math.ceil(self.factor)
        return Retiming(self.source, fps=fps, slow=self.stretch, bounded=self._bounded, most_factor=most)

    def shown_at(self, time: Fraction) -> Fraction:
        """The output's time for a moment of the source."""
        return self.source.start + (time - self.source.start) * self.stretch

    def slots(self, index: int, time: Fraction, duration: Fraction) -> Iterator[Slot]:
        """The output frames that fall while source frame `index` is shown."""
        for slot in self._slots(index, time, duration):
            if not self._bounded:
                yield slot
            elif (left := self.output.end - slot.time) > 0:
                yield slot if self._even else replace(slot, duration=min(slot.duration, left))

    def _slots(self, index: int, time: Fraction, duration: Fraction) -> Iterator[Slot]:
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
