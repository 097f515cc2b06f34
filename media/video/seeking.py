"""Reads any frames of a video by number, decoding only from the keyframe before them."""

import functools
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from os import PathLike
from pathlib import Path

import av
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...errors import InputError
from ..files.listing import VIDEO_SUFFIXES
from ..limits import check_size
from ..notices import logger
from .clip import orientation
from .colour import to_rgb
from .frame_index import ContentIndex, MisleadingStamps, Numbered, StampIndex
from .opening import main_video, open_input
from .planes import display_matrix
from .probe import read_packets

__all__ = ["VIDEO_SUFFIXES", "SeekingReader"]


class SeekingReader:
    """Frames are numbered as decoding the whole file gives them, and come upright as uint8 RGB (3, height, width).

    No file stays open between calls, so threads and forked loader workers can share a reader.
    """

    def __init__(self, path: str | PathLike[str]) -> None:
        self.path = Path(path)
        with open_input(self.path) as container:
            decoder = main_video(container, self.path).codec_context
            check_size(self.path, decoder.width, decoder.height)
            may_be_fields = decoder.name == "h264"
        self._packets = read_packets(self.path)
        self._index: StampIndex | ContentIndex
        first = None
        if self._packets.trusted:
            self._index = StampIndex(self.path, self._packets)
            first = self._first_frame()
        if first is None or (may_be_fields and first.interlaced_frame):  # then a packet can be half a frame
            self._index = ContentIndex(self.path, self._packets)
            first = self._first_frame()
        if first is None:
            raise InputError(f"{self.path} holds no frames that can be decoded")
        for notice in self._packets.notices(self.path):
            _notify_once(notice)
        self.times = self._index.times
        self._stored_size = first.width, first.height
        self._transposed, self._flips = orientation(display_matrix(first))
        self.width, self.height = self._stored_size[::-1] if self._transposed else self._stored_size

    @property
    def keyframes(self) -> NDArray[np.int64]:
        return self._index.keyframes

    def __len__(self) -> int:
        return len(self.times)

    def read(self, indices: Sequence[int]) -> Tensor:
        """Stack these frames, which may repeat and come in any order. A lost one is replaced by a neighbour."""
        wanted = sorted(set(indices))
        found = dict(zip(wanted, self.frames(wanted), strict=True))
        return torch.stack([self._nearest(index) if (frame := found[index]) is None else frame for index in indices])

    def frames(self, indices: Iterable[int]) -> Generator[Tensor | None, None, None]:
        """Yield the frames of rising `indices`, and None for one that damage has lost."""
        decoded: Numbered | None = None
        position, frame = -1, None
        try:
            for index in indices:
                if not 0 <= index < len(self):
                    raise IndexError(f"{self.path} has {len(self)} frames, so none with the number {index}")
                keyframe = self._keyframe_before(index)
                if decoded is None or keyframe > position + 1:
                    if decoded is not None:
                        decoded.close()
                    decoded = self._decode(keyframe)
                while position < index:
                    position, frame = next(decoded, (len(self), None))
                yield self._convert(frame) if frame is not None and position == index else None
        finally:
            if decoded is not None:
                decoded.close()

    def _keyframe_before(self, index: int) -> int:
        return int(self.keyframes[np.searchsorted(self.keyframes, index, "right") - 1])

    def _nearest(self, index: int) -> Tensor:
        """The last good frame before a lost one, or else the first of all."""
        shown = None
        keyframe = self._keyframe_before(index)
        with closing(self._decode(keyframe)) as decoded:
            for position, frame in decoded:
                if shown is None or position < index:
                    shown = frame
                if position >= index:
                    break
        if shown is None and not keyframe:
            raise InputError(f"{self.path} has changed since it was first read")
        return self._nearest(keyframe - 1) if shown is None else self._convert(shown)

    def _first_frame(self) -> av.VideoFrame | None:
        with closing(self._index.decode(0)) as frames:
            try:
                return next(frames, (0, None))[1]
            except MisleadingStamps:
                return None

    def _decode(self, keyframe: int) -> Numbered:
        """Yield numbered frames to the end, from this keyframe or an earlier one."""
        index, given = self._index, keyframe - 1
        try:
            with closing(index.decode(keyframe)) as frames:
                for position, frame in frames:
                    given = max(given, position)
                    yield position, frame
        except MisleadingStamps:
            assert isinstance(index, StampIndex)
            by_content = ContentIndex(self.path, self._packets)
            if len(by_content.times) == len(self):
                self._index = by_content
            else:  # frames are lost, and the others keep the numbers that callers already hold
                index.tolerates_gaps = True
            with closing(self._index.decode(self._keyframe_before(given + 1))) as frames:
                yield from (each for each in frames if each[0] > given)

    def _convert(self, frame: av.VideoFrame) -> Tensor:
        if (frame.width, frame.height) != self._stored_size:
            raise InputError(f"{self.path} changes size to {frame.width}x{frame.height}")
        pixels = to_rgb(frame).mul_(255).round_().byte()
        if self._transposed:
            pixels = pixels.transpose(1, 2)
        return (pixels.flip(self._flips) if self._flips else pixels).contiguous()


@functools.lru_cache(maxsize=4096)
def _notify_once(message: str) -> None:
    """Training opens a video anew for each of its clips."""
    logger.warning(message)
