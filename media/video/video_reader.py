"""Reads a video file as a stream of RGB frames with exact times."""

import heapq
import math
import struct
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from fractions import Fraction
from itertools import dropwhile, filterfalse, islice
from os import PathLike
from pathlib import Path

import av
from av.container import InputContainer

from ...errors import InputError
from ..limits import check_size
from ..notices import Notices
from . import clock
from .clip import Frame, Picture
from .colour import planes_to_rgb
from .frame_index import decode_packet, is_entry_point
from .opening import main_video, open_input
from .planes import Planes, StoredFrame, colour_of, display_matrix, mastering_display
from .probe import ends_inside_a_packet, exact, is_repeat, read_packets

_REORDER_WINDOW = 8  # frames


class VideoReader:
    """Iterates over the frames as they are stored: `picture` holds their rotation and aspect, which are not applied."""

    def __init__(self, path: str | PathLike[str], notices: Notices | None = None) -> None:
        self.path = Path(path)
        self.notices = Notices() if notices is None else notices
        with open_input(self.path) as container:
            stream = main_video(container, self.path)
            check_size(self.path, stream.codec_context.width, stream.codec_context.height)
            aspect = exact(stream.sample_aspect_ratio) or Fraction(1)
            if ends_inside_a_packet(container):
                self.notices.add(f"{self.path} ends inside a packet, so it may be truncated")
            if any(key.lower() == "alpha_mode" and value != "0" for key, value in stream.metadata.items()):
                self.notices.add(f"{self.path}: transparency is left out")  # WebM keeps it beside the frames
        self._packets = read_packets(self.path)
        self.timing = self._packets.timing
        for notice in self._packets.notices(self.path):
            self.notices.add(notice)
        if self._packets.evened is not None:
            self.notices.add(f"{self.path} is film with 3:2 pulldown; its frames are spaced evenly again")
        with closing(self._decode()) as frames:
            first = next(frames, None)
        if first is None:
            raise InputError(f"{self.path} holds no frames that can be decoded")
        self.picture = self._describe(first, aspect)

    def __iter__(self) -> Generator[Frame, None, None]:
        with closing(self.stored()) as frames:
            for frame in frames:
                yield Frame(planes_to_rgb(frame.planes).clamp_(0, 1), frame.time, frame.duration)

    def stored(self, start: Fraction | None = None) -> Generator[StoredFrame, None, None]:
        """The same frames, not converted to RGB. Some or all of those before the time `start` may be left out."""
        with closing(self._decode_on_threads(self._keyframe_before(start))) as decoded:
            timed = self._in_order(decoded)
            frame, time = next(timed)
            for following, next_time in timed:
                yield self._checked(frame, time, next_time - time)
                frame, time = following, next_time
            rest = self.timing.end - time
            yield self._checked(frame, time, rest if rest > 0 else self._period)

    @property
    def _period(self) -> Fraction:
        return max(1, round(1 / (self.timing.rate * self.timing.tick))) * self.timing.tick

    def _describe(self, frame: av.VideoFrame, aspect: Fraction) -> Picture:
        extras = {kind.name: bytes(data) for kind, data in frame.side_data.items()}
        colour = colour_of(frame)
        if data := extras.get("MASTERING_DISPLAY_METADATA"):
            colour = replace(colour, mastering_display=mastering_display(data))
        if data := extras.get("CONTENT_LIGHT_LEVEL"):
            colour = replace(colour, light_level="{},{}".format(*struct.unpack_from("2I", data)))
        if extras.keys() & {"DYNAMIC_HDR_PLUS", "DOVI_METADATA", "DOVI_RPU_BUFFER"}:
            self.notices.add(f"{self.path}: HDR10+ and Dolby Vision metadata is left out")
        if "A53_CC" in extras:
            self.notices.add(f"{self.path}: closed captions inside the video stream are left out")
        self._note_transparency(frame)
        if frame.interlaced_frame:
            self.notices.add(f"{self.path} is interlaced and is read as whole frames; deinterlace it first")
        return Picture(frame.width, frame.height, colour, aspect, display_matrix(frame))

    def _note_transparency(self, frame: av.VideoFrame) -> None:
        if frame.format.name == "bgra":  # every GIF decodes to this, so the values decide
            found = bool(frame.to_ndarray()[..., 3].min() < 255)
        else:
            found = any(component.is_alpha for component in frame.format.components)
        if found:
            self.notices.add(f"{self.path}: transparency is left out")

    def _keyframe_before(self, time: Fraction | None) -> int | None:
        """Its stamp, if decoding can begin there."""
        if time is None or not self._packets.trusted:
            return None
        keys = self._packets.keys[1:]
        if not len(keys := keys[keys <= float((time - self._period) / self._packets.unit)]):
            return None
        with closing(self._decode(int(keys[-1]))) as frames:
            first = next(frames, None)
        return first.pts if first is not None and first.pts == keys[-1] and is_entry_point(first) else None

    def _packets_from(self, container: InputContainer, keyframe: int | None) -> Iterator[av.Packet]:
        stream = main_video(container, self.path)
        packets = filterfalse(is_repeat, clock.demux(container, [stream]))
        if keyframe is None:
            return packets
        decode_packet(next(packets))  # it names the encoder, whose quirks FFmpeg follows
        stream.codec_context.flush_buffers()
        return dropwhile(lambda packet: packet.pts != keyframe, packets)

    def _decode_on_threads(self, keyframe: int | None) -> Generator[av.VideoFrame, None, None]:
        """Frame threads can lose the good frames behind a damaged one, so at the first damage `_decode` takes over."""
        given = 0
        last_packet = last_frame = -math.inf
        with open_input(self.path) as container, suppress(av.FFmpegError):
            main_video(container, self.path).codec_context.thread_type = "AUTO"
            for packet in self._packets_from(container, keyframe):
                frames = packet.decode()
                if packet.is_corrupt or any(frame.is_corrupt for frame in frames):
                    break
                if packet.size and not packet.is_discard:
                    last_packet = max(last_packet, math.inf if packet.pts is None else packet.pts)
                for frame in frames:
                    last_frame = last_frame if frame.pts is None else max(last_frame, frame.pts)
                    given += 1
                    yield frame
            else:
                if given >= self.timing.frames or last_frame >= last_packet:  # PyAV hides errors while draining
                    return
        with closing(self._decode(keyframe)) as again:
            yield from islice(again, given, None)

    def _decode(self, keyframe: int | None = None) -> Generator[av.VideoFrame, None, None]:
        with open_input(self.path) as container:
            damaged = 0
            for packet in self._packets_from(container, keyframe):
                try:
                    frames = packet.decode()
                except av.FFmpegError as error:
                    if isinstance(error, MemoryError):
                        raise
                    damaged += 1
                    continue
                damaged += packet.is_corrupt or any(frame.is_corrupt for frame in frames)
                yield from frames
            if damaged:
                self.notices.add(f"{self.path}: {damaged} damaged packet(s); the other frames keep their times")

    def _in_order(self, frames: Iterator[av.VideoFrame]) -> Iterator[tuple[av.VideoFrame, Fraction]]:
        """Pair frames with rising times. Some files stamp them in decoding order, so nearby times are sorted."""
        start, tick = self.timing.start, self.timing.tick
        waiting: deque[av.VideoFrame] = deque()
        times: list[Fraction] = []
        shift = Fraction(0)
        latest = start - self._period
        given: Fraction | None = None
        for frame in frames:
            time = latest + self._period
            if (stamp := self._packets.stamp_of(frame)) is not None:
                stamped = start + round((stamp * self._packets.unit - start) / tick) * tick + shift
                if given is not None and stamped <= given:  # the clock restarts where streams were joined
                    self.notices.add(f"{self.path}: its timestamps jump back; the frames are played in order")
                    shift += time - stamped
                elif stamped not in times:
                    time = stamped
            latest = max(latest, time)
            waiting.append(frame)
            heapq.heappush(times, time)
            if len(waiting) > _REORDER_WINDOW:
                given = heapq.heappop(times)
                yield waiting.popleft(), given
        yield from zip(waiting, sorted(times), strict=True)

    def _checked(self, frame: av.VideoFrame, time: Fraction, duration: Fraction) -> StoredFrame:
        if (frame.width, frame.height) != (self.picture.width, self.picture.height):
            raise InputError(
                f"{self.path} changes size from {self.picture.width}x{self.picture.height} "
                f"to {frame.width}x{frame.height} at {float(time):.3f} s; split or scale it first"
            )
        self._note_transparency(frame)
        return StoredFrame(Planes.of(frame), time, duration)
