"""Converts a sound track that the output's container cannot hold, or that is to be slowed."""

import math
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import av


class SoundConverter:
    """Encodes decoded frames to `target`. Their channels and rate may change midway, as in broadcasts.

    With a `stretch`, their times have it already, and their samples get it here.
    """

    def __init__(self, target: av.AudioStream, start: Fraction, stretch: Fraction = Fraction(1)) -> None:
        self._target, self._end = target, start
        self._stretch = stretch
        self._stretcher = None if stretch == 1 else _Stretcher(target.codec_context, stretch)
        self._setup: tuple[str, str, int] | None = None
        self._resampler: av.AudioResampler | None = None
        self._last = -math.inf  # the latest packet's time

    def encode(self, frame: av.AudioFrame, unit: Fraction) -> Iterator[av.Packet]:
        """`unit` is that of the frame's `pts`."""
        # The last frame of WMA has no time, and the encoder would put it back at the start.
        time = self._end if frame.pts is None else frame.pts * unit
        self._end = time + Fraction(frame.samples, frame.sample_rate) * self._stretch
        frame.pts, frame.time_base = round(time / self._stretch * frame.sample_rate), Fraction(1, frame.sample_rate)
        setup = frame.format.name, frame.layout.name, frame.sample_rate
        if setup != self._setup:
            yield from self._resample(None)
            encoder: Any = self._target.codec_context
            self._setup, self._resampler = setup, av.AudioResampler(encoder.format, encoder.layout, encoder.rate)
        yield from self._resample(frame)

    def finish(self) -> Iterator[av.Packet]:
        yield from self._resample(None)
        for frame in self._stretcher.stretched(None) if self._stretcher else ():
            yield from self._packets(frame)
        yield from self._packets(None)

    def _resample(self, frame: av.AudioFrame | None) -> Iterator[av.Packet]:
        for resampled in self._resampler.resample(frame) if self._resampler else ():
            if resampled is not None:  # with nothing to convert, PyAV hands back the None
                for part in self._stretcher.stretched(resampled) if self._stretcher else [resampled]:
                    yield from self._packets(part)

    def _packets(self, frame: av.AudioFrame | None) -> Iterator[av.Packet]:
        """Frames that overlap, as where MPEG-PS stamps one too late, make the encoder's times fall back."""
        packet: Any
        for packet in self._target.encode(frame):
            packet.pts = packet.dts = self._last = max(packet.pts, self._last + 1)
            yield packet


class _Stretcher:
    """Slows sound that has the encoder's format, and keeps its pitch."""

    def __init__(self, encoder: Any, stretch: Fraction) -> None:
        self._stretch, self._rate = stretch, encoder.rate
        self._next: int | None = None  # the time of the next sample out, in samples
        self._end = 0  # of the sound so far, in samples out
        # atempo places each window of sound by its start, so its middle comes early, and it loses the last one.
        window = 2 ** math.ceil(math.log2(self._rate // 24))
        graph = self._graph = av.filter.Graph()
        form = {"format": encoder.format.name, "layout": encoder.layout.name}
        stages = max(1, math.ceil(math.log2(stretch)))  # each can at most halve the tempo
        graph.link_nodes(
            graph.add_abuffer(sample_rate=self._rate, time_base=Fraction(1, self._rate), **form),
            graph.add("aresample", "async=1"),  # fills gaps with silence, since atempo only counts samples
            graph.add("adelay", f"{round(window / 2 * (1 - 1 / stretch))}S:all=1"),
            graph.add("apad", f"pad_len={2 * window}"),
            *(graph.add("atempo", str(max(0.5, float(stretch) ** (-1 / stages)))) for _ in range(stages)),
            graph.add("aformat", sample_fmts=form["format"], channel_layouts=form["layout"]),
            graph.add("asetnsamples", f"n={window // 8}:p=0"),  # so that the padding can be left out again
            graph.add("abuffersink"),
        ).configure()

    def stretched(self, frame: av.AudioFrame | None) -> Iterator[av.AudioFrame]:
        """None gives what is left."""
        if frame is not None:
            start = (frame.pts or 0) * (frame.time_base or 0) * self._rate
            self._next = round(start * self._stretch) if self._next is None else self._next
            self._end = round((start + frame.samples) * self._stretch)
        if self._next is None:
            return
        self._graph.push(frame)
        while True:
            try:
                slow: Any = self._graph.pull()
            except (av.BlockingIOError, av.EOFError):
                return
            if frame is None and self._next >= self._end:
                return
            slow.pts, slow.time_base = self._next, Fraction(1, self._rate)
            self._next += slow.samples
            yield slow
