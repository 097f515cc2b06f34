"""Carries a source's sound, subtitles, chapters and tags into an output."""

import math
import re
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import av
from av.container import InputContainer, OutputContainer
from av.stream import Stream

from ...errors import InputError
from ..notices import Notices
from . import clock
from .formats import Container
from .opening import main_video
from .sound import SoundConverter
from .sound_survey import Sound, is_fragment, survey

# Tags that describe the old encoding and would be wrong for the new one.
_STALE = re.compile(
    r"(encoder|duration|bps|number_of_|_statistics_|alpha_mode|m\w+or_(brand|version)|compatible_brands)", re.I
)
_LAYOUTS = {1: "mono", 2: "stereo", 3: "3.0", 4: "quad", 5: "5.0", 6: "5.1", 7: "6.1", 8: "7.1"}
# FFmpeg drops a language that is not spelt as in its table of QuickTime's.
_QUICKTIME_LANGUAGES = {"deu": "ger", "ell": "gre", "fre": "fra", "nld": "dut", "swe": "sve", "zho": "chi"}
_MILLISECOND = Fraction(1, 1000)
_LEAD_IN = Fraction(1, 10)  # seconds of hidden sound that a decoder may need


class Placement(NamedTuple):
    """Times grow by `stretch` from `start` on, and are then put off by `delay`."""

    start: Fraction
    end: Fraction | None  # with one, only what lies from `start` to it is kept
    delay: Fraction
    stretch: Fraction
    stretch_sound: bool

    def shown_at(self, time: Fraction) -> Fraction:
        return self.delay + self.start + (time - self.start) * self.stretch

    def kept(self, start: Fraction, end: Fraction) -> tuple[Fraction, Fraction] | None:
        """What remains of this span of the source."""
        if self.end is None:
            return start, end
        if start >= self.end or (start < self.start and end <= self.start):
            return None
        return max(start, self.start), min(end, self.end)


class Tracks:
    """Adds the tracks to `output`, and muxes them in step with the video."""

    def __init__(
        self,
        source: InputContainer,
        output: OutputContainer,
        container: Container,
        placement: Placement,
        notices: Notices,
    ) -> None:
        self._source, self._output, self._container, self._notices = source, output, container, notices
        self._placement, self._start, self._stretch = placement, placement.start, placement.stretch
        self._shown_at = placement.shown_at
        self._targets: dict[int, Any] = {}
        self._converted: set[int] = set()
        self._sounds: dict[int, SoundConverter] = {}
        self._clocks: dict[int, tuple[Fraction, Fraction, Fraction]] = {}  # a track's shift, last start and last end

        video = main_video(source, Path(source.name))
        output.metadata.update(_tags(source.metadata))
        output.streams.video[0].metadata.update(_tags(video.metadata))
        chapters = source.chapters()
        kept: list[Any] = []
        for chapter in chapters:
            unit = chapter["time_base"] or _MILLISECOND
            if span := placement.kept(chapter["start"] * unit, chapter["end"] * unit):
                start, end = (max(0, round(self._shown_at(time) / unit)) for time in span)
                kept.append(
                    {**chapter, "id": len(kept) + 1, "metadata": _tags(chapter["metadata"]), "start": start, "end": end}
                )
        output.set_chapters(kept)
        for stream in source.streams:
            holds_chapters = chapters and stream.type == "data" and stream.name == "bin_data"
            if stream.index != video.index and not holds_chapters:
                self._add(stream)
        self._packets = self._read()
        self._next: av.Packet | None = None

    def advance(self, time: Fraction | None) -> None:
        """Mux everything up to `time`, or with None all that is left."""
        while (packet := self._next or next(self._packets, None)) is not None:
            if time is not None and packet.dts is not None and packet.dts * packet.time_base > time:
                self._next = packet
                return
            self._next = None
            self._output.mux(packet)

    def _add(self, stream: Any) -> None:
        container, decoder = self._container, stream.codec_context
        codec = decoder.codec.canonical_name if decoder else "unknown"
        label = f"{stream.type} track {stream.index}" + (f" ({codec})" if decoder else "")
        slowed = stream.type == "audio" and self._stretch != 1
        if slowed and not self._placement.stretch_sound:
            self._notices.add(f"{label} is left out: slow motion has no sound, unless with --stretch-sound")
            return
        sound = survey(Path(self._source.name), stream) if stream.type == "audio" and decoder else None
        if stream.type == "audio" and decoder and sound is None:
            self._notices.add(f"{label} is left out: it holds no sound")
            return
        held = {"audio": container.audio, "subtitle": container.subtitles}.get(stream.type, ())
        # MP3 at such a rate is outside MP4's standard.
        is_odd_mp3 = sound and codec == "mp3" and container.muxer == "mp4" and sound.rate < 16_000
        if sound and (slowed or is_odd_mp3 or not sound.can_be_copied):
            held = ()
        target: Any
        if codec in held or (stream.type == "attachment" and container.muxer == "matroska"):
            target = self._output.add_stream_from_template(stream)
            # From FFmpeg 9 on, the padding includes what an edit list hides. `_read` has dropped that already.
            if stream.type == "audio" and getattr(decoder, "initial_padding", 0) > _LEAD_IN * decoder.sample_rate:
                target.codec_context.initial_padding = 0
        elif sound:
            target = self._add_audio_encoder(sound)
            self._sounds[stream.index] = SoundConverter(target, self._shown_at(self._start), self._stretch)
            self._converted.add(stream.index)
        elif stream.type == "subtitle" and decoder and decoder.codec.text_sub:
            decoder.open(strict=False)
            target = self._output.add_stream(container.subtitle_encoder, time_base=_MILLISECOND)
            target.codec_context.subtitle_header = decoder.subtitle_header
            self._converted.add(stream.index)
        else:
            self._notices.add(f"{label} is left out: it cannot be carried into {container.muxer}")
            return
        if stream.index in self._converted:
            new = target.codec_context.codec.canonical_name
            self._notices.add(f"{label} is {'stretched and ' * slowed}converted to {new} for {container.muxer}")
        target.metadata.update(_tags(stream.metadata))
        if container.muxer == "mov" and stream.language in _QUICKTIME_LANGUAGES:
            target.metadata["language"] = _QUICKTIME_LANGUAGES[stream.language]
        target.disposition = stream.disposition
        if stream.type != "attachment":
            self._targets[stream.index] = target

    def _add_audio_encoder(self, sound: Sound) -> Stream:
        name, channels = self._container.audio_encoder, sound.channels
        if channels not in _LAYOUTS:
            raise InputError(f"{self._source.name} has {channels} audio channels, too many to convert to {name}")
        rates = av.Codec(name, "w").audio_rates
        rate = sound.rate if not rates or sound.rate in rates else 48000
        stream: Any = self._output.add_stream(name, rate, layout=_LAYOUTS[channels], time_base=Fraction(1, rate))
        if name == "flac":
            stream.codec_context.format = "s32"
        else:
            stream.codec_context.bit_rate = 96_000 * channels
        return stream

    def _read(self) -> Iterator[av.Packet]:
        if not self._targets:
            return
        for packet in clock.demux(self._source, [self._source.streams[index] for index in self._targets]):
            assert packet.stream is not None
            index = packet.stream.index
            target = self._targets[index]
            if packet.is_discard and (packet.pts or 0) * packet.time_base < -_LEAD_IN:
                continue  # trimmed from an MP4 by its edit list, and Matroska would play it
            if packet.size:
                if not self._trim(packet):
                    continue
                if is_fragment(packet):
                    self._note_damage(packet)
                    continue
                self._retime(packet)
            if index not in self._converted:
                if packet.size:
                    packet.stream = target
                    yield packet
            elif target.type == "audio":
                yield from self._convert_audio(packet, self._sounds[index])
            elif packet.size:
                yield from self._convert_subtitle(packet, target)

    def _trim(self, packet: Any) -> bool:
        """Cuts a cue to the excerpt, and says whether the packet is kept. Sound cannot be cut inside a packet."""
        if self._placement.end is None:
            return True
        if packet.pts is None:
            before = self._clocks.get(packet.stream.index)  # it follows on from that packet
            return before is not None and before[2] < self._shown_at(self._placement.end)
        start, unit = packet.pts * packet.time_base, packet.time_base
        if packet.stream.type == "audio":
            return self._start <= start < self._placement.end
        if span := self._placement.kept(start, start + (packet.duration or 0) * unit):
            packet.pts, packet.duration = math.ceil(span[0] / unit), round((span[1] - span[0]) / unit)
        return span is not None

    def _retime(self, packet: Any) -> None:
        """Stretch a packet's times, and keep them rising as muxers demand."""
        index, unit = packet.stream.index, packet.time_base
        shift, last, end = self._clocks.get(index, (Fraction(0), None, self._shown_at(self._start)))
        time = end if packet.pts is None else self._shown_at(packet.pts * unit) + shift
        # TrueHD's packets are shorter than Matroska's millisecond. Setting them apart would slow the sound.
        may_tie = index in self._converted or self._container.muxer == "matroska"
        if last is not None and packet.stream.type == "audio" and (time < last if may_tie else time <= last):
            if time < last - Fraction(1, 4):  # the clock restarts where streams were joined
                shift, time = shift + end - time, end
            time = max(time, last + max(unit, _MILLISECOND))
        elif last is not None and time < end and self._targets[index].name == "mov_text":
            self._notices.add(f"subtitle track {index} has overlapping cues, which {self._container.muxer} cuts short")
        # FFmpeg cannot time the packets of a track that it found no rate for. The converter counts their samples.
        follows_on = index in self._sounds and packet.pts is None and not packet.duration
        packet.pts = packet.dts = None if follows_on else round(time / unit)
        packet.duration = round((packet.duration or 0) * self._stretch)
        self._clocks[index] = shift, time, time + (packet.duration or 0) * unit

    def _convert_audio(self, packet: Any, converter: SoundConverter) -> Iterator[av.Packet]:
        for frame in self._decoded(packet):
            yield from converter.encode(frame, packet.stream.time_base)
        if not packet.size:
            yield from converter.finish()

    def _decoded(self, packet: Any) -> list[Any]:
        try:
            return packet.decode() if packet.stream.type == "audio" else [packet.stream.codec_context.decode2(packet)]
        except av.FFmpegError as error:  # AC-3's decoder has error codes of its own
            if isinstance(error, MemoryError):
                raise
            self._note_damage(packet)
            return []

    def _note_damage(self, packet: Any) -> None:
        self._notices.add(f"{packet.stream.type} track {packet.stream.index} has damaged packets, which are skipped")

    def _convert_subtitle(self, packet: av.Packet, target: Any) -> Iterator[av.Packet]:
        for cue in self._decoded(packet):
            if cue and any(line.dialogue for line in cue):  # MP4 fills the pauses with empty cues
                converted = target.codec_context.encode_subtitle(cue)
                converted.stream, converted.time_base = target, packet.time_base
                converted.pts, converted.dts, converted.duration = packet.pts, packet.dts, packet.duration
                yield converted


def _tags(metadata: dict[str, str]) -> dict[str, str]:
    return {_as_utf8(key): _as_utf8(value) for key, value in metadata.items() if not _STALE.match(key)}


def _as_utf8(text: str) -> str:
    """PyAV 19 would pass on bytes of another encoding, which no container allows."""
    return text.encode(errors="surrogateescape").decode(errors="replace")
