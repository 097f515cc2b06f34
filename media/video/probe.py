"""Learns a video's timing from its packets, since headers omit the frame count and misstate the rate."""

import re
from array import array
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.container import InputContainer

from ... import moves
from ...errors import InputError
from .clip import Timing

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


def main_video(container: InputContainer, path: Path) -> av.VideoStream:
    for stream in container.streams.video:
        if not stream.disposition & av.stream.Disposition.attached_pic:
            if stream.codec_context is None:
                raise InputError(f"{path} is in a video codec that PyAV cannot decode")
            return stream
    raise InputError(f"{path} holds no video")


def exact(ratio: Any) -> Fraction | None:
    """PyAV 19 has a type of its own for ratios, whose products with each other are rounded to 32 bits."""
    return Fraction(ratio.numerator, ratio.denominator) if ratio else None


def is_repeat(packet: av.Packet) -> bool:
    """Theora shows a frame again with an empty packet. Unlike the one that ends a stream, it has a time."""
    return not packet.size and packet.pts is not None


def probe(path: Path) -> Timing:
    """Read through the file without decoding it. Raises if it is empty, or shorter than it claims."""
    with open_input(path) as container:
        stream = main_video(container, path)
        tick = exact(stream.time_base) or Fraction(1, 90000)
        rate = exact(stream.guessed_rate or stream.average_rate) or Fraction(25)
        promised = min(stream.frames, len(stream.index_entries))
        is_mp4, cut_off = "mp4" in container.format.name, False
        stamps = array("q")
        packets = frames = last_length = 0
        latest: int | None = None
        file_end = Fraction(0)
        try:
            for packet in container.demux():
                if is_repeat(packet) and packet.stream_index == stream.index and latest is not None:
                    last_length = max(last_length, (packet.pts or 0) + (packet.duration or 0) - latest)
                if not packet.size:
                    continue
                cut_off = is_mp4 and packet.is_corrupt  # the file ends inside it, which shows in fragmented files too
                if packet.pts is not None:
                    file_end = max(file_end, (packet.pts + (packet.duration or 0)) * packet.time_base)
                if packet.stream_index != stream.index:
                    continue
                packets += 1
                frames += not packet.is_discard
                if packet.pts is not None and not packet.is_discard:
                    stamps.append(packet.pts)
                    if latest is None or packet.pts > latest:
                        latest, last_length = packet.pts, packet.duration or 0
        except av.FFmpegError as error:
            raise InputError(f"{path} is truncated or damaged after {frames} frames: {error.strerror}") from error
        if not frames:
            raise InputError(f"{path} holds no frames")

        if len(stamps) < frames:  # a bare bitstream
            start = min(stamps, default=0) * tick
            timing = Timing(rate, 1 / rate, start, start + frames / rate, frames)
        else:
            timing = _timing(np.sort(stamps), last_length, tick, rate, exact(stream.average_rate))
        if cut_off or packets < promised or _ends_early(container, stream, packets, timing, file_end):
            raise InputError(f"{path} is truncated: it ends after {frames} frames, earlier than its header says")
        return timing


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
                return Timing(even, 1 / even, start, start + frames / even, frames)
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
