"""Writes a stream of frames to a GIF that loops, with a palette of its own for each frame."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np

from ..files.publishing import published
from ..limits import MAX_GIF_RATE
from .clip import Colour, Picture, Timing, orientation, upright
from .planes import StoredFrame
from .video_writer import naming_the_file

_TICK = Fraction(1, 100)  # the unit of a GIF's delays
_SHORTEST = round(1 / (MAX_GIF_RATE * _TICK))


class GifWriter:
    """Takes frames inside `opened()`. One that follows another too soon for browsers is left out."""

    def __init__(self, path: Path, picture: Picture, timing: Timing, overwrite: bool = False) -> None:
        self.path, self.colour = path, Colour()
        self._picture, self._start, self._overwrite = picture, timing.start, overwrite
        self._last, self._end = -_SHORTEST, 0
        self._waiting: Any = None

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Leaving without an error publishes the file."""
        size = self._picture.width, self._picture.height
        width, height = size[::-1] if orientation(self._picture.display_matrix)[0] else size
        with published(self.path, overwrite=self._overwrite) as partial, ExitStack() as stack:
            with naming_the_file(self.path):
                self._output = av.open(str(partial), "w", format="gif")
                stack.callback(self._abandon)
                self._stream: Any = self._output.add_stream("gif", width=width, height=height, time_base=_TICK)
                self._stream.pix_fmt = "pal8"
                self._palettes = _palette_graph(width, height)
            yield
            with naming_the_file(self.path):
                self._encode(None)
                self._mux(None)
                self._output.close()

    def write_stored(self, frame: StoredFrame) -> None:
        stamp, self._end = (round((time - self._start) / _TICK) for time in (frame.time, frame.time + frame.duration))
        if stamp - self._last < _SHORTEST:
            return
        pixels = np.ascontiguousarray(upright(frame.planes.arrays[0], self._picture.display_matrix))
        stored = av.VideoFrame.from_ndarray(pixels, "rgb24")
        stored.pts, stored.time_base, self._last = stamp, _TICK, stamp
        with naming_the_file(self.path):
            self._encode(stored)

    def _encode(self, frame: av.VideoFrame | None) -> None:
        self._palettes.push(frame)
        with suppress(av.BlockingIOError, av.EOFError):  # the graph has no more for now, or at all
            while True:
                for packet in self._stream.encode(self._palettes.pull()):
                    self._mux(packet)

    def _mux(self, following: Any) -> None:
        """Each packet waits for the next, which tells how long it is shown."""
        if self._waiting is not None:
            end = self._end if following is None else following.pts
            self._waiting.duration = max(end - self._waiting.pts, _SHORTEST)
            self._output.mux(self._waiting)
        self._waiting = following

    def _abandon(self) -> None:
        with suppress(av.FFmpegError):  # it would hide the error that ended the work
            self._output.close()


def _palette_graph(width: int, height: int) -> av.filter.Graph:
    """An ordered dither stays in place from frame to frame, where error diffusion would crawl."""
    graph = av.filter.Graph()
    source = graph.add_buffer(width=width, height=height, format=av.VideoFormat("rgb24"), time_base=_TICK)
    split, sink = graph.add("split"), graph.add("buffersink")
    choose, use = (
        graph.add("palettegen", "stats_mode=single"),
        graph.add("paletteuse", "new=1:dither=bayer:bayer_scale=4"),
    )
    source.link_to(split)
    split.link_to(use, 0, 0)
    split.link_to(choose, 1, 0)
    choose.link_to(use, 0, 1)
    use.link_to(sink)
    graph.configure()
    return graph
