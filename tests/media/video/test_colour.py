from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from video_fixtures import blend, decode, flat, make_video, pan, planes_of, rgb_of, scene
from widekernel.media.interpolation.pipeline import interpolate_video
from widekernel.media.video.colour import planes_to_rgb, rgb_to_planes
from widekernel.media.video.planes import Planes
from widekernel.media.video.video_reader import VideoReader

MASTERING = "G(13250,34500)B(7500,3000)R(34000,16000)WP(15635,16450)L(10000000,50)"


def tags(frame):
    return frame.colorspace, frame.color_range, frame.color_primaries, frame.color_trc


@pytest.mark.parametrize(
    ("layout", "matrix", "levels", "red"),
    [
        ("yuv420p", 6, 1, (81, 90, 240)),
        ("yuv420p", 1, 1, (63, 102, 240)),
        ("yuv422p", 6, 2, (76, 85, 255)),
        ("yuv444p", 1, 2, (54, 99, 255)),
        ("yuv411p", 6, 1, (81, 90, 240)),
        ("yuv420p", 2, 0, (81, 90, 240)),
        ("yuv420p10le", 1, 1, (250, 409, 960)),
        ("yuv420p10le", 9, 1, (294, 387, 960)),
    ],
)
def test_the_standards_red_reads_as_red(tmp_path, layout, matrix, levels, red):
    settings = {"pix_fmt": layout, "colorspace": matrix, "color_range": levels}
    [frame] = VideoReader(make_video(tmp_path / "in.mkv", [flat(red, layout)], codec="ffv1", **settings))
    assert frame.pixels.shape == (3, 48, 64)
    assert (frame.pixels - torch.tensor([1.0, 0, 0])[:, None, None]).abs().max() < 1.5 / 255


@pytest.mark.parametrize("layout", ["yuv420p", "yuv420p10le"])
@pytest.mark.parametrize("levels", [1, 2])
@pytest.mark.parametrize("matrix", [1, 6])
def test_a_still_frame_comes_back_exactly_with_its_tags(tmp_path, matrix, levels, layout):
    still = av.VideoFrame.from_ndarray(scene(1, 65, 49) // 2 + 64, "rgb24").reformat(format=layout)
    settings = {"colorspace": matrix, "color_range": levels, "color_primaries": matrix, "color_trc": matrix}
    source = make_video(tmp_path / "in.mkv", [still] * 3, codec="ffv1", pix_fmt=layout, **settings)
    interpolate_video(source, tmp_path / "out.mkv", blend, codec="ffv1")
    frames = decode(tmp_path / "out.mkv")
    assert len(frames) == 6
    for frame in frames:
        assert (frame.format.name, *tags(frame)) == (layout, matrix, levels, matrix, matrix)
        assert all(map(np.array_equal, planes_of(frame), planes_of(still)))


@pytest.mark.parametrize("levels", [1, 2])
def test_colours_outside_the_rgb_cube_are_kept_and_do_not_flicker(tmp_path, levels):
    source = make_video(
        tmp_path / "in.mp4",
        [flat((luma, 30, 240)) for luma in (246, 248, 250)],
        options={"crf": "0"},
        colorspace=1,
        color_range=levels,
    )
    interpolate_video(source, tmp_path / "out.mp4", blend, crf=0)
    frames = decode(tmp_path / "out.mp4")
    assert tags(frames[0])[:2] == (1, levels)
    values = [[plane.mean() for plane in planes_of(frame)] for frame in frames]
    assert values == [[luma, 30, 240] for luma in (246, 247, 248, 249, 250, 250)]


@pytest.mark.parametrize("layout", ["yuv420p", "yuv422p10le", "yuv444p16le", "rgb24", "rgb48le"])
def test_any_planes_come_back_exactly_from_the_device(device, layout):
    frame = av.VideoFrame(65, 49, layout)
    deep, bits = layout.endswith("le"), frame.format.components[0].bits
    for plane in frame.planes:
        values = np.frombuffer(plane, np.uint16 if deep else np.uint8)
        values[:] = np.random.default_rng(0).integers(0, 2**bits, len(values))
    planes = Planes.of(frame)
    pixels = planes_to_rgb(planes, device)
    assert pixels.device.type == device
    torch.testing.assert_close(pixels.cpu(), planes_to_rgb(planes))
    assert rgb_to_planes(pixels, planes.colour).equals(planes)


@pytest.fixture
def hdr(tmp_path):
    options = {"x265-params": f"log-level=error:master-display={MASTERING}:max-cll=1000,400"}
    settings = {"colorspace": 9, "color_range": 1, "color_primaries": 9, "color_trc": 16, "pix_fmt": "yuv420p10le"}
    return make_video(tmp_path / "in.mp4", pan(3, height=64), codec="libx265", options=options, **settings)


@pytest.mark.parametrize("codec", [None, "h264"])
def test_hdr_is_kept(hdr, tmp_path, codec):
    assert not interpolate_video(hdr, tmp_path / "out.mp4", blend, codec=codec).notices
    before, after = decode(hdr)[0], decode(tmp_path / "out.mp4")[0]
    assert (after.format.name, *tags(after)) == ("yuv420p10le", 9, 1, 9, 16)
    for name in ("MASTERING_DISPLAY_METADATA", "CONTENT_LIGHT_LEVEL"):
        assert bytes(after.side_data[name]) == bytes(before.side_data[name])


def test_hdr_that_a_codec_loses_is_reported(hdr, tmp_path, caplog):
    interpolate_video(hdr, tmp_path / "out.mkv", blend, codec="ffv1")
    assert "HDR mastering and light levels are left out" in caplog.text


def test_lost_bits_are_reported(tmp_path):
    source = make_video(tmp_path / "in.mkv", pan(2), codec="ffv1", pix_fmt="yuv420p12le")
    [notice] = interpolate_video(source, tmp_path / "out.mp4", blend, codec="h264").notices
    assert "cannot hold yuv420p12le; writing yuv420p10le" in notice


@pytest.mark.parametrize(
    ("suffix", "codec"),
    [("mp4", "h264"), ("mkv", "hevc"), ("mp4", "av1"), ("webm", "vp9"), ("mov", "prores"), ("mkv", "ffv1")],
)
def test_every_codec_keeps_pixels_rotation_and_aspect(tmp_path, suffix, codec):
    source = make_video(tmp_path / "in.mp4", pan(3, height=64), rotation=90, sample_aspect_ratio=Fraction(4, 3))
    output = tmp_path / f"out.{suffix}"
    summary = interpolate_video(source, output, blend, codec=codec)
    assert [frame.rotation for frame in decode(output)] == [90] * 6
    assert np.abs(np.subtract(rgb_of(output)[::2], rgb_of(source))).mean() < 8
    with av.open(str(output)) as container:
        kept = container.streams.video[0].sample_aspect_ratio == Fraction(4, 3)
    assert kept == (codec not in ("vp9", "ffv1"))
    assert kept != any("pixel aspect" in notice for notice in summary.notices)


@pytest.mark.parametrize("side", [2, 8])
def test_av1_refuses_frames_too_small_for_its_encoder(tmp_path, side):
    source = make_video(tmp_path / "in.mkv", [flat((90, 90, 90), width=side, height=side)], codec="ffv1")
    with pytest.raises(ValueError, match=f"av1 needs frames of 128 pixels or more, .* {side}x{side}"):
        interpolate_video(source, tmp_path / "out.mp4", blend, codec="av1")
    assert list(tmp_path.iterdir()) == [source]


def test_crf_trades_size_for_quality(tmp_path):
    source = make_video(tmp_path / "in.mp4", pan(6))
    errors, sizes = [], []
    for crf in (10, 40):
        output = tmp_path / f"{crf}.mp4"
        interpolate_video(source, output, blend, crf=crf)
        errors.append(np.abs(np.subtract(rgb_of(output)[::2], rgb_of(source))).mean())
        sizes.append(output.stat().st_size)
    assert errors[0] < errors[1] and sizes[0] > sizes[1]


@pytest.mark.parametrize(
    ("layout", "levels", "black", "white"), [("gray", 1, 16, 235), ("gray10le", 1, 64, 940), ("gray", 2, 0, 255)]
)
def test_grey_video_follows_its_range_tag(tmp_path, layout, levels, black, white):
    frames = [flat([value], layout) for value in (black, white)]
    for frame in frames:
        frame.color_range = levels
    source = make_video(tmp_path / "in.mkv", frames, codec="ffv1", pix_fmt=layout, color_range=levels)
    assert [frame.pixels.mean().item() for frame in VideoReader(source)] == pytest.approx([0, 1], abs=1e-4)
    interpolate_video(source, tmp_path / "out.mkv", blend, codec="ffv1")
    assert [frame.mean() for frame in rgb_of(tmp_path / "out.mkv")[::2]] == pytest.approx([0, 255], abs=2)
