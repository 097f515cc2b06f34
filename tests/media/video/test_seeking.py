import re

import av
import numpy as np
import pytest
import torch
from video_fixtures import decode, make_video, pan, remux
from widekernel.media.video import frame_index
from widekernel.media.video.colour import to_rgb
from widekernel.media.video.seeking import SeekingReader

GROUPS = {"crf": "10", "preset": "veryfast", "x264-params": "keyint=8:min-keyint=8:bframes=2:b-adapt=0"}
OPEN_GROUPS = GROUPS | {"x264-params": GROUPS["x264-params"] + ":open-gop=1"}


def played(path):
    return torch.stack([(to_rgb(frame) * 255).round().byte() for frame in decode(path)])


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("closed.mp4", "libx264", GROUPS),
        ("open.mp4", "libx264", OPEN_GROUPS),
        ("open.mkv", "libx264", OPEN_GROUPS),
        ("stream.ts", "libx264", GROUPS),
        ("bare.h264", "libx264", GROUPS),
        ("reordered.avi", "libx264", GROUPS),
        ("old.avi", "mpeg4", {"g": "8", "bf": "2"}),
        ("old.mpg", "mpeg2video", {"g": "8", "bf": "2"}),
    ],
)
def test_any_frames_equal_those_of_playing_through(tmp_path, name, codec, options):
    path = make_video(tmp_path / name, pan(30), codec=codec, options=options, rate=25)
    expected, reader = played(path), SeekingReader(path)
    assert len(reader) == 30
    for indices in (range(30), [29, 0, 17, 17, 8, 7], *([index] for index in range(30))):
        assert torch.equal(reader.read(indices), expected[list(indices)]), indices


def test_stamps_in_decoding_order(tmp_path):
    def stamp(index, packet):
        packet.pts = packet.dts = index * packet.duration
        return packet

    source = make_video(tmp_path / "source.mp4", pan(30), options=GROUPS)
    reader, expected = SeekingReader(remux(source, tmp_path / "stamped.mp4", stamp)), played(source)
    assert torch.equal(reader.read(range(30)), expected)
    assert torch.equal(reader.read([19, 26]), expected[[19, 26]])


def test_a_late_frame_decodes_only_its_group(tmp_path, monkeypatch):
    reader = SeekingReader(make_video(tmp_path / "long.mp4", pan(80), options=GROUPS))
    packets, decode_packet = [], frame_index.decode_packet
    monkeypatch.setattr(
        frame_index, "decode_packet", lambda packet: packets.append(packet.pts) or decode_packet(packet)
    )
    reader.read([2, 67])
    assert 0 < len(packets) <= 16
    with pytest.raises(IndexError, match="has 80 frames"):
        reader.read([80])


def test_a_damaged_packet_does_not_shift_the_frames_behind_it(tmp_path):
    def damage(index, packet):
        if index != 11:
            return packet
        broken = av.Packet(b"\xff" * packet.size)
        broken.pts, broken.dts, broken.time_base = packet.pts, packet.dts, packet.time_base
        broken.duration = packet.duration
        return broken

    source = make_video(tmp_path / "source.mp4", pan(24), options={"x264-params": "keyint=8:min-keyint=8:bframes=0"})
    reader, expected = SeekingReader(remux(source, tmp_path / "damaged.mp4", damage)), played(source)
    assert [index for index, frame in enumerate(reader.frames(range(24))) if frame is None] == [11]
    assert torch.equal(reader.read([11, 16, 23]), expected[[10, 16, 23]])


@pytest.mark.parametrize("degrees", [90, 180, 270])
def test_frames_come_upright(tmp_path, degrees):
    path = make_video(tmp_path / "phone.mp4", pan(2), rotation=degrees)
    reader = SeekingReader(path)
    expected = torch.rot90(played(path), decode(path)[0].rotation // 90, (2, 3))  # both count anticlockwise
    assert torch.equal(reader.read([0, 1]), expected)
    assert (reader.height, reader.width) == expected.shape[2:]


@pytest.mark.parametrize(("matrix", "tag"), [("ITU709", 1), ("ITU601", 6)])
def test_the_colour_matrix_is_honoured(tmp_path, matrix, tag):
    red = av.VideoFrame.from_ndarray(np.full((48, 64, 3), (200, 40, 60), np.uint8), "rgb24")
    frame = red.reformat(format="yuv420p", dst_colorspace=matrix)
    pixels = SeekingReader(make_video(tmp_path / "red.mp4", [frame], colorspace=tag)).read([0])
    assert pixels[0, :, 20, 20].tolist() == pytest.approx([200, 40, 60], abs=2)


def test_a_seek_keeps_what_the_first_packet_says_about_the_encoder(tmp_path):
    """FFmpeg decodes 4:4:4 in another way if x264 before core 151 wrote it, so a false version spoils every frame."""
    frames = pan(16, width=192, height=128)
    for frame in frames:
        frame[:, 64:96] = np.random.default_rng(0).integers(256, size=(128, 32, 3))
    path = make_video(tmp_path / "new.mp4", frames, options=GROUPS | {"crf": "35"}, pix_fmt="yuv444p")
    old = tmp_path / "old.mp4"
    old.write_bytes(re.sub(rb"x264 - core \d{3}", b"x264 - core 142", path.read_bytes()))
    assert torch.equal(SeekingReader(path).read([8])[0], played(path)[8])
    assert not torch.equal(SeekingReader(old).read([8])[0], played(path)[8])
