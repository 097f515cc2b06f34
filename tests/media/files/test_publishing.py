"""An output is whole or absent, and takes the place of no input, pipe, device or link."""

import errno
import os
import shutil
import tty
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from full_disk import room_for
from image_files import png
from video_fixtures import blend, make_video, pan
from widekernel.media import interpolate_images, interpolate_video
from widekernel.media.files.publishing import published, published_folder


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def write(path, content, **options):
    with published(path, **options) as partial:
        partial.write_bytes(content)


@pytest.mark.parametrize("suffix", ["png", "jpg", "webp", "tif", "bmp", "ppm"])
@pytest.mark.parametrize("bits", [8, 16])
def test_a_full_disk_keeps_the_old_image(tmp_path, suffix, bits):
    source, output = tmp_path / "a.png", tmp_path / f"out.{suffix}"
    source.write_bytes(png(np.random.default_rng(0).integers(0, 2**bits, (48, 64, 3)), bits))
    interpolate_images(source, source, output, blend)
    before = contents(tmp_path)
    for room in (100, len(before[output]) - 1):
        with pytest.raises(OSError, match=rf"cannot write .*out\.{suffix}: File too large"), room_for(room):
            interpolate_images(source, source, output, blend, overwrite=True)
        assert contents(tmp_path) == before


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "mov", "webm"])
def test_a_full_disk_keeps_the_old_video(tmp_path, suffix):
    source, output = make_video(tmp_path / "in.mkv", pan(3)), tmp_path / f"out.{suffix}"
    interpolate_video(source, output, blend)
    before = contents(tmp_path)
    size = len(before[output])
    for room in (10, size // 2, size - 100, size - 1):
        with pytest.raises(OSError, match=rf"cannot write .*out\.{suffix}: File too large"), room_for(room):
            interpolate_video(source, output, blend, overwrite=True)
        assert contents(tmp_path) == before


def test_a_full_disk_leaves_no_frames(tmp_path):
    source = make_video(tmp_path / "in.mkv", pan(3))
    with pytest.raises(OSError, match=r"cannot write .*frames/000001\.png"), room_for(100):
        interpolate_video(source, f"{tmp_path}/frames/", blend)
    assert list(tmp_path.iterdir()) == [source]


def test_a_folder_on_another_disk_gets_all_files_or_none(tmp_path, monkeypatch):
    def copy_the_second_in_part(file, folder):
        (folder / file.name).write_bytes(b"wh")
        if len(os.listdir(folder)) == 2:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(shutil, "move", copy_the_second_in_part)
    (tmp_path / "mount").mkdir()
    with (
        pytest.raises(OSError, match=r"cannot write .*mount: No space"),
        published_folder(tmp_path / "mount") as folder,
    ):
        for name in "abc":
            (folder / name).write_bytes(b"whole")
    assert contents(tmp_path) == {}


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_pipe_is_written_through(tmp_path, overwrite):
    os.mkfifo(pipe := tmp_path / "pipe")
    content = os.urandom(200_000)  # more than a pipe holds
    with ThreadPoolExecutor(1) as thread:
        received = thread.submit(pipe.read_bytes)
        write(pipe, content, overwrite=overwrite)
    assert received.result() == content and pipe.is_fifo() and os.listdir(tmp_path) == ["pipe"]


def test_a_device_is_written_through(tmp_path):
    screen, terminal = os.openpty()
    with open(screen, "rb", buffering=0) as shown, open(terminal, "wb"):
        tty.setraw(terminal)
        (tmp_path / "device").symlink_to(os.ttyname(terminal))
        write(tmp_path / "device", b"text", overwrite=True)
        assert shown.read(4) == b"text" and (tmp_path / "device").is_char_device()


def test_a_link_and_the_old_permissions_stay(tmp_path):
    (tmp_path / "file").write_bytes(b"old")
    (tmp_path / "file").chmod(0o640)
    (tmp_path / "link").symlink_to("file")
    with pytest.raises(FileExistsError):
        write(tmp_path / "link", b"new")
    write(tmp_path / "link", b"new", overwrite=True)
    assert (tmp_path / "link").is_symlink() and (tmp_path / "file").read_bytes() == b"new"
    assert (tmp_path / "file").stat().st_mode & 0o777 == 0o640
