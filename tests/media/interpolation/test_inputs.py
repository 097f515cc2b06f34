from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image
from video_fixtures import blend, decode, flat, make_video, never, pan, rgb_of, scene, sound, times_of
from widekernel.media.interpolation.pipeline import interpolate_video
from widekernel.media.video.folder_reader import FolderReader


def refused(source, message, between=never, kind=ValueError, **options):
    before = set(source.parent.iterdir())
    with pytest.raises(kind, match=message):
        interpolate_video(source, source.with_name("out.mp4"), between, **options)
    assert set(source.parent.iterdir()) == before


@pytest.mark.parametrize(("width", "height"), [(321, 179), (320, 179), (16, 16), (1280, 720), (3840, 2160)])
def test_the_size_is_kept(tmp_path, width, height):
    frames = [flat((level, 120, 140), width=width, height=height) for level in (100, 104)]
    source = make_video(tmp_path / "in.mkv", frames, codec="ffv1")
    notices = interpolate_video(source, tmp_path / "out.mp4", blend).notices
    assert [(frame.width, frame.height) for frame in decode(tmp_path / "out.mp4")] == [(width, height)] * 4
    assert len(notices) == height % 2


def test_a_frame_over_the_limit_is_refused(tmp_path):
    source = make_video(tmp_path / "in.mkv", [flat((0, 0, 0), width=16400, height=16)], codec="ffv1")
    refused(source, r"in\.mkv is 16400x16; the limits")


def test_one_frame_is_held(tmp_path):
    interpolate_video(make_video(tmp_path / "in.mp4", pan(1), rate=25), tmp_path / "out.mp4", never)
    assert times_of(tmp_path / "out.mp4") == [0, Fraction(1, 50)]


@pytest.mark.parametrize("video_track", [False, True])
def test_a_file_without_frames_is_refused(tmp_path, video_track):
    with av.open(str(tmp_path / "in.mkv"), "w") as container:
        if video_track:
            container.add_stream("ffv1")
        container.mux(sound()(container))
    refused(tmp_path / "in.mkv", r"in\.mkv holds no")


def test_missing_empty_and_foreign_files_are_named(tmp_path):
    source = tmp_path / "in.mp4"
    refused(source, r"in\.mp4", kind=FileNotFoundError)
    for content in (b"", b"not a video" * 100):
        source.write_bytes(content)
        refused(source, r"in\.mp4 is not a video")


@pytest.mark.parametrize(
    ("suffix", "muxer"),
    [
        ("mp4", None),
        ("mp4", {"movflags": "faststart"}),
        ("mp4", {"movflags": "frag_keyframe"}),
        ("mkv", None),
        ("avi", None),
        ("flv", None),
    ],
)
def test_a_truncated_file_is_refused(tmp_path, suffix, muxer):
    source = make_video(tmp_path / f"in.{suffix}", pan(30), muxer=muxer, gop_size=1)
    source.write_bytes(source.read_bytes()[: source.stat().st_size * 2 // 3])
    refused(source, rf"in\.{suffix} .*truncated")


def test_a_transport_stream_that_is_cut_off_gets_a_notice(tmp_path):
    source = make_video(tmp_path / "in.ts", pan(12))
    assert not interpolate_video(source, tmp_path / "whole.mp4", blend).notices
    source.write_bytes(source.read_bytes()[: 188 * 20 + 7])
    assert "may be truncated" in interpolate_video(source, tmp_path / "out.mp4", blend).notices[0]


def test_a_file_that_states_no_length_is_read_whole(tmp_path):
    source = make_video(tmp_path / "in.mkv", pan(10), muxer={"live": "1"})
    assert interpolate_video(source, tmp_path / "out.mp4", blend).frames_written == 20


@pytest.mark.parametrize("lost", [0, 5, 10, 11])
def test_a_damaged_packet_is_reported_and_shortens_nothing(tmp_path, lost):
    source = make_video(tmp_path / "in.mp4", pan(12), rate=25, gop_size=1)
    with av.open(str(source)) as container:
        position, size = [(packet.pos, packet.size) for packet in container.demux()][lost]
    with source.open("r+b") as file:
        file.seek(position)
        file.write(b"\xff" * size)
    summary = interpolate_video(source, tmp_path / "out.mp4", blend)
    assert times_of(tmp_path / "out.mp4") == [Fraction(index, 50) for index in range(24)]
    assert summary.frames_read == 11
    assert any("1 damaged packet" in notice for notice in summary.notices)


def test_a_size_that_changes_midway_is_an_error(tmp_path):
    parts = [make_video(tmp_path / f"{width}.h264", pan(12, width=width)).read_bytes() for width in (64, 96)]
    (tmp_path / "in.h264").write_bytes(b"".join(parts))
    refused(tmp_path / "in.h264", r"in\.h264 changes size from 64x48 to 96x48", blend)


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "frames"
    folder.mkdir()
    for number in range(1, 11):
        Image.new("RGB", (32, 16), (2 * number, 100, 200)).save(folder / f"{number}.png")
    for name in (".DS_Store", "._1.png", "Thumbs.db"):
        (folder / name).write_bytes(b"junk")
    return folder


@pytest.mark.parametrize(("codec", "error"), [("ffv1", 0), ("h264", 3)])
def test_a_folder_plays_in_numeric_order(folder, tmp_path, codec, error):
    output = tmp_path / "out.mkv"
    interpolate_video(folder, output, blend, source_fps=10, codec=codec, crf=0 if codec == "h264" else None)
    assert times_of(output) == [Fraction(index, 20) for index in range(20)]
    expected = [(red, 100, 200) for red in (*range(2, 21), 20)]
    assert np.abs(np.subtract([frame[0, 0] for frame in rgb_of(output)], expected)).max() <= error


def test_bad_folders_are_refused(folder):
    Image.new("RGB", (16, 16)).save(folder / "7.png")
    refused(folder, r"7\.png is 16x16, but 1\.png is 32x16", source_fps=10)
    (folder / "7.png").write_bytes(b"")
    refused(folder, r"7\.png cannot be read", source_fps=10)
    (folder / "7.png").write_bytes((folder / "6.png").read_bytes()[:-40])
    refused(folder, r"7\.png cannot be read", blend, source_fps=10)
    (folder / "empty").mkdir()
    refused(folder / "empty", "empty holds no frames", source_fps=10)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
def test_exif_rotation_is_applied(tmp_path, suffix):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(scene(0)).save(tmp_path / f"1.{suffix}", exif=exif)
    reader = FolderReader(tmp_path, 1)
    [frame] = reader
    assert frame.pixels.shape == (3, reader.picture.height, reader.picture.width) == (3, 64, 48)


def test_sixteen_bit_images_keep_their_bits(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 65536, (16, 32, 3), np.uint16)
    make_video(tmp_path / "1.png", [av.VideoFrame.from_ndarray(pixels, "rgb48le")], codec="png", pix_fmt="rgb48be")
    interpolate_video(tmp_path, tmp_path / "out.mkv", never, source_fps=1, codec="ffv1")
    assert np.array_equal(decode(tmp_path / "out.mkv")[0].to_ndarray(format="rgb48le"), pixels)


@pytest.mark.parametrize(
    ("given", "read"),
    [((1, 10, 2), (1, 2, 10)), ((10, 1, 2), (1, 2, 10)), ((10, 2, 1), (10, 2, 1)), ((10, 2), (10, 2))],
)
def test_only_a_wildcards_order_is_put_right(folder, given, read):
    reader = FolderReader([folder / f"{number}.png" for number in given], 1)
    assert tuple(int(file.stem) for file in reader.files) == read
    assert len(list(reader.notices)) == (given != read)


def test_a_colour_profile_that_a_video_loses_is_reported(folder, tmp_path):
    Image.new("RGB", (32, 16)).save(folder / "1.png", icc_profile=b"a profile")
    [notice] = interpolate_video(folder, tmp_path / "out.mp4", blend, source_fps=10).notices
    assert "colour profile" in notice
    assert not interpolate_video(folder, tmp_path / "more", blend).notices
