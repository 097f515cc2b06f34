from fractions import Fraction
from itertools import pairwise
from pathlib import Path

import av
import pytest
from video_fixtures import FILM, beep_of, blend, decode, flat, make_video, never, pan, planes_of, sound, times_of
from widekernel.media.interpolation.pipeline import interpolate_video
from widekernel.media.video.video_reader import VideoReader


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts", "avi"])
def test_film_rate_doubles_exactly_with_sound_in_sync(tmp_path, suffix):
    track = sound("pcm_s16le" if suffix == "avi" else "aac")
    codec = "mpeg4" if suffix == "avi" else "libx264"
    source = make_video(tmp_path / f"in.{suffix}", pan(24), codec=codec, extras=[track])
    output = tmp_path / "out.mp4"
    summary = interpolate_video(source, output, blend)
    assert (summary.frames_read, summary.frames_written, summary.frames_made, summary.cuts) == (24, 48, 23, 0)
    start = Fraction(1024, 48000) if suffix == "ts" else times_of(source)[0]  # there AAC's lead-in starts at zero
    assert times_of(output) == [start + index / (2 * FILM) for index in range(48)]
    with av.open(str(output)) as container:
        stream = container.streams.video[0]
        assert stream.average_rate == summary.rate == Fraction(48000, 1001)
        assert stream.duration * stream.time_base == 24 / FILM
    assert beep_of(output)[0] == pytest.approx(beep_of(source)[0], abs=0.002)


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
@pytest.mark.parametrize("start", [0, 5002])
def test_uneven_frames_keep_their_times(tmp_path, suffix, start):
    stamps = [start + time for time in (0, 40, 80, 200, 240, 250, 600, 640, 680, 720, 760, 800)]
    track = sound(start=start / 1000, beep=start / 1000 + 0.5)
    source = make_video(tmp_path / "in.mkv", pan(12), rate=25, times=stamps, extras=[track])
    output = tmp_path / f"out.{suffix}"
    interpolate_video(source, output, blend)
    before, after = times_of(source), times_of(output)
    assert before[0] == Fraction(start, 1000)
    assert after[::2] == before
    assert after[1:-1:2] == [(a + b) / 2 for a, b in pairwise(before)]
    assert beep_of(output)[0] == pytest.approx(beep_of(source)[0], abs=0.002)


@pytest.mark.parametrize(
    ("choice", "rate", "count", "per_source_frame"),
    [
        ({"factor": 1}, 24, 8, 1),
        ({"factor": 3}, 72, 24, 3),
        ({"factor": 2.5}, 60, 20, 2.5),
        ({"fps": 60}, 60, 20, 2.5),
        ({"fps": "60000/1001"}, Fraction(60000, 1001), 20, 2500 / 1001),
        ({"fps": 59.94}, Fraction(60000, 1001), 20, 2500 / 1001),
        ({"fps": 12}, 12, 4, 0.5),
        ({"slow": 4}, 24, 32, 4),
    ],
)
def test_each_frame_shows_its_own_moment(tmp_path, choice, rate, count, per_source_frame):
    ramp = [flat((30 + 20 * index, 128, 128)) for index in range(8)]
    source = make_video(tmp_path / "in.mkv", ramp, rate=24, codec="ffv1")
    output = tmp_path / "out.mp4"
    calls = []
    interpolate_video(source, output, blend, crf=0, detect_cuts=False, progress=lambda *c: calls.append(c), **choice)
    assert times_of(output) == [index / Fraction(rate) for index in range(count)]
    levels = [planes_of(frame)[0].mean() for frame in decode(output)]
    assert levels == [round(30 + 20 * min(index / per_source_frame, 7)) for index in range(count)]
    assert calls == [(done, count) for done in range(count + 1)]


def test_fps_evens_out_a_variable_rate(tmp_path):
    stamps = [1000, 1040, 1160, 1200]
    frames = [flat((time - 980, 128, 128)) for time in stamps]
    source = make_video(tmp_path / "in.mkv", frames, rate=25, times=stamps, codec="ffv1")
    interpolate_video(source, tmp_path / "out.mp4", blend, fps=50, crf=0, detect_cuts=False)
    assert times_of(tmp_path / "out.mp4") == [1 + Fraction(index, 50) for index in range(12)]
    assert [planes_of(frame)[0].mean() for frame in decode(tmp_path / "out.mp4")] == [*range(20, 221, 20), 220]


def test_matroska_gives_back_the_exact_ntsc_rate(tmp_path):
    source = make_video(tmp_path / "in.mkv", pan(12), rate=Fraction(60000, 1001), codec="ffv1")
    assert [frame.time for frame in VideoReader(source)] == [Fraction(1001 * index, 60000) for index in range(12)]


def test_a_header_that_states_the_clock_as_the_rate_is_not_believed(tmp_path):
    source = make_video(tmp_path / "in.mkv", pan(6), rate=1000, times=[0, 41, 81, 127, 160, 200], codec="ffv1")
    assert interpolate_video(source, tmp_path / "out.mp4", blend).rate == 50
    assert times_of(tmp_path / "out.mp4")[::2] == times_of(source)


@pytest.mark.parametrize("codec", ["h264", "hevc"])
def test_long_last_frames_count_in_the_stated_duration(tmp_path, codec):
    stamps = [0, 40, 80, 200, 240, 250, 600, 640, 680, 720, 1760, 3800]
    source = make_video(tmp_path / "in.mkv", pan(12), rate=25, times=stamps, codec="ffv1")
    interpolate_video(source, tmp_path / "out.mp4", blend, codec=codec)
    with av.open(str(source)) as before, av.open(str(tmp_path / "out.mp4")) as after:
        assert after.duration == before.duration == 3_840_000


def test_bare_bitstream_gets_even_times(tmp_path):
    source = make_video(tmp_path / "in.h264", pan(12), rate=25)
    assert [frame.time for frame in VideoReader(source)] == [Fraction(index, 25) for index in range(12)]


def test_times_stamped_in_decoding_order_are_sorted(tmp_path):
    clean = make_video(tmp_path / "clean.mp4", pan(24), rate=25, options={"x264-params": "b-adapt=0:bframes=3"})
    with av.open(str(clean)) as old, av.open(str(tmp_path / "in.mkv"), "w") as new:
        stream = new.add_stream_from_template(old.streams.video[0])
        for index, packet in enumerate(packet for packet in old.demux() if packet.size):
            packet.pts = packet.dts = index * packet.duration
            packet.stream = stream
            new.mux(packet)
    assert times_of(tmp_path / "in.mkv") != times_of(clean)
    assert [frame.time for frame in VideoReader(tmp_path / "in.mkv")] == times_of(clean)


def test_joined_streams_whose_clock_restarts_play_in_order(tmp_path):
    part = make_video(tmp_path / "part.ts", pan(25), rate=25, extras=[sound()]).read_bytes()
    (tmp_path / "in.ts").write_bytes(part * 2)
    summary = interpolate_video(tmp_path / "in.ts", tmp_path / "out.mp4", blend)
    times = times_of(tmp_path / "out.mp4")
    assert times == [times[0] + Fraction(index, 50) for index in range(100)]
    assert beep_of(tmp_path / "out.mp4")[1] == pytest.approx(2, abs=0.1)
    assert any("jump back" in notice for notice in summary.notices)


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        ({"factor": 0}, "factor must be positive"),
        ({"factor": 0.5}, "factor must be at least 1"),
        ({"factor": 129}, "factor=129 .* 128"),
        ({"slow": 1e9}, "slow=.* 128"),
        ({"slow": float("nan")}, "slow must be a number"),
        ({"fps": "fast"}, "fps must be a number"),
        ({"fps": 1001}, "fps=1001 .* limit is 1000"),
        ({"fps": 60, "factor": 2}, "not factor and fps"),
        ({"source_fps": 30}, "source_fps is for folders"),
        ({"codec": "prores"}, "codec must be one of"),
        ({"crf": 99}, "crf must be .* 0 to 51"),
    ],
)
def test_bad_arguments_are_refused_at_once(tmp_path, choice, message):
    source = make_video(tmp_path / "in.mp4", pan(2))
    with pytest.raises(ValueError, match=message):
        interpolate_video(source, tmp_path / "out.mp4", never, **choice)
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_a_start_below_zero_loses_nothing(tmp_path, suffix):
    stamps = [40 * index - 400 for index in range(25)]
    track, muxer = sound(start=-0.4, beep=0.1), {"avoid_negative_ts": "disabled"}
    source = make_video(tmp_path / "in.ts", pan(25), rate=25, times=stamps, extras=[track], muxer=muxer)
    assert times_of(source)[0] < 0
    output = tmp_path / f"out.{suffix}"
    interpolate_video(source, output, blend)
    assert len(times_of(output)) == 50
    assert beep_of(output)[0] == pytest.approx(0.5, abs=0.003)


def test_theoras_empty_packets_are_repeats_and_no_damage(tmp_path):
    summary = interpolate_video(Path(__file__).with_name("repeats.ogv"), tmp_path / "out.mp4", blend)
    assert (summary.frames_read, summary.notices) == (18, ())
    assert times_of(tmp_path / "out.mp4") == [Fraction(index, 48) for index in range(48)]


@pytest.mark.parametrize(("detect_cuts", "made"), [(True, 4), (False, 5)])
def test_a_long_pause_is_held(tmp_path, detect_cuts, made):
    source = make_video(tmp_path / "in.mkv", pan(6), rate=25, times=[0, 40, 80, 5000, 5040, 5080], codec="ffv1")
    summary = interpolate_video(source, tmp_path / "out.mkv", blend, codec="ffv1", detect_cuts=detect_cuts)
    before, during = (planes_of(frame)[0] for frame in decode(tmp_path / "out.mkv")[4:6])
    assert summary.frames_made == made and (before == during).all() == detect_cuts
