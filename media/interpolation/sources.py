"""Opens what is to be interpolated: a video, an animation or images, or a part of it, at the size asked for."""

import math
from collections.abc import Generator
from contextlib import closing
from dataclasses import replace
from fractions import Fraction
from os import PathLike
from pathlib import Path

from ...errors import InputError
from ..image.images import is_animated
from ..notices import Notices
from ..video.clip import Timing
from ..video.folder_reader import FolderReader
from ..video.planes import StoredFrame
from ..video.scaling import scaled_picture, scaled_planes
from ..video.video_reader import VideoReader
from ..video.webp_reader import WebpReader
from .cuts import NEIGHBOURS
from .request import Source, is_frames
from .retiming import Number

Reader = VideoReader | WebpReader | FolderReader

DEFAULT_SOURCE_FPS = 25


def open_reader(source: Source, source_fps: Number | None, notices: Notices) -> Reader:
    if not isinstance(source, str | PathLike) or is_frames(source):
        return FolderReader(source, DEFAULT_SOURCE_FPS if source_fps is None else source_fps, notices)
    return WebpReader(Path(source), notices) if is_animated(source, ("WEBP",)) else VideoReader(source, notices)


class Excerpt:
    """A reader's frames, scaled. `start` counts from its first frame; without it and `duration`, all are given."""

    def __init__(
        self, reader: Reader, start: Fraction | None, duration: Fraction | None, scale: Fraction, notices: Notices
    ) -> None:
        self._reader, self.path = reader, reader.path
        self.picture = scaled_picture(reader.picture, scale, reader.path)
        self.is_whole = start is None and duration is None
        self.timing = reader.timing if self.is_whole else _part(reader, start or Fraction(0), duration, notices)

    def stored(self) -> Generator[StoredFrame, None, None]:
        """A few frames after the end come too: the last one moves towards them, and they help to judge its cuts."""
        start, beyond = self.timing.start, 0
        with closing(self._reader.stored(None if self.is_whole else start)) as frames:
            for frame in frames:
                if not self.is_whole:
                    if (end := frame.time + frame.duration) <= start:
                        continue
                    if (beyond := beyond + (frame.time >= self.timing.end)) > NEIGHBOURS + 1:
                        return
                    frame = replace(frame, time=start, duration=end - start) if frame.time < start else frame
                yield replace(frame, planes=scaled_planes(frame.planes, self.picture))


def _part(reader: Reader, start: Fraction, duration: Fraction | None, notices: Notices) -> Timing:
    """Both ends move to the nearest frame, if the frames are even."""
    whole = reader.timing
    length = whole.end - whole.start
    if start >= length:
        raise InputError(f"start is {float(start):g} s, but {reader.path} lasts only {float(length):.3f} s")
    if duration is not None and start + duration > length + 1 / whole.rate:
        notices.add(f"{reader.path} ends {float(length - start):.3f} s after the start, sooner than duration asks")
    first = min(round(start / whole.tick), math.ceil(length / whole.tick) - 1) * whole.tick
    last = length if duration is None else min(first + max(round(duration / whole.tick), 1) * whole.tick, length)
    frames = math.ceil(whole.frames * (last - first) / length)
    return replace(whole, start=whole.start + first, end=whole.start + last, frames=frames)
