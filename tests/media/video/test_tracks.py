from fractions import Fraction

import av
import pytest
from video_fixtures import (
    beep_of,
    blend,
    chapters,
    chapters_of,
    cues_of,
    make_video,
    pan,
    sound,
    subtitles,
    times_of,
)
from widekernel.media.interpolation.pipeline import interpolate_video

CUES = [(100, 200, "Voilà"), (600, 300, "Fin")]


def font_and_title(container):
    container.add_attachment("font.ttf", "font/ttf", b"glyphs")
    container.metadata["title"] = "A film"
    return []


@pytest.fixture
def film(tmp_path):
    extras = [
        sound("flac", beep=0.25),
        sound("pcm_s16le", beep=0.75, language="deu", rate=44100, layout="stereo"),
        subtitles(*CUES),
        chapters((0, 400, "One"), (400, 1000, "Two")),
        font_and_title,
    ]
    return make_video(tmp_path / "in.mkv", pan(25), rate=25, extras=extras)


@pytest.mark.parametrize(
    ("suffix", "codecs", "conversions"),
    [
        ("mkv", ["flac", "pcm_s16le"], 0),
        ("mp4", ["flac", "aac"], 2),
        ("mov", ["aac", "pcm_s16le"], 2),
        ("webm", ["opus", "opus"], 3),
    ],
)
def test_tracks_are_copied_or_converted(film, tmp_path, suffix, codecs, conversions):
    output = tmp_path / f"out.{suffix}"
    notices = interpolate_video(film, output, blend).notices
    with av.open(str(output)) as container:
        assert [stream.codec_context.codec.canonical_name for stream in container.streams.audio] == codecs
        assert container.streams.audio[0].language == "eng"
        assert container.streams.audio[1].language in ("deu", "ger")
        assert container.metadata["title"] == "A film"
        fonts = [stream.data for stream in container.streams.attachments]
    for track, beep in enumerate((0.25, 0.75)):
        onset, end = beep_of(output, track)
        assert onset == pytest.approx(beep, abs=0.002)
        assert -0.002 < end - 1 < 1024 / 44100  # AAC pads its last frame
    assert cues_of(output) == CUES
    assert chapters_of(output) == [(0, "One"), (400, "Two")]
    assert not any("overlapping" in notice for notice in notices)
    assert sum("is converted" in notice for notice in notices) == conversions
    assert fonts == ([b"glyphs"] if suffix == "mkv" else [])
    assert any("attachment track 4 is left out" in notice for notice in notices) == (not fonts)


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_mp4_subtitles_and_chapters_carry_over(film, tmp_path, suffix):
    interpolate_video(film, tmp_path / "middle.mp4", blend, factor=1)
    output = tmp_path / f"out.{suffix}"
    notices = interpolate_video(tmp_path / "middle.mp4", output, blend).notices
    origin = round(times_of(output)[0] * 1000)
    assert [(start - origin, length, text) for start, length, text in cues_of(output)] == CUES
    assert chapters_of(output) == [(0, "One"), (400, "Two")]
    assert not any("left out" in notice for notice in notices)


def test_slowing_drops_sound_and_stretches_the_rest(film, tmp_path):
    output = tmp_path / "out.mkv"
    notices = interpolate_video(film, output, blend, slow=2).notices
    with av.open(str(output)) as container:
        assert not container.streams.audio
        assert container.duration == 2 * av.time_base
    assert sum("slow motion has no sound" in notice for notice in notices) == 2
    assert cues_of(output) == [(2 * start, 2 * length, text) for start, length, text in CUES]
    assert chapters_of(output) == [(0, "One"), (800, "Two")]


@pytest.mark.parametrize("suffix", ["mkv", "webm"])
def test_surround_sound_that_outlasts_the_video_is_whole(tmp_path, suffix):
    source = make_video(tmp_path / "in.ts", pan(3), extras=[sound("ac3", layout="5.1(side)"), sound("aac")])
    output = tmp_path / f"out.{suffix}"
    interpolate_video(source, output, blend)
    with av.open(str(output)) as container:
        assert container.streams.audio[0].layout.nb_channels == 6
    for track in (0, 1):
        assert beep_of(output, track) == pytest.approx(beep_of(source, track), abs=0.002)


def test_overlapping_cues_that_mp4_cannot_hold_are_reported(tmp_path):
    source = make_video(tmp_path / "in.mkv", pan(25), extras=[subtitles((0, 500, "One"), (200, 500, "Two"))])
    assert "overlapping cues" in interpolate_video(source, tmp_path / "out.mp4", blend).notices[-1]
    assert not interpolate_video(source, tmp_path / "out.mkv", blend).notices


def test_sound_whose_last_frame_has_no_time_is_converted(tmp_path):
    source = make_video(tmp_path / "in.wmv", pan(25), rate=25, codec="wmv2", extras=[sound("wmav2")])
    interpolate_video(source, tmp_path / "out.mkv", blend)
    onset, end = beep_of(tmp_path / "out.mkv")
    assert onset == pytest.approx(0.5, abs=0.05) and end == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("codec", ["aac", "libopus"])
@pytest.mark.parametrize("hidden", [0.05, 0.9])
def test_sound_that_an_edit_list_hides_stays_out_of_matroska(tmp_path, codec, hidden):
    source = make_video(tmp_path / "in.mp4", pan(25), rate=25, extras=[sound(codec, 1 + hidden, start=-hidden)])
    interpolate_video(source, tmp_path / "out.mkv", blend)
    assert times_of(tmp_path / "out.mkv")[0] <= 0.1
    assert beep_of(tmp_path / "out.mkv")[0] == pytest.approx(0.5, abs=0.003)


@pytest.mark.parametrize(
    ("name", "codec", "rate", "muxer", "suffix"),
    [
        ("in.ts", "aac", 48000, {"mpegts_flags": "latm"}, "mp4"),  # as European broadcasts wrap AAC
        ("in.mkv", "mp3", 11025, {}, "mp4"),
    ],
)
def test_rarer_sound_stays_in_sync(tmp_path, name, codec, rate, muxer, suffix):
    track = sound(codec, rate=rate, layout="stereo")
    source = make_video(tmp_path / name, pan(25), rate=25, extras=[track], muxer=muxer)
    interpolate_video(source, tmp_path / f"out.{suffix}", blend)
    assert beep_of(tmp_path / f"out.{suffix}")[0] == pytest.approx(beep_of(source)[0], abs=0.003)


def test_sound_that_turns_from_stereo_to_surround_is_converted(tmp_path):
    parts = [
        make_video(tmp_path / "part.ts", pan(25), rate=25, extras=[sound("ac3", beep=beep, layout=layout)]).read_bytes()
        for layout, beep in (("stereo", 2), ("5.1(side)", 0.5))
    ]
    (tmp_path / "in.ts").write_bytes(b"".join(parts))
    interpolate_video(tmp_path / "in.ts", tmp_path / "out.webm", blend)
    assert beep_of(tmp_path / "out.webm") == pytest.approx((1.5, 2), abs=0.06)


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_packets_under_a_millisecond_do_not_slow_the_sound(tmp_path, suffix):
    def as_short_as_truehds(container):
        [whole] = sound("pcm_s16le")(container)
        data, packets = bytes(whole), []
        for start in range(0, 48000, 40):
            packet = av.Packet(data[2 * start : 2 * start + 80])
            packet.stream, packet.time_base, packet.pts, packet.dts = whole.stream, Fraction(1, 48000), start, start
            packets.append(packet)
        return packets

    source = make_video(tmp_path / "in.mkv", pan(25), rate=25, extras=[as_short_as_truehds])
    interpolate_video(source, tmp_path / f"out.{suffix}", blend)
    assert beep_of(tmp_path / f"out.{suffix}")[0] == pytest.approx(0.5, abs=0.003)


@pytest.mark.parametrize("suffix", ["mkv", "mp4"])
def test_tags_that_are_not_utf8_come_out_readable(film, tmp_path, suffix):
    film.write_bytes(film.read_bytes().replace(b"A film", b"A f\xeflm").replace(b"Two", b"Tw\xf6"))
    output = tmp_path / f"out.{suffix}"
    interpolate_video(film, output, blend)
    with av.open(str(output)) as container:
        assert container.metadata["title"] == "A f\ufffdlm"
    assert chapters_of(output) == [(0, "One"), (400, "Tw\ufffd")]
