"""Converts a sound track that the output's container cannot hold."""

from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import av


class SoundConverter:
    """Encodes decoded frames to `target`. Their channels and rate may change midway, as in broadcasts."""

    def __init__(self, target: av.AudioStream, start: Fraction) -> None:
        self._target, self._end = target, start
        self._setup: tuple[str, str, int] | None = None
        self._resampler: av.AudioResampler | None = None

    def encode(self, frame: av.AudioFrame, unit: Fraction) -> Iterator[av.Packet]:
        """`unit` is that of the frame's `pts`."""
        # The last frame of WMA has no time, and the encoder would put it back at the start.
        time = self._end if frame.pts is None else frame.pts * unit
        self._end = time + Fraction(frame.samples, frame.sample_rate)
        frame.pts, frame.time_base = round(time * frame.sample_rate), Fraction(1, frame.sample_rate)
        setup = frame.format.name, frame.layout.name, frame.sample_rate
        if setup != self._setup:
            yield from self._resample(None)
            encoder: Any = self._target.codec_context
            self._setup, self._resampler = setup, av.AudioResampler(encoder.format, encoder.layout, encoder.rate)
        yield from self._resample(frame)

    def finish(self) -> Iterator[av.Packet]:
        yield from self._resample(None)
        yield from self._target.encode(None)

    def _resample(self, frame: av.AudioFrame | None) -> Iterator[av.Packet]:
        for resampled in self._resampler.resample(frame) if self._resampler else ():
            if resampled is not None:  # with nothing to convert, PyAV hands back the None
                yield from self._target.encode(resampled)
