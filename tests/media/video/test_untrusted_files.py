"""The clip reader gives the frames of a straight decode, also where flags and timestamps say something else."""

import re
from contextlib import suppress
from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from video_fixtures import make_video, pan, remux
from widekernel.media.video import frame_index
from widekernel.media.video.colour import to_rgb
from widekernel.media.video.seeking import SeekingReader

X264 = "keyint=8:min-keyint=8:bframes=2:b-adapt=0"
GROUPS = {"g": "8", "bf": "2"}
VOP = b"\0\0\1\xb6"


def assert_plays_through(path):
    played = []
    with av.open(str(path)) as container:
        for packet in container.demux(video=0):
            with suppress(av.InvalidDataError):
                played += [(to_rgb(frame) * 255).round().byte() for frame in packet.decode()]
    assert len(SeekingReader(path)) == len(played) > 8
    assert torch.equal(SeekingReader(path).read(range(len(played))), torch.stack(played))
    reader = SeekingReader(path)
    assert (np.diff(reader.times) > 0).all()
    for index in reversed(range(len(played))):
        assert torch.equal(reader.read([index])[0], played[index]), index


@pytest.mark.parametrize(
    ("suffixes", "codec", "options"),
    [
        ("avi asf flv ts vob h264", "libx264", {"x264-params": f"{X264}:open-gop=1"}),
        ("mp4 mkv avi ts", "libx264", {"x264-params": "keyint=8:intra-refresh=1:bframes=0"}),
        ("mp4 ts", "libx265", {"x265-params": "log-level=none:keyint=8:min-keyint=8"}),
        ("mp4 mkv ts", "mpeg4", GROUPS),
        ("mkv ts m2v", "mpeg2video", GROUPS),
        ("webm", "libvpx", {"g": "8"}),
        ("webm", "libvpx-vp9", {"g": "8", "cpu-used": "8"}),
        ("wmv", "wmv2", {"g": "8"}),
    ],
)
def test_codecs_in_containers(tmp_path, suffixes, codec, options):
    for suffix in suffixes.split():
        assert_plays_through(make_video(tmp_path / f"a.{suffix}", pan(20, 3), codec=codec, options=options, rate=25))


@pytest.mark.parametrize("suffix", ["avi", "mkv"])
def test_packed_b_frames(tmp_path, suffix):
    """DivX stores a P-frame with the B-frame before it, and later an empty frame in its place."""
    with av.open(str(make_video(tmp_path / "a.avi", pan(16), codec="mpeg4", options={"bf": "2"}, rate=25))) as plain:
        first, *rest = [bytes(packet) for packet in plain.demux(video=0) if packet.size]
    packed = [re.sub(rb"Lavc[\d.]+", b"DivX503b1393p", first)]
    for p_frame, earlier, later in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
        header = f"{int.from_bytes(p_frame.partition(VOP)[2][:4]):032b}"
        time = header[2 : header.index("0", 2) + 8]  # whole seconds in unary, then 5 bits between two markers
        empty = f"01{time}00".ljust(16, "1")
        packed += [p_frame + earlier, later, VOP + int(empty, 2).to_bytes(2)]
    with av.open(str(tmp_path / f"packed.{suffix}"), "w") as container:
        stream = container.add_stream("mpeg4", 25, width=64, height=48)
        for number, content in enumerate(packed):
            packet = av.Packet(content)
            packet.stream, packet.time_base, packet.is_keyframe = stream, Fraction(1, 25), number == 0
            packet.pts = packet.dts = number
            container.mux(packet)
    assert_plays_through(tmp_path / f"packed.{suffix}")


@pytest.mark.parametrize(("codec", "options"), [("libx264", {"x264-params": X264}), ("mpeg2video", GROUPS)])
def test_a_recording_that_begins_inside_a_group_and_is_joined_to_another(tmp_path, codec, options):
    content = make_video(tmp_path / "a.ts", pan(24, 3), codec=codec, options=options, rate=25).read_bytes()
    with av.open(str(tmp_path / "a.ts")) as container:
        cut = [packet.pos for packet in container.demux(video=0)][2]
    for parts in ([content[: 3 * 188], content[cut:]], [content, content]):
        (tmp_path / "b.ts").write_bytes(b"".join(parts))
        assert_plays_through(tmp_path / "b.ts")


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi"])
@pytest.mark.parametrize(("codec", "options"), [("libx264", {"bf": "0"}), ("mpeg4", {"g": "8"})])
def test_every_packet_is_flagged_as_a_keyframe(tmp_path, suffix, codec, options):
    def flag(index, packet):
        packet.is_keyframe = True
        return packet

    source = make_video(tmp_path / f"a.{suffix}", pan(12, 3), codec=codec, options=options, rate=25)
    assert_plays_through(remux(source, tmp_path / f"b.{suffix}", flag))


def test_stamps_that_go_wrong_late_in_the_file(tmp_path):
    def swap(index, packet):
        packet.dts -= 2 * packet.duration
        packet.pts += {9: 1, 10: -1}.get(index, 0) * packet.duration
        return packet

    source = make_video(tmp_path / "a.mkv", pan(16, 3), options={"bf": "0", "g": "8"}, rate=25)
    assert_plays_through(remux(source, tmp_path / "b.mkv", swap))


@pytest.mark.parametrize("suffix", ["avi", "mpg"])
def test_such_a_file_is_decoded_whole_only_once(tmp_path, suffix, monkeypatch):
    codec = "mpeg4" if suffix == "avi" else "mpeg2video"
    reader = SeekingReader(make_video(tmp_path / f"a.{suffix}", pan(80, 3), codec=codec, options=GROUPS, rate=25))
    packets, decode = [], frame_index.decode_packet
    monkeypatch.setattr(frame_index, "decode_packet", lambda packet: packets.append(1) or decode(packet))
    reader.read([75])
    assert 0 < len(packets) < 40
