"""Learns a video's timing from its packets, since headers omit the frame count and misstate the rate."""

import re
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.container import InputContainer
from numpy.typing import NDArray

from ... import moves
from ...errors import InputError
from . import clock
from .clip import Timing
from .opening import main_video, open_input
from .pulldown import FIELD, FILM_RATE, without_pulldown

# These store when each frame is shown. For AVI, ASF and MPEG-PS, FFmpeg has to guess.
_STAMPED_FORMATS = ("mov,mp4,m4a,3gp,3g2,mj2", "matroska,webm", "mpegts", "flv", "yuv4mpegpipe")
# In these, a packet is one frame. MPEG-4 packs two into one, and VP8 has hidden ones.
_STAMPED_CODECS = ("h264", "hevc", "vp9", "av1", "mpeg2video", "ffv1")


@dataclass(frozen=True, eq=False)
class Packets:
    """What a video's packets say. The arrays count in `unit`, on the clock that `clock.demux` gives."""

    timing: Timing
    unit: Fraction
    stamps: NDArray[np.int64]  # rising
    evened: NDArray[np.int64] | None  # the same without pulldown, if they have one
    keys: NDArray[np.int64]  # of the packets that are flagged as keyframes
    shifts: list[int]  # see `clock.shifts`
    trusted: bool  # whether each stamp appears to be that of one frame

    def stamp_of(self, frame: av.VideoFrame) -> int | None:
        if (stamp := frame.pts) is None or self.evened is None:
            return stamp
        index = min(int(np.searchsorted(self.stamps, stamp)), len(self.stamps) - 1)
        return int(self.evened[index]) if self.stamps[index] == stamp else stamp

    def seconds(self, stamps: Sequence[int | None] | None = None) -> NDArray[np.floating]:
        """The times of the frames with these stamps, or of all. They are even unless the stamps tell them apart."""
        if stamps is None:
            return (self.stamps if self.evened is None else self.evened) * float(self.unit)
        if len(known := np.unique([stamp for stamp in stamps if stamp is not None])) == len(stamps):
            return known * float(self.unit)
        return float(self.timing.start) + np.arange(len(stamps)) / float(self.timing.rate)

    def notices(self, path: Path) -> list[str]:
        jumps = np.diff(self.shifts)
        ways = " and ".join(way for way, found in (("back", jumps > 0), ("ahead", jumps < 0)) if found.any())
        return [f"{path}: its timestamps jump {ways}; its {len(self.shifts)} pieces are played without gaps"] * bool(
            ways
        )


def exact(ratio: Any) -> Fraction | None:
    """PyAV 19 has a type of its own for ratios, whose products with each other are rounded to 32 bits."""
    return Fraction(ratio.numerator, ratio.denominator) if ratio else None


def is_repeat(packet: av.Packet) -> bool:
    """Theora shows a frame again with an empty packet. Unlike the one that ends a stream, it has a time."""
    return not packet.size and packet.pts is not None


def probe(path: Path) -> Timing:
    return read_packets(path).timing


def read_packets(path: Path) -> Packets:
    """Read through the file without decoding it. Raises if it is empty, or shorter than it claims."""
    with open_input(path) as container:
        stream = main_video(container, path)
        codec = stream.codec_context.codec.canonical_name
        tick = exact(stream.time_base) or Fraction(1, 90000)
        rate = exact(stream.guessed_rate or stream.average_rate) or Fraction(25)
        promised = min(stream.frames, len(stream.index_entries))
        is_mp4, cut_off, starts_with_key = "mp4" in container.format.name, False, False
        shown, keys = array("q"), array("q")
        packets = frames = last_length = 0
        latest: int | None = None
        file_end = Fraction(0)
        try:
            for packet in clock.demux(container, list(container.streams)):
                if is_repeat(packet) and packet.stream_index == stream.index and latest is not None:
                    last_length = max(last_length, (packet.pts or 0) + (packet.duration or 0) - latest)
                if not packet.size:
                    continue
                cut_off = is_mp4 and packet.is_corrupt  # the file ends inside it, which shows in fragmented files too
                if packet.pts is not None:
                    file_end = max(file_end, (packet.pts + (packet.duration or 0)) * packet.time_base)
                if packet.stream_index != stream.index:
                    continue
                starts_with_key |= not packets and packet.is_keyframe
                packets += 1
                if packet.is_discard or (codec == "vp8" and _is_hidden_vp8(packet)):
                    continue
                frames += 1
                if packet.pts is not None:
                    shown.append(packet.pts)
                    if packet.is_keyframe:
                        keys.append(packet.pts)
                    if latest is None or packet.pts > latest:
                        latest, last_length = packet.pts, packet.duration or 0
            shifts = clock.shifts(container)
        except av.FFmpegError as error:
            raise InputError(f"{path} is truncated or damaged after {frames} frames: {error.strerror}") from error
        if not frames:
            raise InputError(f"{path} holds no frames")

        stamps, evened = np.sort(np.asarray(shown, np.int64)), None
        if len(stamps) < frames:  # a bare bitstream
            start = min(shown, default=0) * tick
            timing = Timing.even(rate, frames, start)
        elif (evened := without_pulldown(stamps, tick, codec)) is not None:
            timing = _film_timing(evened, last_length, tick, rate)
        else:
            timing = _timing(stamps, last_length, tick, rate, exact(stream.average_rate))
        if cut_off or packets < promised or _ends_early(container, stream, packets, timing, file_end):
            raise InputError(f"{path} is truncated: it ends after {frames} frames, earlier than its header says")

        trusted = (
            container.format.name in _STAMPED_FORMATS
            and (codec in _STAMPED_CODECS or stream.codec_context.codec.intra_only)
            and starts_with_key
            and len(shifts) == 1
            and len(np.unique(shown)) == frames
            and bool((np.diff(keys) > 0).all())
            # Some files stamp their frames in decoding order.
            and not (stream.codec_context.has_b_frames and np.array_equal(shown, stamps))
        )
        return Packets(timing, tick, stamps, evened, np.asarray(keys, np.int64), shifts, trusted)


def _is_hidden_vp8(packet: av.Packet) -> bool:
    return not memoryview(packet)[0] & 0x10  # its show_frame bit


def _film_timing(evened: NDArray[np.int64], last_length: int, tick: Fraction, rate: Fraction) -> Timing:
    start, frames, period = int(evened[0]) * tick, len(evened), float(1 / (FILM_RATE * tick))
    if np.abs(evened - evened[0] - np.arange(frames) * period).max() * tick < FIELD:
        return Timing.even(FILM_RATE, frames, start)
    mostly_film = abs(np.median(np.diff(evened)) / period - 1) < 0.05
    end = int(evened[-1]) * tick + (last_length * tick or 1 / rate)
    return Timing(FILM_RATE if mostly_film else rate, tick, start, end, frames)


def ends_inside_a_packet(container: InputContainer) -> bool:
    """MPEG-TS states no length, but its packets have one of three sizes."""
    return container.format.name == "mpegts" and all((container.size or 0) % size for size in (188, 192, 204))


def _timing(stamps: np.ndarray, last_length: int, tick: Fraction, rate: Fraction, average: Fraction | None) -> Timing:
    start, frames = int(stamps[0]) * tick, len(stamps)
    ntsc = Fraction(round(rate * Fraction(1001, 1000)) * 1000, 1001)
    if abs(ntsc - rate) < rate / 100_000:  # FFmpeg reads Matroska's 60000/1001 as 19001/317
        rate = ntsc
    for even in (rate, average):
        # Even spacing that the container rounded, as Matroska does to milliseconds, is made exact again.
        if even and np.abs(stamps - stamps[0] - np.arange(frames) * float(1 / (even * tick))).max() < 0.999:
            held = last_length * tick > 1 / even + tick
            if not held:
                return Timing.even(even, frames, start)
    usual = int(np.median(np.diff(stamps))) * tick if frames > 1 else 0
    if rate * usual > 2:  # FFmpeg guessed the rate of the clock, not of the frames
        rate = 1 / Fraction(usual)
    last = last_length or max(1, round(1 / (rate * tick)))
    return Timing(rate, tick, start, (int(stamps[-1]) + last) * tick, frames)


def _ends_early(
    container: InputContainer, stream: av.VideoStream, packets: int, timing: Timing, file_end: Fraction
) -> bool:
    slack = Fraction(3, 2) / timing.rate
    if container.format.name == "avi":
        return packets < stream.frames and timing.end + slack < stream.frames * (stream.time_base or 0)
    if container.format.name not in ("matroska,webm", "flv"):
        return False
    if stated := re.fullmatch(r"(\d+):(\d+):(\d+\.?\d*)", stream.metadata.get("DURATION", "")):
        return timing.end + slack < int(stated[1]) * 3600 + int(stated[2]) * 60 + Fraction(stated[3])
    return max(file_end, timing.end) + slack < Fraction(container.duration or 0, av.time_base)


__getattr__ = moves.attributes_of(__name__)
