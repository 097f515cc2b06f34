"""`widekernel interpolate` with the bundled model. tests/media covers more files, with a plain blend."""

import json
import signal
import subprocess
import sys
import urllib.error
import urllib.request
from dataclasses import replace
from fractions import Fraction
from itertools import pairwise
from types import SimpleNamespace

import av
import numpy as np
import pytest
import torch
from PIL import Image, ImageCms
from video_fixtures import (
    FILM,
    beep_of,
    chapters,
    chapters_of,
    cues_of,
    decode,
    flat,
    make_video,
    pan,
    planes_of,
    rgb_of,
    scene,
    sound,
    subtitles,
    times_of,
)
from widekernel import media, models
from widekernel.cli.main import main
from widekernel.models.interpolation.interpolators import INTERPOLATORS


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(arguments, status=0, device="cpu"):
        found = main(["interpolate", "--device", device, *arguments.split()])
        out, err = capsys.readouterr()
        assert found == status, err
        return SimpleNamespace(out=out, err=err)

    return run


@pytest.fixture
def refuse(run, tmp_path):
    def refuse(arguments, message, status=1):
        before = {file: file.is_file() and file.read_bytes() for file in tmp_path.rglob("*")}
        assert message in run(arguments, status).err
        assert {file: file.is_file() and file.read_bytes() for file in tmp_path.rglob("*")} == before

    return refuse


def error(image, truth):
    return np.abs(np.asarray(image, int) - truth).mean()


def test_film_doubles_with_true_middles_and_sound_in_sync(run, device):
    truth = pan(15, 3, 96, 64)
    make_video("in.mp4", truth[::2], options={"crf": "0"}, extras=[sound(seconds=0.33, beep=0.2)])
    report = run("in.mp4 -o out.mp4 --crf 0", device=device).out
    assert "16 frames at 47.952 a second, from 8; new frames: 7, cuts: 0" in report
    model = "sepconv_base" if str(device) == "cuda" else "sepconv_lite"
    assert f"{model} on {device}; backends that ran: custom" in report
    assert times_of("out.mp4") == [index / (2 * FILM) for index in range(16)]
    assert beep_of("out.mp4") == pytest.approx(beep_of("in.mp4"), abs=0.002)
    for old, new in zip(decode("in.mp4"), decode("out.mp4")[::2], strict=True):
        assert all(map(np.array_equal, planes_of(old), planes_of(new)))
    frames = rgb_of("out.mp4")
    for index in range(1, 14, 2):
        assert error(frames[index], truth[index]) < 0.7 * error(
            (frames[index - 1] + frames[index + 1]) // 2, truth[index]
        )


@pytest.mark.parametrize(("flags", "rate"), [("--factor 3", 30), ("--fps 30", 30), ("--slow 3", 10)])
def test_times_between_the_midpoints(run, flags, rate):
    truth = pan(4, 3, 96, 64)
    make_video("in.mkv", truth[::3], rate=10, codec="ffv1", pix_fmt="bgr0")
    run(f"in.mkv -o out.mkv --codec ffv1 {flags}")
    assert times_of("out.mkv") == [round(Fraction(index, rate), 3) for index in range(6)]
    closest = [np.argmin([error(frame, moment) for moment in truth]) for frame in rgb_of("out.mkv")]
    assert closest == [0, 1, 2, 3, 3, 3]


def test_uneven_frames_that_start_late_keep_their_times(run):
    make_video("in.mkv", pan(5), rate=25, times=[5000, 5040, 5200, 5210, 5400])
    run("in.mkv -o out.mp4")
    assert times_of("out.mp4")[::2] == times_of("in.mkv")


def test_a_cut_and_a_repeat_get_copies_and_a_fast_pan_does_not(run):
    fast, slow = pan(4, 30, 160, 90, seed=1), pan(2, 1, 160, 90, seed=2)
    make_video("in.mkv", [*fast, slow[0], *slow], codec="ffv1")
    assert "new frames: 4, cuts: 1" in run("in.mkv -o out.mp4 --crf 0").out
    copies = [index for index, pair in enumerate(pairwise(rgb_of("out.mp4")), 1) if np.array_equal(*pair)]
    assert copies == [7, 9, 10, 13]
    assert "new frames: 5, cuts: 0" in run("in.mkv -o out.mp4 --ignore-cuts --overwrite").out


@pytest.mark.parametrize("levels", [1, 2])
@pytest.mark.parametrize("matrix", [1, 6])
def test_a_nearly_still_frame_does_not_flicker(run, device, matrix, levels):
    vivid = np.clip(scene(1).astype(int) * 3 - 256, 0, 255).astype(np.uint8)
    frames = [av.VideoFrame.from_ndarray(vivid, "rgb24").reformat(format="yuv420p") for _ in range(2)]
    np.frombuffer(frames[1].planes[0], np.uint8)[0] += 1  # so that the model runs
    make_video("in.mkv", frames, codec="ffv1", colorspace=matrix, color_range=levels)
    assert "new frames: 1" in run("in.mkv -o out.mp4 --crf 0", device=device).out
    old, new, *_ = decode("out.mp4")
    assert (new.colorspace, new.color_range) == (matrix, levels)
    for before, after in zip(planes_of(old), planes_of(new), strict=True):
        assert abs((after - before).mean()) < 0.1 and error(after, before) < 0.5


def test_depth_tags_aspect_rotation_and_tracks_are_kept(run, device, caplog):
    cues = [(20, 60, "Voilà")]
    extras = [sound("flac", 0.2, 0.1), sound("pcm_s16le", 0.2, 0.05), subtitles(*cues), chapters((0, 100, "One"))]
    tags = {"colorspace": 9, "color_range": 1, "color_primaries": 9, "color_trc": 16}
    frames = [flat((level, 500, 520), "yuv420p10le", height=64) for level in (400, 402, 404)]
    make_video(
        "in.mkv",
        frames,
        rate=25,
        options={"qp": "0"},
        rotation=90,
        extras=extras,
        pix_fmt="yuv420p10le",
        sample_aspect_ratio=Fraction(4, 3),
        **tags,
    )
    run("in.mkv -o out.mp4 --crf 0", device=device)
    new = decode("out.mp4")[1]
    assert (new.format.name, new.rotation) == ("yuv420p10le", 90)
    assert {name: getattr(new, name) for name in tags} == tags
    assert planes_of(new)[0].mean() == pytest.approx(401, abs=1)
    assert (cues_of("out.mp4"), chapters_of("out.mp4")) == (cues, [(0, "One")])
    assert [beep_of("out.mp4", track)[0] for track in (0, 1)] == pytest.approx([0.1, 0.05], abs=0.002)
    assert "(pcm_s16le) is converted to aac" in caplog.text
    with av.open("out.mp4") as container:
        assert container.streams.video[0].sample_aspect_ratio == Fraction(4, 3)


@pytest.mark.parametrize(
    ("size", "device"),
    [
        ((321, 179), "cpu"),
        ((16, 16), "cpu"),
        ((1280, 720), "cpu"),
        pytest.param((3840, 2160), "cuda", marks=pytest.mark.gpu),
    ],
)
def test_the_size_is_kept(run, size, device):
    make_video("in.mkv", [flat((level, 120, 140), "yuv420p", *size) for level in (100, 104)], codec="ffv1")
    assert "new frames: 1" in run("in.mkv -o out.mp4", device=device).out
    assert [(frame.width, frame.height) for frame in decode("out.mp4")] == [size] * 4


def test_tiles_and_backend_are_reported(run):
    make_video("in.mp4", pan(2, 4, 640, 16))
    run("in.mp4 -o whole.mp4 --crf 0")
    assert (
        "in tiles of 128; backends that ran: torch" in run("in.mp4 -o out.mp4 --crf 0 --tile 128 --backend torch").out
    )
    assert error(rgb_of("out.mp4")[1], rgb_of("whole.mp4")[1]) < 0.5


def test_a_folder_in_numeric_order_to_a_video_or_a_folder(run, refuse, tmp_path, caplog):
    (tmp_path / "frames").mkdir()
    for number in range(1, 11):
        Image.new("RGB", (16, 16), (2 * number, 100, 200)).save(f"frames/{number}.png")
    run("frames -o more")
    reds = [np.asarray(Image.open(file))[..., 0].mean() for file in sorted((tmp_path / "more").iterdir())]
    assert reds[::2] == list(range(2, 21, 2)) and reds[1:-1:2] == pytest.approx(range(3, 20, 2), abs=1)
    assert not caplog.text
    refuse("frames -o more/ --overwrite", "more exists and is not an empty folder")
    refuse("frames -o frames/", "not an empty folder")
    assert "at 24 a second" in run("frames -o out.mp4 --source-fps 24 --factor 1").out
    assert "at 25 a second" in run("frames -o out.mkv --factor 1").out and "--source-fps" in caplog.text
    Image.new("RGB", (8, 16)).save("frames/7.png")
    refuse("frames -o other.mp4", "7.png is 8x16, but 1.png is 16x16")


@pytest.mark.parametrize("rotation", [90, 180, 270])
def test_a_videos_frames_are_written_upright(run, tmp_path, rotation):
    make_video("in.mkv", pan(1), codec="ffv1", pix_fmt="bgr0", rotation=rotation)
    (tmp_path / "out").mkdir()
    run("in.mkv -o out/")
    assert np.array_equal(Image.open("out/000002.png"), np.rot90(pan(1)[0], rotation // 90))


def test_two_images(run, refuse, device):
    truth = pan(5, 2, 97, 63)
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    Image.fromarray(truth[0]).save("a.png", icc_profile=profile)
    Image.fromarray(truth[4]).convert("RGBA").save("b.png")
    for flags, name, moment in (("", "middle.png", 2), ("--time 0.25", "early.JPG", 1)):
        run(f"a.png b.png -o {name} {flags}", device=device)
        with Image.open(name) as image:
            assert np.argmin([error(image, frame) for frame in truth]) == moment
            assert image.info["icc_profile"] == profile
    assert "5 frames at 4 a second" in run("a.png b.png -o out.mp4 --fps 4", device=device).out
    Image.fromarray(truth[0][1:]).save("c.png")
    refuse("a.png c.png -o out.png", "c.png is 97x62, but a.png is 97x63")
    refuse("a.png none.png -o out.png", "none.png cannot be read")
    refuse("a.png b.png -o b.png --overwrite", "b.png is the input")
    refuse("a.png b.png -o out.png --factor 4", "--factor needs a video or a folder")
    refuse("a.png b.png -o out.png --time 1.5", "time must lie")
    refuse("a.png -o out.png", "takes two input images")


@pytest.mark.parametrize("suffix", ["png", "tif", "ppm"])
def test_sixteen_bit_images_keep_their_bits(run, suffix):
    pixels = np.random.default_rng(0).integers(0, 65536, (16, 32, 3), np.uint16)
    make_video("a.png", [av.VideoFrame.from_ndarray(pixels, "rgb48le")], codec="png", pix_fmt="rgb48be")
    run(f"a.png a.png -o b.{suffix}")
    run(f"b.{suffix} a.png -o c.png")
    assert np.array_equal(decode("c.png")[0].to_ndarray(format="rgb48le"), pixels)


def test_short_and_broken_files(run, refuse, tmp_path):
    make_video("one.mp4", pan(1))
    assert "2 frames" in run("one.mp4 -o held.mp4").out
    with av.open("none.mkv", "w") as container:
        container.mux(sound()(container))
    refuse("none.mkv -o out.mp4", "none.mkv holds no video")
    content = make_video(tmp_path / "cut.mkv", pan(30), gop_size=1).read_bytes()
    (tmp_path / "cut.mkv").write_bytes(content[: len(content) // 2])
    refuse("cut.mkv -o out.mp4", "cut.mkv is truncated")
    parts = [make_video(tmp_path / f"{width}.h264", pan(6, width=width)).read_bytes() for width in (32, 48)]
    (tmp_path / "in.h264").write_bytes(b"".join(parts))
    refuse("in.h264 -o out.mp4", "changes size from 32x48 to 48x48")


def test_several_videos_go_to_a_folder_and_a_broken_one_stops_no_other(run, refuse, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.mp4").write_text("broken")
    make_video("in/b.avi", pan(1), codec="mpeg4")
    make_video("in/c.mkv", pan(1))
    outcome = run("in -o out/ --scale 0.5 --animation --start 0", status=1)
    assert "skipped in/a.mp4" in outcome.err and "1 of 3 videos" in outcome.err
    assert sorted(file.name for file in (tmp_path / "out").iterdir()) == ["b.mp4", "c.mkv"]
    assert [frame.width for frame in decode("out/b.mp4")] == [32, 32]
    refuse("in/b.avi in/c.mkv -o out", "out/b.mp4 exists")
    assert run("in/b.avi in/c.mkv -o out --overwrite").out.count("Wrote") == 2


def test_a_folder_of_videos_may_hold_thumbnails_animations_and_discs(run, tmp_path):
    (tmp_path / "in").mkdir()
    first, second = map(Image.fromarray, pan(2))
    make_video("in/a.mp4", pan(1))
    make_video("in/b.vob", pan(2), codec="mpeg2video")
    for name in ("a.jpg", "b.jpg", "folder.jpg"):
        first.save(f"in/{name}")
    first.save("in/c.webp", save_all=True, append_images=[second], duration=100)
    run("in -o out/ --factor 1")
    assert sorted(file.name for file in (tmp_path / "out").iterdir()) == ["a.mp4", "b.mp4", "c.mp4"]
    first.save("in/poster.jpg")
    assert "its videos are left out" in run("in -o frames/ --factor 1").err


REFUSALS = {
    "in.mp4 wide.mkv -o out/ --codec ffv1 --crf 3": "ffv1 takes no crf",
    "in.mp4 -o in.mp4 --overwrite": "in.mp4 is the input",
    "in.mp4 -o wide.mkv": "wide.mkv exists",
    "in.mp4 -o missing/out.mp4": "there is no folder missing",
    "in.mp4 -o out.avi": "must end in one of",
    "in.mp4 -o out.mp4 --factor 129": "more than 128 frames",
    "in.mp4 -o out.mp4 --slow 1e999999999": "slow must be a number",
    "in.mp4 -o out.mp4 --fps 1001": "the limit is 1000",
    "in.mp4 -o out.mp4 --factor 3 --slow 2": "not factor and slow",
    "in.mp4 -o out.mp4 --start 1m": "start must be in seconds",
    "in.mp4 -o out.gif --crf 20": "is a GIF",
    "in.mp4 wide.png -o out/": "wide.png is an image among videos",
    "in.mp4 ./in.mp4 -o out/": "would both become",
    "in.mp4 wide.mkv -o . --overwrite": "in.mp4 is the input",
    "in.mp4 -o out.mp4 --codec prores": "codec must be one of",
    "in.mp4 -o out.mp4 --codec h264 --crf 60": "crf must be",
    "in.mp4 -o out.mp4 --time 0.5": "--time is for one image",
    "in.mp4 -o out.mp4 --tile 0": "--tile",
    "in.mp4 in.mp4 -o out.mp4": "need a folder as the output",
    "missing.mp4 -o out.mp4": "missing.mp4",
    "wide.mkv -o out.mp4": "wide.mkv is 16400x16; the limits",
    "wide.png wide.png -o out.png": "wide.png is 16400x1; the limits",
}
WITHOUT_TORCH = """
import sys
sys.modules["torch"] = None
from widekernel.cli.main import main
assert main(["interpolate", "--help"]) == 0
assert all([main(["interpolate", *arguments.split()]) for arguments in sys.argv[1:]])
"""


def test_help_and_refusals_do_not_wait_for_pytorch(tmp_path):
    make_video(tmp_path / "in.mp4", pan(2))
    make_video(tmp_path / "wide.mkv", [flat((0, 0, 0), width=16400, height=16)], codec="ffv1")
    Image.new("L", (16400, 1)).save(tmp_path / "wide.png")
    files = set(tmp_path.iterdir())
    command = [sys.executable, "-c", WITHOUT_TORCH, *REFUSALS]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and "--slow" in done.stdout, done.stderr
    for line, message in zip(done.stderr.splitlines(), REFUSALS.values(), strict=True):
        assert line.startswith("error: ") and message in line
    assert set(tmp_path.iterdir()) == files


@pytest.mark.parametrize(("number", "output"), [(signal.SIGINT, "out.mp4"), (signal.SIGTERM, "out/")])
def test_an_interruption_leaves_nothing(refuse, monkeypatch, number, output):
    make_video("in.mp4", pan(6))
    frames, calls = models.FrameInterpolator.frames, []

    def interrupted(*arguments):
        calls.append(None)
        if len(calls) == 4:
            signal.raise_signal(number)
        return frames(*arguments)

    monkeypatch.setattr(models.FrameInterpolator, "frames", interrupted)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs start with it ignored
    try:
        refuse(f"in.mp4 -o {output}", "interrupted", status=130)
    finally:
        signal.signal(signal.SIGINT, handler)


def test_no_output_without_trained_weights(refuse, tmp_path, monkeypatch):
    def offline(url, timeout):
        raise urllib.error.URLError("no route")

    make_video("in.mp4", pan(2))
    torch.save({"other.weight": torch.zeros(1)}, "other.pth")
    (tmp_path / "hub" / "checkpoints").mkdir(parents=True)
    monkeypatch.setattr(urllib.request, "urlopen", offline)
    monkeypatch.setattr(torch.hub, "get_dir", lambda: str(tmp_path / "hub"))
    refuse("in.mp4 -o out.mp4 --model sepconv_plus", "--model sepconv_plus --checkpoint FILE")
    refuse("in.mp4 -o out.mp4 --checkpoint other.pth", "other.pth does not fit sepconv_lite")
    lost = replace(INTERPOLATORS["sepconv_lite"], weights={"v1": tmp_path / "lost.safetensors"})
    monkeypatch.setitem(INTERPOLATORS, "sepconv_lite", lost)
    refuse("in.mp4 -o out.mp4", "lost.safetensors does not exist")


def test_a_checkpoints_weights_are_the_ones_used(run, refuse):
    make_video("in.mkv", pan(2, 6), codec="ffv1", pix_fmt="bgr0")
    weights = models.create_model("sepconv_lite").state_dict()  # these make a plain blend
    torch.save(weights, "blend.pth")
    run("in.mkv -o out.mkv --codec ffv1 --checkpoint blend.pth")
    first, middle, second, _ = rgb_of("out.mkv")
    assert np.abs(middle - (first + second) / 2).max() <= 0.5
    torch.save({key: value * torch.nan if "filters" in key else value for key, value in weights.items()}, "nan.pth")
    refuse("in.mkv -o nan.mkv --checkpoint nan.pth", "holds NaN")


def test_python_writes_what_the_command_writes(run):
    make_video("in.mp4", pan(3, 4))
    assert not run("in.mp4 -o command.mp4 --crf 0 --quiet").out
    summary = media.interpolate_video("in.mp4", "python.mp4", models.FrameInterpolator(device="cpu"), crf=0)
    assert summary.frames_made == 2 and np.array_equal(rgb_of("python.mp4"), rgb_of("command.mp4"))


def test_the_benchmark_records_the_model_and_the_command(tmp_path, device):
    record = tmp_path / "record.json"
    flags = f"--interpolation --frame-size 64x48 --budget 1e-6 --device {device}"
    assert main(["bench", *flags.split(), "--output", str(record)]) == 0
    model, command = json.loads(record.read_text())["results"]
    assert (model["mode"], command["mode"], model["size"]) == ("model", "command", [64, 48])
    assert model["ran"] == command["ran"] == ["custom"]
    assert ("peak_bytes" in model) == (device == "cuda")
    assert command["repeats"]["frame"] == (480 if device == "cuda" else 16)
