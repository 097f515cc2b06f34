"""Two ways to find a video's frame by its number: by its timestamp where that can be trusted, else by its content."""

import zlib
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from itertools import chain, dropwhile, islice
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer
from av.video.frame import PictureType
from numpy.typing import NDArray

from . import clock
from .opening import main_video, open_input, packets_of
from .planes import Planes
from .probe import Packets, is_repeat

Numbered = Generator[tuple[int, av.VideoFrame], None, None]

_SEEKS_BY_BYTE = ("mpegts", "mpeg", "mpegvideo", "h264", "hevc", "m4v", "vc1")
_MOST_LEADING = 32  # frames that may come out between a seek and its keyframe


class MisleadingStamps(Exception):
    """Sound packets gave other frames than their timestamps promised."""


class StampIndex:
    """Each packet is one frame, and they are shown in the order of their timestamps. A lost one keeps its number."""

    def __init__(self, path: Path, packets: Packets) -> None:
        self.path, self.times = path, packets.seconds()
        self._stamps = packets.stamps - packets.shifts[0]  # as the file has them
        self.keyframes = np.union1d([0], np.searchsorted(packets.stamps, packets.keys[1:]))
        self.tolerates_gaps = False

    def decode(self, keyframe: int) -> Numbered:
        """The frames from this keyframe on, or from an earlier one if decoding cannot start there."""
        for start in _with_fallbacks(self.keyframes, keyframe):
            with _opened(self.path, primed=start > 0) as (container, stream):
                packets = self._packets_from(container, stream, start) if start else packets_of(container, [stream])
                frames = self._numbered(packets, start)
                first = next(frames, None)
                if first and (not start or (first[0] == start and is_entry_point(first[1]))):
                    yield from chain([first], frames)
                    return

    def _packets_from(self, container: InputContainer, stream: av.VideoStream, start: int) -> Iterable[av.Packet]:
        """Some containers seek past the target, so the keyframe before it is tried too."""
        stamp = self._stamps[start]
        for mark in _with_fallbacks(self.keyframes, start)[:2]:
            with suppress(av.FFmpegError):
                container.seek(int(self._stamps[mark]), stream=stream)
                packets = packets_of(container, [stream])
                for packet in packets:
                    if packet.is_keyframe and packet.pts is not None and packet.pts >= stamp:
                        if packet.pts == stamp:
                            return chain([packet], packets)
                        break
        return ()

    def _numbered(self, packets: Iterable[av.Packet], start: int) -> Numbered:
        position, damaged = start - 1, False
        for packet in packets:
            frames = decode_packet(packet)
            damaged |= frames is None or packet.is_corrupt
            for frame in frames or ():
                rank = position + 1 if frame.pts is None else int(np.searchsorted(self._stamps, frame.pts))
                if position < start and start and rank != start:
                    if rank < start:  # an open GOP begins with frames that need the one before
                        continue
                    return
                if rank != position + 1 and not (damaged or self.tolerates_gaps):
                    raise MisleadingStamps
                if position < rank < len(self.times):
                    position = rank
                    yield rank, frame


class ContentIndex:
    """Decodes the whole file once, and keeps a checksum of each frame. After a seek, each frame must match its own."""

    def __init__(self, path: Path, packets: Packets) -> None:
        self.path = path
        checksums: list[int] = []
        stamps: list[int | None] = []
        self._places: dict[int, tuple[int, int]] = {}  # each keyframe's position in the file, and its time there
        place, position = None, 0
        with _opened(path, primed=False) as (container, stream):
            for packet in clock.demux(container, [stream]):
                position = position if packet.pos is None else packet.pos
                if packet.is_keyframe:
                    place = position, packet.dts or packet.pts or 0
                for frame in decode_packet(packet) or ():
                    if place and is_entry_point(frame):
                        self._places[len(checksums)], place = place, None
                    checksums.append(_checksum(frame))
                    stamps.append(packets.stamp_of(frame))
        self._checksums = np.array(checksums, np.uint32)
        self.keyframes = np.union1d([0], list(self._places)).astype(np.int64)
        self.times = packets.seconds(stamps)

    def decode(self, keyframe: int) -> Numbered:
        """The frames from this keyframe on, or from an earlier one if decoding cannot start there."""
        given = -1
        for start in _with_fallbacks(self.keyframes, keyframe):
            with closing(self._verified(start)) as frames:
                for position, frame in frames:
                    if position > given:
                        given = position
                        yield position, frame
            if given == len(self.times) - 1:
                return

    def _verified(self, start: int) -> Numbered:
        """Ends early at a frame that is not the one which decoding from the file's start gave."""
        with _opened(self.path, primed=start > 0) as (container, stream):
            if not start:
                yield from enumerate(islice(_frames(packets_of(container, [stream])), len(self.times)))
                return
            position, time = self._places[start]
            try:
                if container.format.name in _SEEKS_BY_BYTE:
                    container.seek(position, unsupported_byte_offset=True)
                else:
                    container.seek(time, stream=stream)
            except av.FFmpegError:
                return
            frames = _frames(
                dropwhile(lambda packet: (packet.pos or position) < position, packets_of(container, [stream]))
            )
            matching = (frame for frame in islice(frames, _MOST_LEADING) if _checksum(frame) == self._checksums[start])
            if (first := next(matching, None)) is None:
                return
            yield start, first
            for number, frame in zip(range(start + 1, len(self.times)), frames, strict=False):
                if _checksum(frame) != self._checksums[number]:
                    return
                yield number, frame


def is_entry_point(frame: av.VideoFrame) -> bool:
    """By the decoder's word. Containers also flag the start of a gradual refresh, or simply every frame."""
    return frame.key_frame and frame.pict_type in (PictureType.I, PictureType.NONE) and not frame.is_corrupt


def decode_packet(packet: av.Packet) -> list[av.VideoFrame] | None:
    """None if the packet is damaged."""
    try:
        return [] if is_repeat(packet) else [frame for frame in packet.decode() if isinstance(frame, av.VideoFrame)]
    except av.FFmpegError as error:
        if isinstance(error, MemoryError):
            raise
        return None


def _frames(packets: Iterable[av.Packet]) -> Iterator[av.VideoFrame]:
    return (frame for packet in packets for frame in decode_packet(packet) or ())


def _with_fallbacks(keyframes: NDArray, keyframe: int) -> list[int]:
    """This keyframe, the one before, and the file's start."""
    before = int(keyframes[max(int(np.searchsorted(keyframes, keyframe)) - 1, 0)])
    return list(dict.fromkeys([keyframe, before, 0]))


@contextmanager
def _opened(path: Path, primed: bool) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    with open_input(path) as container:
        stream = main_video(container, path)
        stream.codec_context.thread_count = 1  # callers work in parallel themselves
        if primed:  # the first packet names the encoder, whose quirks FFmpeg follows: packed B-frames, x264's 4:4:4
            decode_packet(next(packets_of(container, [stream])))
            stream.codec_context.flush_buffers()
        yield container, stream


def _checksum(frame: av.VideoFrame) -> int:
    total = 0
    for plane in Planes.of(frame).arrays:
        total = zlib.crc32(np.ascontiguousarray(plane).data, total)
    return total
