"""Learns from its packets what the header of MPEG-TS or MPEG-PS does not say about a sound track."""

from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import av

from .opening import open_input, packets_of

_ADTS_HEADER = 7  # bytes


class Sound(NamedTuple):
    rate: int
    channels: int
    can_be_copied: bool


def survey(path: Path, stream: Any) -> Sound | None:
    """None if the track holds nothing that can be decoded."""
    decoder = stream.codec_context
    is_described = decoder.sample_rate and decoder.layout.nb_channels
    if is_described and not _is_adts(stream):
        return Sound(decoder.sample_rate, decoder.layout.nb_channels, True)
    with open_input(path) as container:
        packets = packets_of(container, [container.streams[stream.index]])
        if is_described:  # other containers state AAC's profile, rate and channels once, and broadcasts change them
            setups = {_adts_setup(packet) for packet in packets} - {None}
            return Sound(decoder.sample_rate, decoder.layout.nb_channels, len(setups) <= 1)
        for packet in packets:  # the track begins later than FFmpeg looks when it opens a file
            with suppress(av.FFmpegError):
                for frame in packet.decode():
                    assert isinstance(frame, av.AudioFrame)
                    return Sound(frame.sample_rate, frame.layout.nb_channels, False)
    return None


def is_fragment(packet: av.Packet) -> bool:
    """Whether this is the rest of an AAC frame that a cut or a reception error split. Muxers refuse it."""
    return _is_adts(packet.stream) and _adts_setup(packet) is None


def _is_adts(stream: Any) -> bool:
    return stream.container.format.name == "mpegts" and stream.codec_context.codec.canonical_name == "aac"


def _adts_setup(packet: av.Packet) -> int | None:
    if packet.size <= _ADTS_HEADER:
        return None
    header = int.from_bytes(memoryview(packet)[:4])
    return header & 0xFDC0 if header >> 20 == 0xFFF else None
