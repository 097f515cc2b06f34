"""Writes a stream of RGB frames to a video file."""

import math
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from fractions import Fraction
from os import PathLike
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import av

from ...errors import InputError
from ..files.publishing import published
from ..limits import check_size
from ..notices import Notices
from .clip import Frame, Picture, Timing
from .colour import rgb_to_planes
from .formats import CODECS, choose_codec, choose_colour, choose_container, encoder_options
from .opening import open_input
from .planes import StoredFrame
from .tracks import Placement, Tracks

_MAX_CLOCK = 10_000_000  # ticks a second; MP4 stores the length of a frame in 31 bits


class VideoWriter:
    """A context manager: entering refuses what cannot be written, and leaving without an error publishes the file.

    Sound, subtitles, chapters and tags come from the file `source`. A `stretch` other than 1 slows them, and drops
    the sound unless `stretch_sound`. An `excerpt` takes only what lies within `timing`, and starts at zero.
    """

    def __init__(
        self,
        path: str | PathLike[str],
        picture: Picture,
        timing: Timing,
        *,
        source: str | PathLike[str] | None = None,
        stretch: Fraction = Fraction(1),
        codec: str | None = None,
        crf: int | None = None,
        overwrite: bool = False,
        notices: Notices | None = None,
        stretch_sound: bool = False,
        excerpt: bool = False,
    ) -> None:
        self.path = Path(path)
        self.notices = Notices() if notices is None else notices
        self.frames = 0
        check_size(self.path, picture.width, picture.height)
        self._picture, self._timing, self._overwrite = picture, timing, overwrite
        self._source = None if source is None else Path(source)
        self._container = choose_container(self.path)
        self._codec = choose_codec(self.path, codec, picture.colour.depth)
        if picture.width * picture.height < (fewest := CODECS[self._codec].fewest_pixels):
            raise InputError(
                f"codec {self._codec} needs frames of {fewest} pixels or more, and those for {self.path} are "
                f"{picture.width}x{picture.height}; choose another"
            )
        self.colour, self._pixel_format = choose_colour(self._codec, picture, self.notices)
        self._options = encoder_options(self._codec, crf, self.colour, self.notices)
        self._clock = _clock(timing)
        # MP4 would hide whatever lies before zero.
        self._delay = -timing.start if excerpt else max(-timing.start, Fraction(0))
        end = timing.start + (timing.end - timing.start) / stretch if excerpt else None
        self._placement = Placement(timing.start, end, self._delay, stretch, stretch_sound)
        self._lengths: dict[int | None, int] = {}  # by timestamp, of the frames inside the encoder
        self._last: Fraction | None = None
        self._last_stamp = -(2**63)
        self._tracks: Tracks | None = None

    def __enter__(self) -> Self:
        with ExitStack() as stack, naming_the_file(self.path):
            partial = stack.enter_context(published(self.path, self._source, self._overwrite))
            options = {}
            if self._container.muxer in ("mp4", "mov"):
                # The default timescale would round a late start to milliseconds.
                options = {"movflags": "+faststart", "movie_timescale": str(self._clock)}
            self._output = av.open(str(partial), "w", format=self._container.muxer, container_options=options)
            stack.callback(self._abandon)
            self._stream = self._add_video()
            if self._source is not None:
                source = stack.enter_context(open_input(self._source))
                self._tracks = Tracks(source, self._output, self._container, self._placement, self.notices)
            self._output.start_encoding()
            self._stack = stack.pop_all()
        return self

    def write(self, frame: Frame) -> None:
        shape = (3, self._picture.height, self._picture.width)
        if frame.pixels.shape != shape:
            raise InputError(f"frames for {self.path} must be shaped {shape}, not {tuple(frame.pixels.shape)}")
        self.write_stored(StoredFrame(rgb_to_planes(frame.pixels.clamp(0, 1), self.colour), frame.time, frame.duration))

    def write_stored(self, frame: StoredFrame) -> None:
        """Write planes that have the size of `picture` and are stored as `colour`."""
        if self._last is not None and frame.time <= self._last:
            raise InputError(f"frames for {self.path} must have rising times, but {frame.time} follows {self._last}")
        stored = frame.planes.to_frame(self.colour)
        self._last = frame.time
        self._last_stamp = max(round((frame.time + self._delay) * self._clock), self._last_stamp + 1)
        stored.pts, stored.time_base = self._last_stamp, Fraction(1, self._clock)
        self._lengths[stored.pts] = max(1, round(frame.duration * self._clock))
        with naming_the_file(self.path):
            self._encode(stored)
        self.frames += 1

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is not None:
            self._stack.__exit__(kind, error, traceback)
            return
        with self._stack, naming_the_file(self.path):
            if not self.frames:
                raise InputError(f"no frames were written to {self.path}")
            self._encode(None)
            if self._tracks is not None:
                self._tracks.advance(None)
            self._output.close()

    def _add_video(self) -> av.VideoStream:
        picture, colour = self._picture, self.colour
        if self._codec == "av1":
            os.environ.setdefault("SVT_LOG", "1")  # the only way to stop SVT-AV1 printing its settings to stderr
        rate = self._timing.rate.limit_denominator(1_000_000)
        stream: Any = self._output.add_stream(
            CODECS[self._codec].encoder, rate, self._options, time_base=Fraction(1, self._clock)
        )
        encoder = stream.codec_context
        encoder.width, encoder.height, encoder.pix_fmt = picture.width, picture.height, self._pixel_format
        encoder.colorspace, encoder.color_range = colour.matrix, colour.range
        encoder.color_primaries, encoder.color_trc = colour.primaries, colour.transfer
        encoder.sample_aspect_ratio = picture.pixel_aspect
        encoder.thread_type = "AUTO"
        stream.set_display_matrix(picture.display_matrix)
        if self._container.muxer in ("mp4", "mov"):
            if self._timing.tick * self._timing.rate != 1:
                encoder.max_b_frames = 0  # with uneven times, reordering makes the header state the wrong duration
            if self._codec == "hevc":
                encoder.codec_tag = "hvc1"  # Apple's players refuse the default
        elif picture.pixel_aspect != 1 and self._codec not in ("h264", "hevc"):
            # PyAV cannot set Matroska's own field, so only a bitstream can carry it.
            self.notices.add(f"the pixel aspect {picture.pixel_aspect} is left out of {self._codec} in {self.path}")
        try:
            encoder.open()
        except av.FFmpegError as error:
            raise InputError(
                f"codec {self._codec} cannot write {picture.width}x{picture.height} {self._pixel_format} at "
                f"{float(rate):g} frames a second to {self.path}; choose another"
            ) from error
        return stream

    def _encode(self, frame: av.VideoFrame | None) -> None:
        for packet in self._stream.encode(frame):
            packet.duration = self._lengths.pop(packet.pts, 0)
            if self._tracks is not None and packet.dts is not None:
                self._tracks.advance(Fraction(packet.dts, self._clock))
            self._output.mux(packet)

    def _abandon(self) -> None:
        with suppress(av.FFmpegError):  # it would hide the error that ended the work
            self._output.close()


@contextmanager
def naming_the_file(path: Path) -> Iterator[None]:
    try:
        yield
    except av.FFmpegError as error:
        kind = OSError if isinstance(error, OSError) else InputError
        raise kind(f"cannot write {path}: {error.strerror}") from error


def _clock(timing: Timing) -> int:
    """Ticks a second: a number at which every time is whole, unless that is too large."""
    for clock in (math.lcm(timing.tick.denominator, timing.start.denominator), timing.tick.denominator):
        if clock <= _MAX_CLOCK:
            return clock * math.ceil(10_000 / clock)  # fine enough for the other tracks' starts
    return _MAX_CLOCK
