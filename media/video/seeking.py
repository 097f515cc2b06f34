"""Reads any frames of a video by number, decoding only from the keyframe before them."""

from array import array
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import chain
from os import PathLike
from pathlib import Path

import av
import numpy as np
import torch
from av.container import InputContainer
from torch import Tensor

from ...errors import InputError
from ..files.listing import VIDEO_SUFFIXES
from ..limits import check_size
from .clip import orientation
from .colour import to_rgb
from .planes import display_matrix
from .probe import main_video, open_input, probe

__all__ = ["VIDEO_SUFFIXES", "SeekingReader"]


class SeekingReader:
    """Frames are numbered in the order shown, and come upright as uint8 RGB shaped (3, height, width).

    No file stays open between calls, so threads and forked loader workers can share a reader.
    """

    def __init__(self, path: str | PathLike[str]) -> None:
        self.path = Path(path)
        timing = probe(self.path)
        stamps, keys = array("q"), array("q")
        with open_input(self.path) as container:
            stream = main_video(container, self.path)
            check_size(self.path, stream.codec_context.width, stream.codec_context.height)
            reorders = stream.codec_context.has_b_frames
            tick = float(stream.time_base or 0)
            for packet in container.demux(stream):
                if packet.size and packet.pts is not None and not packet.is_discard:
                    if packet.is_keyframe and stamps:
                        keys.append(packet.pts)
                    stamps.append(packet.pts)
        self._stamps = np.unique(stamps)
        seekable = len(self._stamps) == timing.frames and bool((np.diff(keys) > 0).all())
        # Some files stamp their frames in decoding order. Those are counted from each keyframe instead.
        self._counted = not seekable or (reorders and np.array_equal(stamps, self._stamps))
        self.keyframes = np.union1d([0], np.searchsorted(self._stamps, keys if seekable else []))
        self.times = self._stamps * tick if seekable else np.arange(timing.frames) / float(timing.rate)

        with closing(self._decode(0)) as decoded:
            _, first = next(decoded, (0, None))
        if first is None:
            raise InputError(f"{self.path} holds no frames that can be decoded")
        self._stored_size = first.width, first.height
        self._transposed, self._flips = orientation(display_matrix(first))
        self.width, self.height = self._stored_size[::-1] if self._transposed else self._stored_size

    def __len__(self) -> int:
        return len(self.times)

    def read(self, indices: Sequence[int]) -> Tensor:
        """Stack these frames, which may repeat and come in any order. A lost one is replaced by a neighbour."""
        wanted = sorted(set(indices))
        found = dict(zip(wanted, self.frames(wanted), strict=True))
        return torch.stack([self._nearest(index) if (frame := found[index]) is None else frame for index in indices])

    def frames(self, indices: Iterable[int]) -> Generator[Tensor | None, None, None]:
        """Yield the frames of rising `indices`, and None for one that damage has lost."""
        decoded: Generator[tuple[int, av.VideoFrame], None, None] | None = None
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
        return self._nearest(keyframe - 1) if shown is None else self._convert(shown)

    def _decode(self, keyframe: int) -> Generator[tuple[int, av.VideoFrame], None, None]:
        """Yield numbered frames from a keyframe to the end."""
        position = keyframe - 1
        with closing(self._packets(keyframe)) as packets:
            for frame in chain.from_iterable(map(_decode_packet, packets)):
                ranked = position + 1 if frame.pts is None else int(np.searchsorted(self._stamps, frame.pts))
                if keyframe and ranked < keyframe:  # an open GOP begins with frames that need the previous GOP
                    continue
                if self._counted and (ranked == 0 or ranked != self._keyframe_before(ranked)):
                    ranked = position + 1
                if position < ranked < len(self):
                    position = ranked
                    yield position, frame

    def _packets(self, keyframe: int) -> Generator[av.Packet, None, None]:
        # Some containers seek past the target. Then an earlier keyframe is tried, and last the start of the file.
        for mark in (keyframe, self._keyframe_before(max(keyframe - 1, 0)), 0):
            with open_input(self.path) as container:
                stream = main_video(container, self.path)
                stream.codec_context.thread_count = 1  # callers work in parallel themselves
                packets = self._packets_from(container, stream, mark, keyframe)
                if packets is not None:
                    yield from packets
                    return
        raise InputError(f"{self.path} has changed since it was first read")

    def _packets_from(
        self, container: InputContainer, stream: av.VideoStream, mark: int, keyframe: int
    ) -> Iterator[av.Packet] | None:
        if keyframe:
            # Decode the first packet: FFmpeg reads x264's version from it, which changes how 4:4:4 is decoded.
            _decode_packet(next(container.demux(stream)))
            stream.codec_context.flush_buffers()
        if mark:
            try:
                container.seek(int(self._stamps[mark]), stream=stream)
            except av.FFmpegError:
                return None
        packets = container.demux(stream)
        if not keyframe:
            return packets
        for packet in packets:
            if packet.is_keyframe and packet.pts is not None and packet.pts >= self._stamps[keyframe]:
                return chain([packet], packets) if packet.pts == self._stamps[keyframe] else None
        return None

    def _convert(self, frame: av.VideoFrame) -> Tensor:
        if (frame.width, frame.height) != self._stored_size:
            raise InputError(f"{self.path} changes size to {frame.width}x{frame.height}")
        pixels = to_rgb(frame).mul_(255).round_().byte()
        if self._transposed:
            pixels = pixels.transpose(1, 2)
        return (pixels.flip(self._flips) if self._flips else pixels).contiguous()


def _decode_packet(packet: av.Packet) -> list[av.VideoFrame]:
    try:
        return [frame for frame in packet.decode() if isinstance(frame, av.VideoFrame)]
    except av.FFmpegError as error:
        if isinstance(error, MemoryError):
            raise
        return []
