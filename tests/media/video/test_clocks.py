"""Clocks that start late or jump, and film that flags show unevenly."""

import re
from fractions import Fraction
from itertools import chain, cycle, repeat

import av
import numpy as np
import pytest
from video_fixtures import FILM, beep_of, blend, make_video, pan, remux, sound, times_of
from widekernel.media import interpolate_video
from widekernel.media.video.opening import packets_of
from widekernel.media.video.seeking import SeekingReader


def recording(path, clock, beep=2):
    """One second, on a clock that starts at `clock` seconds. In MPEG-TS, its packets claim to last a millisecond."""
    codec, options, track = ("libx264", None, "aac") if path.suffix == ".ts" else ("mpeg2video", {"bf": "2"}, "mp2")
    times = [1000 * clock + 40 * index for index in range(25)] if path.suffix == ".ts" else None
    track = sound(track, start=clock, beep=clock + beep)
    return make_video(
        path, pan(25), rate=25, times=times, first=25 * clock, codec=codec, options=options, extras=[track]
    ).read_bytes()


@pytest.mark.parametrize(("source", "output"), [("ts", "mkv"), ("mpg", "mp4")])
@pytest.mark.parametrize(
    ("clocks", "jumps"),
    [([3600], None), ([1, 61], "ahead"), ([61, 1], "back"), ([5, 5, 5, 90000], "back and ahead")],
)
def test_pieces_play_from_zero_without_gaps_and_in_sync(tmp_path, source, output, clocks, jumps, caplog):
    source, output = tmp_path / f"in.{source}", tmp_path / f"out.{output}"
    beeps = [2] * (len(clocks) - 1) + [0.5]  # only the last piece has a tone
    recording(source, clocks[-1], 0.5)
    onset = beep_of(source)[0] + len(clocks) - 1
    source.write_bytes(b"".join(recording(source, *piece) for piece in zip(clocks, beeps, strict=True)))
    summary = interpolate_video(source, output, blend)
    times = np.array(times_of(output), float)
    assert times[0] < 0.05 and times - times[0] == pytest.approx(np.arange(50 * len(clocks)) / 50, abs=0.001)
    assert beep_of(output) == pytest.approx((onset, len(clocks)), abs=0.03)
    with av.open(str(output)) as container:  # a player that ignores the packets' times stays in sync too
        assert sum(frame.samples for frame in container.decode(audio=0)) / 48000 == pytest.approx(len(clocks), abs=0.06)
    assert [f"jump {jumps};" in notice for notice in summary.notices if "jump" in notice] == [True] * bool(jumps)

    caplog.clear()
    assert SeekingReader(source).times == pytest.approx(np.arange(25 * len(clocks)) / 25, abs=0.05)
    assert ("timestamps jump" in caplog.text) == bool(jumps)


def test_a_pause_of_a_few_seconds_is_no_jump(tmp_path):
    source = make_video(tmp_path / "in.ts", pan(4), rate=25, times=[9000, 9040, 12000, 12040], options={"bf": "0"})
    assert SeekingReader(source).times == pytest.approx([0, 0.04, 3, 3.04])


def dvd(tmp_path, suffix, flags):
    """MPEG-2 at 29.97 whose pictures have these values of top_field_first and repeat_first_field."""
    content = bytearray(make_video(tmp_path / "a.m2v", pan(24), codec="mpeg2video", rate=FILM * 5 / 4).read_bytes())
    for extension in re.finditer(b"\0\0\1\xb5", bytes(content)):
        kind = content[at := extension.end()] >> 4
        if kind == 1:
            content[at + 1] &= ~8  # progressive_sequence
        elif kind == 8:
            content[at + 3] = content[at + 3] & ~0x82 | next(flags)
    (tmp_path / "a.m2v").write_bytes(content)
    return remux(tmp_path / "a.m2v", tmp_path / f"dvd.{suffix}", lambda index, packet: packet)


@pytest.mark.parametrize("suffix", ["m2v", "ts", "vob", "mkv"])
def test_soft_telecine_comes_out_as_even_film(tmp_path, suffix):
    source = dvd(tmp_path, suffix, cycle((0x82, 0x00, 0x02, 0x80)))
    summary = interpolate_video(source, tmp_path / "out.mp4", blend)
    assert summary.rate == 2 * FILM and any("3:2 pulldown" in notice for notice in summary.notices)
    assert set(np.diff(times_of(tmp_path / "out.mp4"))) == {1 / (2 * FILM)} and summary.frames_written == 48
    assert np.diff(SeekingReader(source).times)[1:-1] == pytest.approx(float(1 / FILM), abs=0.001)


def test_film_and_video_in_one_stream_each_keep_their_rate(tmp_path):
    source = dvd(tmp_path, "ts", chain((0x82, 0x00, 0x02, 0x80) * 4, repeat(0x80)))
    interpolate_video(source, tmp_path / "out.mp4", blend)
    steps = np.diff(np.array(times_of(tmp_path / "out.mp4"), float))
    assert steps[:30] == pytest.approx(float(1 / (2 * FILM)), abs=1e-4)
    assert steps[34:] == pytest.approx(float(Fraction(1001, 60000)), abs=1e-4)


def piece(tmp_path, suffix, *extras, seconds=1):
    """Five frames a second, on a clock that starts at one."""
    codec = "libx264" if suffix == "ts" else "mpeg2video"
    path, frames = tmp_path / f"piece.{suffix}", pan(5 * seconds)
    return make_video(path, frames, rate=5, first=5, codec=codec, extras=extras).read_bytes()


@pytest.mark.parametrize(("suffix", "codec"), [("ts", "aac"), ("vob", "ac3")])
def test_sound_that_begins_later_than_ffmpeg_looks_is_kept_in_sync(tmp_path, suffix, codec):
    source, output = tmp_path / f"in.{suffix}", tmp_path / "out.mp4"
    source.write_bytes(piece(tmp_path, suffix, sound(codec, start=10, beep=10.5), seconds=10))
    with av.open(str(source)) as container:
        assert not container.streams.audio[0].codec_context.sample_rate
    interpolate_video(source, output, blend, factor=1)
    assert beep_of(output) == pytest.approx((9.5, 10), abs=0.05)


def test_sound_that_only_the_second_recording_has_plays_with_it(tmp_path):
    source = tmp_path / "in.vob"
    source.write_bytes(piece(tmp_path, "vob", seconds=9) + piece(tmp_path, "vob", sound("ac3", start=1, beep=1.5)))
    interpolate_video(source, tmp_path / "out.mp4", blend, factor=1)
    assert beep_of(tmp_path / "out.mp4")[0] == pytest.approx(9.5, abs=0.05)


def test_a_track_that_never_sounds_is_left_out(tmp_path):
    content = piece(tmp_path, "ts", sound(start=1))
    packets = (content[at : at + 188] for at in range(0, len(content), 188))
    (tmp_path / "in.ts").write_bytes(b"".join(each for each in packets if (each[1] & 0x1F, each[2]) != (1, 1)))
    [notice] = interpolate_video(tmp_path / "in.ts", tmp_path / "out.mp4", blend, factor=1).notices
    assert "holds no sound" in notice


def test_aac_whose_rate_and_channels_change_is_converted(tmp_path):
    tracks = sound(start=1, beep=9), sound(start=1, beep=1.5, rate=32000, layout="stereo")
    (tmp_path / "in.ts").write_bytes(b"".join(piece(tmp_path, "ts", track) for track in tracks))
    interpolate_video(tmp_path / "in.ts", tmp_path / "out.mp4", blend, factor=1)
    with av.open(str(tmp_path / "out.mp4")) as container:
        assert {(frame.sample_rate, frame.layout.name) for frame in container.decode(audio=0)} == {(48000, "mono")}
    assert beep_of(tmp_path / "out.mp4")[0] == pytest.approx(1.5, abs=0.05)


@pytest.mark.parametrize(("codec", "spoilt", "output"), [("aac", 0, "mp4"), ("ac3", 4, "webm")])
def test_a_sound_frame_with_a_broken_header_is_skipped(tmp_path, codec, spoilt, output):
    content = bytearray(piece(tmp_path, "ts", sound(codec, start=1, beep=1.1)))
    starts = [at for at in range(0, len(content), 188) if content[at + 1 : at + 3] == b"\x41\x01"]
    header = content.index(b"\0\0\1", starts[len(starts) // 2] + 4)
    frame = header + 9 + content[header + 8]  # after the header of its PES packet
    content[frame + spoilt] = 0x20 if codec == "aac" else 0xFF
    (tmp_path / "in.ts").write_bytes(content)
    notices = interpolate_video(tmp_path / "in.ts", tmp_path / f"out.{output}", blend, factor=1).notices
    assert any("audio track 1 has damaged packets" in notice for notice in notices)
    assert beep_of(tmp_path / f"out.{output}") == pytest.approx((0.1, 1), abs=0.05)


def test_sound_with_one_late_stamp_can_be_converted(tmp_path):
    def jittering(container):
        packets = sound("ac3")(container)
        for packet in packets[5::5]:
            packet.pts = packet.dts = packet.pts + packet.duration - 48
        return packets

    source = make_video(tmp_path / "in.mkv", pan(5), rate=5, extras=[jittering])
    interpolate_video(source, tmp_path / "out.webm", blend, factor=1)
    assert beep_of(tmp_path / "out.webm") == pytest.approx((0.5, 1), abs=0.05)


def test_a_track_that_appears_midway_does_not_end_the_reading():
    class Container:
        def demux(self, streams):
            yield "flush"
            raise IndexError("list index out of range")  # as PyAV does, depending on memory that it never set

    assert list(packets_of(Container(), [])) == ["flush"]
