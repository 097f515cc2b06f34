"""Animation, excerpts, scaling, slowed sound, GIF and WebP, and two images to a clip."""

from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image, ImageSequence, features
from video_fixtures import (
    beep_of,
    blend,
    chapters,
    chapters_of,
    cues_of,
    decode,
    flat,
    make_video,
    never,
    pan,
    planes_of,
    rgb_of,
    scene,
    sound,
    subtitles,
    times_of,
)
from widekernel.errors import InputError
from widekernel.media import interpolate_images, interpolate_video
from widekernel.media.video import video_reader

EXACT = {"codec": "ffv1", "detect_cuts": False}


def greys(path, levels, rate=24, **settings):
    return make_video(path, [flat((level, 128, 128)) for level in levels], rate=rate, **{"codec": "ffv1"} | settings)


def levels_of(path):
    return [planes_of(frame)[0].mean() for frame in decode(path)]


def test_drawings_on_twos_and_threes_move_evenly_and_a_long_hold_stays_still(tmp_path):
    source = greys(tmp_path / "in.mkv", [20] * 2 + [60] * 3 + [120] * 8 + [160] * 2 + [200])
    summary = interpolate_video(source, tmp_path / "out.mkv", blend, animation=True, **EXACT)
    assert levels_of(tmp_path / "out.mkv") == [*range(20, 120, 10), *[120] * 15, 140, *range(160, 201, 10), 200]
    assert not summary.notices
    [notice] = interpolate_video(source, tmp_path / "plain.mkv", blend, **EXACT).notices
    assert "--animation" in notice and levels_of(tmp_path / "plain.mkv")[:5] == [20, 20, 20, 40, 60]


def test_lossy_repeats_are_found_and_only_a_real_cut_is_held(tmp_path):
    drawings = [*pan(5, 4, 128, 96), *pan(3, 4, 128, 96, seed=1)]
    source = make_video(tmp_path / "in.mp4", [each for each in drawings for _ in "12"], options={"crf": "23"})
    times = []

    def between(first, second, time):
        times.append(time)
        return first

    assert interpolate_video(source, tmp_path / "out.mp4", between, animation=True).cuts == 1
    assert times == [0.25, 0.5, 0.75] * 6


def test_a_slow_fade_and_a_small_mouth_are_no_repeats(tmp_path):
    interpolate_video(greys(tmp_path / "a.mkv", range(20, 44)), tmp_path / "b.mkv", blend, animation=True, **EXACT)
    assert levels_of(tmp_path / "b.mkv")[::2] == pytest.approx(range(20, 44), abs=2)
    closed, opened = scene(0, 640, 480), scene(0, 640, 480)
    opened[200:204, 300:306] = 0
    source = make_video(tmp_path / "c.mkv", [closed, opened, closed], codec="ffv1")
    assert interpolate_video(source, tmp_path / "d.mkv", blend, animation=True, **EXACT).frames_made == 2


def test_slow_together_with_fps(tmp_path):
    source = greys(tmp_path / "in.mkv", [20, 70, 120])
    assert interpolate_video(source, tmp_path / "out.mkv", blend, slow=2, fps=60, **EXACT).rate == 60
    assert levels_of(tmp_path / "out.mkv") == [*range(20, 121, 10), *[120] * 4]
    with pytest.raises(InputError, match="fps=1000 with slow=4 makes more than 128"):
        interpolate_video(source, tmp_path / "no.mkv", never, slow=4, fps=1000)


@pytest.mark.parametrize(("slow", "suffix"), [(1.5, "mp4"), (5, "webm")])
def test_stretched_sound_keeps_its_place_and_its_pitch(tmp_path, slow, suffix):
    source, output = greys(tmp_path / "in.mkv", [20, 20], rate=2, extras=[sound("flac")]), tmp_path / f"out.{suffix}"
    interpolate_video(source, output, never, slow=slow, stretch_sound=True)
    assert beep_of(output) == pytest.approx((0.5 * slow, slow), abs=0.04 * slow)
    with av.open(str(output)) as container:
        samples = np.concatenate([frame.to_ndarray()[0] for frame in container.decode(audio=0)])
    assert np.abs(np.fft.rfft(samples)).argmax() * 48000 / len(samples) == pytest.approx(4000 / (2 * np.pi), rel=0.01)


def test_much_stretched_sound_is_centred_on_its_time_and_lasts_to_the_end(tmp_path):
    def burst(container):
        stream = container.add_stream("flac", 48000, layout="mono")
        index = np.arange(24000)
        tone = (np.sin(index / 12) * (abs(index - 12000) < 2400) / 2).astype(np.float32)
        frame = av.AudioFrame.from_ndarray(tone[None], "fltp", "mono")
        frame.sample_rate, frame.pts = 48000, 0
        return stream.encode(frame) + stream.encode(None)

    source = greys(tmp_path / "in.mkv", [20], rate=2, extras=[burst])
    interpolate_video(source, tmp_path / "out.mkv", never, slow=16, stretch_sound=True)
    with av.open(str(tmp_path / "out.mkv")) as container:
        samples = np.abs(np.concatenate([frame.to_ndarray()[0] for frame in container.decode(audio=0)]))
    loud = np.flatnonzero(samples > samples.max() / 2) / 48000
    assert (loud[0] + loud[-1]) / 2 == pytest.approx(4, abs=0.12)
    assert len(samples) / 48000 == pytest.approx(8, abs=0.01)


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_an_excerpt_starts_at_zero_with_its_sound_cues_and_chapters(tmp_path, suffix, monkeypatch):
    extras = [
        sound(seconds=2, beep=1.3),
        subtitles((100, 200, "Before"), (900, 300, "Across"), (1300, 600, "Beyond"), (1900, 50, "After")),
        chapters((0, 500, "One"), (500, 1200, "Two"), (1200, 2000, "Three")),
    ]
    options = {"qp": "0", "g": "10"}
    source = greys(tmp_path / "in.mkv", range(20, 220, 4), 25, codec="libx264", options=options, extras=extras)
    output, decoded, check = tmp_path / f"out.{suffix}", [], video_reader.VideoReader._checked
    monkeypatch.setattr(video_reader.VideoReader, "_checked", lambda *given: decoded.append(1) or check(*given))
    interpolate_video(source, output, blend, start="0:01", duration=0.4, crf=0, detect_cuts=False)
    assert times_of(output) == [Fraction(index, 50) for index in range(20)]
    assert levels_of(output) == list(range(120, 160, 2)) and len(decoded) <= 20
    onset, end = beep_of(output)
    assert onset == pytest.approx(0.3, abs=0.002) and end == pytest.approx(0.4, abs=0.03)
    assert cues_of(output) == [(0, 200, "Across"), (300, 100, "Beyond")]
    assert chapters_of(output) == [(0, "Two"), (200, "Three")]


def test_an_excerpt_of_uneven_frames_and_one_past_the_end(tmp_path):
    source = greys(tmp_path / "in.mkv", [20, 40, 60, 80], rate=25, times=[5000, 5040, 5200, 5400])
    interpolate_video(source, tmp_path / "a.mkv", blend, start=0.1, duration=0.15, **EXACT)
    assert levels_of(tmp_path / "a.mkv") == [40, 50, 60]
    assert times_of(tmp_path / "a.mkv") == [0, Fraction(1, 20), Fraction(1, 10)]
    assert "sooner than" in interpolate_video(source, tmp_path / "b.mkv", blend, duration=9, **EXACT).notices[0]
    with pytest.raises(InputError, match=r"start is 9 s, but .* lasts only 0.440 s"):
        interpolate_video(source, tmp_path / "c.mkv", never, start=9)


def test_scaling_keeps_the_depth_and_the_colours_of_untagged_hd(tmp_path):
    frames = [flat((400, 300, 700), "yuv420p10le", 1280, 90)]
    source = make_video(tmp_path / "in.mkv", frames, codec="ffv1", pix_fmt="yuv420p10le")
    interpolate_video(source, tmp_path / "out.mkv", never, scale="1/4", **EXACT)
    frame = decode(tmp_path / "out.mkv")[0]
    assert (frame.width, frame.height, frame.format.name, frame.colorspace) == (320, 22, "yuv420p10le", 1)
    assert [plane.mean() for plane in planes_of(frame)] == [400, 300, 700]
    with pytest.raises(InputError, match="at this scale is 128000x9000"):
        interpolate_video(source, tmp_path / "no.mkv", never, scale=100)


@pytest.fixture
def stills(tmp_path):
    for level in (0, 250):
        Image.new("RGB", (32, 16), (level,) * 3).save(tmp_path / f"{level}.png")
    return [tmp_path / "0.png", tmp_path / "250.png"]


def test_one_image_is_scaled_too(stills, tmp_path):
    interpolate_images(*stills, tmp_path / "out.png", blend, scale=2)
    assert np.array_equal(Image.open(tmp_path / "out.png"), np.full((32, 64, 3), 125))


@pytest.mark.parametrize(
    ("settings", "steps", "rate"),
    [
        ({}, 25, 25),
        ({"fps": 10, "slow": 5}, 50, 10),
        ({"duration": 10}, 250, 25),
        ({"source_fps": 5, "factor": 5}, 5, 25),
    ],
)
def test_two_images_make_a_clip_that_ends_on_the_second(stills, tmp_path, settings, steps, rate):
    summary = interpolate_video(stills, tmp_path / "out.mkv", blend, codec="ffv1", **settings)
    assert [frame.mean() for frame in rgb_of(tmp_path / "out.mkv")] == list(range(0, 251, 250 // steps))
    assert (summary.rate, summary.notices) == (rate, ())


def test_two_images_with_a_duration_fill_a_folder_as_they_would_a_clip(stills, tmp_path):
    assert not interpolate_video(stills, f"{tmp_path}/out/", blend, duration=0.5, fps=10).notices
    assert [np.mean(Image.open(file)) for file in sorted((tmp_path / "out").iterdir())] == list(range(0, 251, 50))


@pytest.mark.parametrize("alpha", [255, 0])
def test_a_gif_gets_the_notice_only_if_a_frame_is_transparent(tmp_path, alpha):
    first, last = (Image.new("RGBA", (32, 16), (level, 0, 0, 255)) for level in (20, 60))
    for image in (first, last):
        image.paste((0, 0, 0, alpha), (0, 0, 8, 8))
    first.save(tmp_path / "in.gif", save_all=True, append_images=[last], duration=100, disposal=2)
    notices = interpolate_video(tmp_path / "in.gif", tmp_path / "out.mkv", blend, **EXACT).notices
    assert ["transparency" in notice for notice in notices] == [True] * (not alpha)


@pytest.mark.skipif(not features.check("avif"), reason="needs a Pillow that writes AVIF")
def test_an_animated_avif_is_read_from_its_frames_and_not_its_cover(tmp_path):
    first, *rest = (Image.new("RGB", (32, 16), (level,) * 3) for level in (20, 60, 100))
    first.save(tmp_path / "in.avif", save_all=True, append_images=rest, duration=100, quality=100)
    interpolate_video(tmp_path / "in.avif", tmp_path / "out.mkv", blend, **EXACT)
    assert [frame.mean() for frame in rgb_of(tmp_path / "out.mkv")] == pytest.approx([20, 40, 60, 80, 100, 100], abs=1)


@pytest.mark.parametrize(("rate", "count", "delay"), [(10, 6, 50), (30, 5, 20)])
def test_a_gif_is_upright_loops_and_is_slow_enough_for_browsers(tmp_path, rate, count, delay):
    frames = pan(3, 2)
    source = make_video(tmp_path / "in.mkv", frames, rate=rate, codec="ffv1", pix_fmt="bgr0", rotation=90)
    notices = interpolate_video(source, tmp_path / "out.gif", blend).notices
    with Image.open(tmp_path / "out.gif") as image:
        shown = [(np.array(each.convert("RGB")), each.info["duration"]) for each in ImageSequence.Iterator(image)]
        assert image.info["loop"] == 0
    assert [length for _, length in shown] == [delay] * count and ("browsers" in notices[0]) == (rate == 30)
    for (pixels, _), frame in ((shown[0], frames[0]), (shown[-1], frames[-1])):
        assert np.abs(pixels.astype(int) - np.rot90(frame)).mean() < 6


@pytest.mark.parametrize(("lengths", "times"), [(100, range(0, 600, 100)), ([40, 200, 40], (0, 40, 80, 280, 480, 520))])
def test_an_animated_webp_is_a_video(tmp_path, lengths, times):
    first, *rest = (Image.new("RGB", (32, 16), (level,) * 3) for level in (20, 40, 60))
    first.save(tmp_path / "in.webp", save_all=True, append_images=rest, duration=lengths, lossless=True)
    assert not interpolate_video(tmp_path / "in.webp", tmp_path / "out.mkv", blend, **EXACT).notices
    assert [frame.mean() for frame in rgb_of(tmp_path / "out.mkv")] == [20, 30, 40, 50, 60, 60]
    assert times_of(tmp_path / "out.mkv") == [Fraction(time, 2000) for time in times]


def test_a_webms_alpha_gets_a_notice_and_its_tag_goes(tmp_path):
    frames = [flat((100, 128, 128, 50), "yuva420p")] * 2
    source = make_video(tmp_path / "in.webm", frames, codec="libvpx-vp9", pix_fmt="yuva420p")
    assert "transparency is left out" in interpolate_video(source, tmp_path / "out.webm", blend).notices[0]
    with av.open(str(tmp_path / "out.webm")) as container:
        assert "alpha_mode" not in map(str.lower, container.streams.video[0].metadata)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"start": "soon"}, "start must be in seconds"),
        ({"start": -1}, "start must be positive"),
        ({"duration": "0:00"}, "duration must be positive"),
        ({"scale": 0}, "scale must be positive"),
        ({"stretch_sound": True}, "give slow too"),
        ({"factor": 2, "slow": 2}, "not factor and slow"),
        ({"start": 1}, "two images take"),
        ({"duration": 100_000}, "more than 10000 frames apart; lower duration"),
        ({"fps": 0.1}, "less than one output frame"),
    ],
)
def test_bad_settings_are_refused(stills, tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        interpolate_video(stills, tmp_path / "out.mp4", never, **settings)
