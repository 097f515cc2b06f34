"""Opens a video file, with errors that name it."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import av
from av.container import InputContainer
from av.stream import Stream

from ...errors import InputError

# Old files have tags that are not UTF-8. PyAV 19 accepts them without this argument, but needs Python 3.12.
_LENIENT_TAGS: dict[str, Any] = {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}


def open_input(path: Path) -> InputContainer:
    try:
        # FFmpeg would take the start of a relative name with a colon for a protocol.
        return av.open(str(path.absolute()), **_LENIENT_TAGS)
    except av.FFmpegError as error:
        if isinstance(error, FileNotFoundError | PermissionError):
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise InputError(f"{path} is not a video, or is truncated or damaged: {error.strerror}") from error


def packets_of(container: InputContainer, streams: Sequence[Stream]) -> Iterator[av.Packet]:
    """If a track first appears midway, PyAV may fail to flush it, after it has flushed those that it knows."""
    with suppress(IndexError):
        yield from container.demux(streams)


def main_video(container: InputContainer, path: Path) -> av.VideoStream:
    """The first that is no cover. An animated AVIF has a still image before its frames."""
    moves = any(stream.frames > 1 for stream in container.streams.video)
    for stream in container.streams.video:
        if not stream.disposition & av.stream.Disposition.attached_pic and not (moves and stream.frames == 1):
            if stream.codec_context is None:
                raise InputError(f"{path} is in a video codec that PyAV cannot decode")
            return stream
    raise InputError(f"{path} holds no video")
