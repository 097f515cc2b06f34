import io

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps
from widekernel.media.image.images import UnreadableImage, list_images, read_image

ORANGE = (200, 120, 40)


@pytest.mark.parametrize(
    ("name", "image", "expected"),
    [
        ("a.JPG", Image.new("RGB", (8, 6), ORANGE), ORANGE),
        ("a.webp", Image.new("RGB", (8, 6), ORANGE), ORANGE),
        ("grey.png", Image.new("L", (8, 6), 90), (90, 90, 90)),
        ("one bit.png", Image.new("1", (8, 6), 1), (255, 255, 255)),
        ("palette.gif", Image.new("RGB", (8, 6), ORANGE).quantize(), ORANGE),
        ("opaque.png", Image.new("RGBA", (8, 6), (*ORANGE, 255)), ORANGE),
        ("clear.png", Image.new("RGBA", (8, 6), (0, 0, 0, 0)), (255, 255, 255)),
        ("half.png", Image.new("LA", (8, 6), (0, 128)), (127, 127, 127)),
        ("print.jpg", Image.new("CMYK", (8, 6), (55, 135, 215, 0)), ORANGE),
        ("deep.png", Image.new("I;16", (8, 6), 90 * 257), (90, 90, 90)),
        ("deep.tif", Image.new("I;16B", (8, 6), 90 * 257), (90, 90, 90)),
        ("deep.pgm", Image.new("I;16", (8, 6), 90 * 257), (90, 90, 90)),
        ("float.tif", Image.new("F", (8, 6), 0.2), (51, 51, 51)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_kind_of_image_becomes_rgb(tmp_path, name, image, expected):
    image.save(tmp_path / name)
    read = read_image(tmp_path / name)
    assert (read.mode, read.size) == ("RGB", (8, 6))
    assert read.getpixel((3, 3)) == pytest.approx(expected, abs=2 if name.endswith(("JPG", "jpg", "webp")) else 0)


def test_a_transparent_palette_entry_and_a_wrong_suffix(tmp_path):
    Image.new("P", (4, 4), 0).save(tmp_path / "logo.jpg", "PNG", transparency=0)
    assert read_image(tmp_path / "logo.jpg").getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
def test_exif_rotation_is_applied_once(tmp_path, suffix):
    upright = ImageOps.expand(Image.new("RGB", (16, 16), "white"), (0, 0, 16, 32))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    upright.rotate(90, expand=True).save(tmp_path / f"a.{suffix}", exif=exif)
    assert np.abs(np.asarray(read_image(tmp_path / f"a.{suffix}"), int) - np.asarray(upright)).mean() < 2


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF"])
@pytest.mark.parametrize("fraction", [0, 0.01, 0.6])
@pytest.mark.filterwarnings("ignore:.*(EXIF|Truncated)")
def test_a_truncated_image_is_named(tmp_path, kind, fraction):
    content = io.BytesIO()
    Image.effect_noise((64, 64), 60).convert("RGB").save(content, kind)
    (tmp_path / "cut.jpg").write_bytes(content.getvalue()[: int(content.tell() * fraction)])
    with pytest.raises(UnreadableImage, match=r"cut\.jpg"):
        read_image(tmp_path / "cut.jpg")


def test_values_with_no_known_white_are_refused(tmp_path):
    Image.new("F", (4, 4), 900.0).save(tmp_path / "depth.tif")
    with pytest.raises(UnreadableImage, match="outside 0 to 1"):
        read_image(tmp_path / "depth.tif")


def test_listing_is_numeric_and_skips_what_is_not_data(tmp_path):
    wanted = ["1.png", "2.JPG", "10.webp", "b/3.jpeg"]
    litter = [".DS_Store", "._2.JPG", "Thumbs.db", "notes.txt", ".ipynb_checkpoints/1.png", "__MACOSX/b/3.jpeg"]
    for name in wanted + litter:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "b" / "circle").symlink_to(tmp_path)
    assert list_images(tmp_path) == [tmp_path / name for name in wanted]
