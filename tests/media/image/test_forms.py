"""Whatever its format, depth, photometric form, transparency and orientation, an image reads as a viewer shows it."""

import io
import random
import zlib

import numpy as np
import pytest
from image_files import STORED, png, png_chunk, tiff
from PIL import Image, ImageCms, TiffImagePlugin
from widekernel.media import interpolate_images
from widekernel.media.image.images import UnreadableImage, read_image, read_pixels
from widekernel.media.limits import MAX_PNG_TEXT
from widekernel.media.video.folder_reader import FolderReader

SHAPE = 9, 14
# TIFF's photometric interpretation, the colour channels, the kind of extra sample, and the depths.
TIFF_FORMS = {
    "grey": (1, 1, None, (1, 2, 4, 8, 16)),
    "white is zero": (0, 1, None, (1, 4, 8, 16)),
    "grey with alpha": (1, 1, 2, (8, 16)),
    "rgb": (2, 3, None, (8, 16)),
    "rgb with alpha": (2, 3, 2, (8, 16)),
    "rgb premultiplied": (2, 3, 1, (8, 16)),
    "rgb with a spare channel": (2, 3, 0, (8, 16)),
}


def assert_shows(path, expected, bits, levels=1.0):
    """To the readers of training and of `interpolate`, within `levels` steps of the depth that each gives."""
    expected = np.broadcast_to(expected, (*expected.shape[:2], 3))
    np.testing.assert_allclose(np.asarray(read_image(path)) / 255, expected, rtol=0, atol=levels / 255)
    reader = FolderReader([path, path], 1)
    assert reader.picture.colour.depth == (16 if bits > 8 else 8)
    for frame in reader:
        np.testing.assert_allclose(
            frame.pixels.permute(1, 2, 0), expected, rtol=0, atol=levels / (65535 if bits > 8 else 255)
        )


def noise(seed, channels, white):
    return np.random.default_rng(seed).integers(0, white + 1, (*SHAPE, channels))


@pytest.mark.parametrize("form", TIFF_FORMS)
@pytest.mark.parametrize("orientation", STORED)
def test_tiff(tmp_path, form, orientation):
    photometric, channels, extra, depths = TIFF_FORMS[form]
    draw = random.Random(f"{form} {orientation}")
    for bits in depths:
        white = 2**bits - 1
        samples = noise(draw.getrandbits(32), channels + (extra is not None), white)
        colour, alpha = samples[..., :channels], samples[..., channels:] / white if extra else 1
        if extra == 1:
            colour[:] = np.round(colour * alpha)
        expected = (
            (1 - colour / white if photometric == 0 else colour / white) * (alpha if extra == 2 else 1) + 1 - alpha
        )
        compressed, order = draw.random() < 0.5, draw.choice("<>")
        planar = form in ("rgb", "rgb with alpha") and not (compressed and bits == 16) and draw.random() < 0.5
        content = tiff(STORED[orientation](samples), bits, photometric, orientation, order, compressed, planar, extra)
        (tmp_path / "a.tif").write_bytes(content)
        assert_shows(tmp_path / "a.tif", expected, bits, levels=2 if extra == 1 else 1)


@pytest.mark.parametrize(("bits", "order"), [(12, "<"), (32, "<"), ("float", "<"), ("float", ">")])
@pytest.mark.parametrize("compressed", [False, True])
def test_tiff_of_other_depths(tmp_path, bits, order, compressed):
    white = 1000 if bits == "float" else 2**bits - 1
    samples = noise(0, 1, white)
    stored, bits = (samples / white, 32) if bits == "float" else (samples, bits)
    (tmp_path / "a.tif").write_bytes(tiff(STORED[6](stored), bits, 1, 6, order, compressed))
    assert_shows(tmp_path / "a.tif", samples / white, bits)


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
@pytest.mark.parametrize("orientation", STORED)
def test_png(tmp_path, channels, orientation):
    draw = random.Random(f"{channels} {orientation}")
    for bits in (1, 2, 4, 8, 16) if channels == 1 else (8, 16):
        samples = noise(draw.getrandbits(32), channels, 2**bits - 1)
        expected, key = samples / (2**bits - 1), None
        if channels in (2, 4):
            expected = expected[..., :-1] * expected[..., -1:] + 1 - expected[..., -1:]
        elif draw.random() < 0.5:
            key = samples[1, 2]
            expected[(samples == key).all(2)] = 1
        late = draw.random() < 0.5
        (tmp_path / "a.png").write_bytes(png(STORED[orientation](samples), bits, orientation, late, key))
        assert_shows(tmp_path / "a.png", expected, bits)


@pytest.mark.parametrize("white", [100, 255, 1023, 65535])
@pytest.mark.parametrize("channels", [1, 3])
def test_pnm(tmp_path, white, channels):
    samples = noise(white, channels, white)
    header = f"P{5 if channels == 1 else 6} {SHAPE[1]} {SHAPE[0]} {white}\n".encode()
    (tmp_path / "a.pnm").write_bytes(header + samples.astype(">u2" if white > 255 else "u1").tobytes())
    assert_shows(tmp_path / "a.pnm", samples / white, white.bit_length())


@pytest.mark.parametrize(
    ("suffix", "mode"),
    [
        *(("tif", mode) for mode in ("P", "PA", "CMYK", "YCbCr", "LAB")),
        *(("jpg", mode) for mode in ("L", "RGB", "CMYK")),
        *(("png", "P"), ("webp", "RGB"), ("webp", "RGBA")),
    ],
)
@pytest.mark.parametrize("orientation", STORED)
def test_the_forms_that_pillow_writes(tmp_path, suffix, mode, orientation):
    """In blocks of a few colours, which a palette holds exactly and JPEG nearly."""
    blocks = np.random.default_rng(orientation).integers(1, 5, (2, 3, 1 if mode == "L" else 3)) * 51
    upright = np.broadcast_to(blocks, (2, 3, 3)).repeat(16, 0).repeat(16, 1).astype(np.uint8)
    image = Image.fromarray(STORED[orientation](upright))
    if mode == "LAB":
        image = ImageCms.profileToProfile(image, *map(ImageCms.createProfile, ("sRGB", "LAB")), outputMode="LAB")
    else:
        image = (image.quantize() if mode.startswith("P") else image).convert(mode)
    exif = Image.Exif()
    exif[274] = orientation
    image.save(
        tmp_path / f"a.{suffix}",
        exif=exif,
        **{"jpg": {"quality": 100, "subsampling": 0}, "webp": {"lossless": True}}.get(suffix, {}),
        **({"compression": "tiff_lzw"} if mode == "YCbCr" else {}),  # only Pillow 13 reads it uncompressed
    )
    # 8-bit Lab is coarse in saturated colours.
    assert_shows(tmp_path / f"a.{suffix}", upright / 255, 8, levels={"LAB": 8}.get(mode, 3))


def test_interpolate_writes_deep_images_upright_and_whole(tmp_path):
    samples = noise(0, 3, 65535)
    (tmp_path / "a.png").write_bytes(png(STORED[6](samples), 16, 6))
    (tmp_path / "b.tif").write_bytes(tiff(STORED[3](samples), 16, 2, 3))
    for name in ("out.png", "out.tif", "out.ppm"):
        interpolate_images(tmp_path / "a.png", tmp_path / "b.tif", tmp_path / name, lambda a, b, time: a.lerp(b, time))
        assert np.array_equal(read_pixels(tmp_path / name), samples)


def test_what_cannot_be_read_whole_is_reported_or_refused(tmp_path):
    samples = noise(0, 3, 65535)
    (tmp_path / "a.tif").write_bytes(tiff(samples, 16, 2, compressed=True, planar=True))
    assert_shows(tmp_path / "a.tif", samples / 65535, 8)
    assert "only 8 of its 16 bits" in FolderReader(tmp_path, 1).notices[0]
    (tmp_path / "a.tif").write_bytes(tiff(noise(0, 2, 255), 8, 1, compressed=True, planar=True, extra=2))
    with pytest.raises(UnreadableImage, match="save them interleaved"):
        read_image(tmp_path / "a.tif")


def with_text(size):
    content = png(noise(0, 3, 255), 8)
    return io.BytesIO(content[:33] + png_chunk(b"zTXt", b"history\0\0" + zlib.compress(b"a" * size)) + content[33:])


def test_long_text_is_read_up_to_a_limit():
    assert np.array_equal(read_image(with_text(2_000_000)), noise(0, 3, 255))
    with pytest.raises(UnreadableImage, match=r"bomb\.png.*too large"):
        read_image(with_text(MAX_PNG_TEXT + 1000), "bomb.png")


@pytest.mark.parametrize("kind", [KeyError, OverflowError, ZeroDivisionError, RuntimeError, MemoryError])
def test_whatever_a_decoder_raises_names_the_file(monkeypatch, kind):
    def fail(image):
        raise kind

    monkeypatch.setattr(TiffImagePlugin.TiffImageFile, "load", fail)
    with pytest.raises(UnreadableImage, match=rf"a\.tif cannot be read as an image: {kind.__name__}"):
        read_image(io.BytesIO(tiff(noise(0, 3, 255), 8, 2)), "a.tif")
