"""Gives MPEG-TS and MPEG-PS one steady clock. Theirs starts anywhere, and jumps where recordings were joined.

The video is cut into pieces at each jump, and each piece is moved to the end of the one before. Every other track
moves with the piece that it was recorded with, so that it stays in sync.
"""

import functools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import av
from av.container import InputContainer
from av.stream import Stream

from .opening import main_video, open_input, packets_of

_FORMATS = ("mpegts", "mpeg")
_SECOND = 90_000  # both count in these ticks
_AHEAD, _BACK = 10 * _SECOND, _SECOND // 10  # the largest steps that are no jump, as in ffmpeg
_INTERLEAVED = 2 * _SECOND  # sound is stored nearer than this to the frames that it plays with


@dataclass
class _Piece:
    start: int  # its earliest time
    end: int
    latest: int
    step: int = 0  # the shortest between two packets, for streams that misstate their durations
    filled: int = 0  # by its packets' durations, for streams in which most have no time
    shift: int = 0


@dataclass
class _Track:
    piece: int = 0
    shift: int = 0
    last: int | None = None  # on the file's clock
    overlaps_until: int | None = None  # on ours, as is the next
    end: int | None = None

    def jumps_to(self, time: int | None) -> bool:
        if time is None:
            return False
        last, self.last = self.last, time
        return last is not None and not -_BACK <= time - last <= _AHEAD


def shifts(container: InputContainer) -> list[int]:
    """What `demux` adds to the times of each piece of the video."""
    return [piece.shift for piece in _pieces(container)] or [0]


def demux(container: InputContainer, streams: Sequence[Stream]) -> Iterator[av.Packet]:
    """`container.demux(streams)` from the file's start, with such a clock set to zero and its jumps closed."""
    if not (pieces := _pieces(container)):
        yield from packets_of(container, streams)
        return
    main = main_video(container, Path(container.name))
    wanted = {stream.index for stream in streams}
    tracks = {index: _Track() for index in {main.index, *wanted}}
    video = tracks[main.index]
    video.shift = pieces[0].shift
    for packet in packets_of(container, [container.streams[index] for index in tracks]):
        assert packet.stream is not None
        track = tracks[packet.stream.index]
        if track is not video:
            _follow(track, packet, video, pieces)
        elif video.jumps_to(packet.dts):
            video.piece += 1
            video.shift = pieces[video.piece].shift
        if track is video and _is_stray(packet):
            packet.pts = pieces[video.piece].end - (packet.duration or 1)
        packet.pts, packet.dts = (None if time is None else time + track.shift for time in (packet.pts, packet.dts))
        if packet.stream.index in wanted and not (packet.stream.type == "audio" and _overlaps(track, packet)):
            yield packet


def _is_stray(packet: av.Packet) -> bool:
    """MPEG-PS stamps only some frames. FFmpeg times the others by a later packet, which may lie beyond a jump."""
    return packet.pts is not None and packet.dts is not None and packet.pts - packet.dts > _AHEAD


def _follow(track: _Track, packet: av.Packet, video: _Track, pieces: list[_Piece]) -> None:
    """Near a join, a track may reach the next piece before the video does, or after."""
    assert packet.stream is not None
    if (time := packet.pts if packet.dts is None else packet.dts) is None:
        return
    is_steady = packet.stream.type == "audio" and track.last is not None  # subtitles have long pauses
    if not track.jumps_to(time) and is_steady:
        return
    index, now = video.piece, pieces[0].start if video.last is None else video.last
    distance = abs(time - now)
    is_far = distance > (_INTERLEAVED if packet.stream.type == "audio" and not is_steady else _AHEAD)
    if index + 1 < len(pieces) and ((is_steady and track.piece >= index) or is_far):
        ahead = abs(time - pieces[index + 1].start)
        index, distance = (index + 1, ahead) if ahead < distance else (index, distance)
    track.piece, track.overlaps_until = index, track.end
    track.shift = pieces[index].shift if distance <= _AHEAD else video.shift + now - time  # else it has its own clock


def _overlaps(track: _Track, packet: av.Packet) -> bool:
    """Sound that outlasted its piece has covered this packet. To play both would delay all that follows."""
    if packet.pts is None:
        return False
    length = packet.duration or 0
    if track.overlaps_until is not None and packet.pts + length // 2 < track.overlaps_until:
        return True
    track.overlaps_until, track.end = None, packet.pts + length
    return False


def _pieces(container: InputContainer) -> list[_Piece]:
    if container.format.name not in _FORMATS:
        return []
    file = os.stat(container.name)
    return _find_pieces(container.name, (file.st_size, file.st_mtime_ns))


@functools.lru_cache(maxsize=16)
def _find_pieces(name: str, version: tuple[int, int]) -> list[_Piece]:
    pieces: list[_Piece] = []
    video = _Track()
    with open_input(Path(name)) as container:
        sound = [stream.start_time for stream in container.streams.audio if stream.start_time is not None]
        for packet in packets_of(container, [main_video(container, Path(name))]):
            time = packet.dts if packet.pts is None else packet.pts
            before = video.last
            if (video.jumps_to(packet.dts) or not pieces) and time is not None:
                pieces.append(_Piece(time, time, time))
            elif packet.dts is not None and before is not None and (step := packet.dts - before) > 0:
                pieces[-1].step = min(pieces[-1].step or step, step)
            if pieces and packet.size:
                piece, length = pieces[-1], packet.duration or 0
                piece.filled += length
                if packet.pts is not None and not _is_stray(packet):
                    piece.start, piece.latest = min(piece.start, packet.pts), max(piece.latest, packet.pts)
                    piece.end = max(piece.end, packet.pts + (length or 1))
    # Sound may begin before the first frame, and none of it is to be lost.
    position = max([0, *(lead for start in sound if pieces and (lead := pieces[0].start - start) <= _AHEAD)])
    for piece in pieces:
        piece.shift = position - piece.start
        piece.end = max(piece.end, piece.latest + piece.step, piece.start + piece.filled)
        position = piece.end + piece.shift
    return pieces
