import os
import signal
import subprocess
import sys
import threading

import pytest
import torch
from video_fixtures import blend, decode, flat, make_video, never, pan, sound
from widekernel.media.interpolation.pipeline import interpolate_video
from widekernel.media.video import video_reader, video_writer


@pytest.fixture
def source(tmp_path):
    return make_video(tmp_path / "in.mp4", pan(12), extras=[sound()])


def test_the_input_is_never_the_output(source, tmp_path):
    content = source.read_bytes()
    (tmp_path / "soft.mp4").symlink_to(source)
    (tmp_path / "hard.mp4").hardlink_to(source)
    for name in ("in.mp4", "soft.mp4", "hard.mp4"):
        with pytest.raises(ValueError, match=f"{name} is the input"):
            interpolate_video(source, tmp_path / name, never, overwrite=True)
    assert source.read_bytes() == content


def test_an_existing_output_is_replaced_only_on_request(source, tmp_path):
    output = tmp_path / "out.mp4"
    output.write_bytes(b"old")
    with pytest.raises(FileExistsError, match=r"out\.mp4 exists"):
        interpolate_video(source, output, never)
    assert output.read_bytes() == b"old"
    interpolate_video(source, output, blend, overwrite=True)
    assert len(decode(output)) == 24
    assert output.stat().st_mode == source.stat().st_mode


@pytest.mark.parametrize("name", ["missing/out.mp4", "in.mp4/out.mp4", "folder.mp4", "out.wmv", "out"])
def test_an_impossible_output_is_refused(source, tmp_path, name):
    (tmp_path / "folder.mp4").mkdir()
    with pytest.raises((OSError, ValueError), match=name):
        interpolate_video(source, tmp_path / name, never, overwrite=True)


@pytest.fixture
def ordinary_user():
    """Root can write anywhere. Permission checks go by the real user ID, so that becomes `nobody`'s."""
    user = os.getuid()
    if user == 0:
        os.setreuid(65534, -1)
    yield
    os.setreuid(user, -1)


def test_a_read_only_folder_is_refused(source, tmp_path, monkeypatch, ordinary_user):
    tmp_path.chmod(0o777)
    monkeypatch.chdir(tmp_path)  # the folders above it are private
    (tmp_path / "locked").mkdir(0o555)
    assert os.access(".", os.W_OK)
    with pytest.raises(PermissionError, match=r"locked/out\.mp4"):
        interpolate_video(source, "locked/out.mp4", never)


def test_names_that_ffmpeg_could_misread(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source.rename("take:1 é.mp4")
    interpolate_video("take:1 é.mp4", "take:2 [%d].MP4", blend)
    assert len(decode(tmp_path / "take:2 [%d].MP4")) == 24


@pytest.mark.parametrize("old", [None, b"old"])
def test_ctrl_c_leaves_nothing(source, tmp_path, old):
    output = tmp_path / "out.mp4"
    if old:
        output.write_bytes(old)
    files, threads = set(tmp_path.iterdir()), set(threading.enumerate())

    def interrupt(done, total):
        assert (output.read_bytes() if output.exists() else None) == old
        if done == 15:
            signal.raise_signal(signal.SIGINT)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs start with it ignored
    try:
        with pytest.raises(KeyboardInterrupt):
            interpolate_video(source, output, blend, overwrite=True, progress=interrupt)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert set(tmp_path.iterdir()) == files and set(threading.enumerate()) <= threads
    assert not old or output.read_bytes() == old


def test_a_failing_disk_is_a_named_error(source, tmp_path):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"cannot write .*out\.mp4"):
            interpolate_video(source, tmp_path / "out.mp4", blend)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize("spoil", [lambda x: x[:, 1:], lambda x: x * torch.nan, lambda x: x.byte(), lambda x: None])
def test_a_bad_frame_from_the_callable_is_an_error(source, tmp_path, spoil):
    with pytest.raises(ValueError, match="between"):
        interpolate_video(source, tmp_path / "out.mp4", lambda first, second, time: spoil(first))
    assert list(tmp_path.iterdir()) == [source]


def test_decoding_and_encoding_go_on_during_the_callable(source, tmp_path, monkeypatch):
    entered, decoded, encoded = threading.Event(), threading.Event(), threading.Event()

    def gate(module, name, call, passed):
        function, calls = getattr(module, name), []

        def gated(*arguments):
            calls.append(None)
            if len(calls) == call:
                assert entered.wait(60)
                passed.set()
            return function(*arguments)

        monkeypatch.setattr(module, name, gated)

    def between(first, second, time):
        entered.set()
        assert decoded.wait(60) and encoded.wait(60)
        return first

    gate(video_reader.VideoReader, "_checked", 10, decoded)
    gate(video_writer.VideoWriter, "write_stored", 1, encoded)
    assert interpolate_video(source, tmp_path / "out.mp4", between).frames_made == 11


PEAKS = """
import re, sys
from pathlib import Path
from widekernel.media.interpolation import interpolate_video

for source in sys.argv[1:]:
    print(interpolate_video(source, source + ".mkv", lambda a, b, t: a.lerp(b, t), factor=4).frames_written)
    print(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_is_flat_in_length(tmp_path):
    frames = [flat((100 + index % 7, 120, 140), width=64, height=64) for index in range(2500)]
    sources = [make_video(tmp_path / f"{count}.mp4", frames[:count]) for count in (125, 2500)]
    run = subprocess.run([sys.executable, "-c", PEAKS, *sources], check=True, capture_output=True, text=True)
    few, short_peak, many, long_peak = map(int, run.stdout.split())
    assert (few, many) == (500, 10_000)
    assert long_peak < 1.1 * short_peak


def test_what_training_uses_imports_without_pyav():
    code = "import sys; sys.modules['av'] = None; import widekernel.media.idx"
    subprocess.run([sys.executable, "-c", code], check=True)
