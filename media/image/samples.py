"""Gets an image's samples out of Pillow with all their bits, and with the meaning that its header gives them.

Pillow has no mode for 16-bit colour, and ignores a few TIFF tags. Both are mended in an open image's `tile`, the list
from which Pillow learns how to unpack the file's bytes.
"""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps
from PIL.TiffImagePlugin import (
    BITSPERSAMPLE,
    EXTRASAMPLES,
    II,
    MM,
    OPEN_INFO,
    PHOTOMETRIC_INTERPRETATION,
    PLANAR_CONFIGURATION,
    SAMPLEFORMAT,
    SAMPLESPERPIXEL,
)

_WHITE_IS_ZERO, _PREMULTIPLIED, _UNSIGNED, _PLANAR = 0, (1,), 1, 2  # values of TIFF's tags
_OTHER_BYTE = {"16B": "16L", "16L": "16B", "16N": "16B" if np.little_endian else "16L"}
# libtiff returns native byte order, and Pillow would swap these again.
_NATIVE = {"I;16BS": "I;16NS", "I;32BS": "I;32NS", "F;32BF": "F;32NF"}
_FEW_GREYS = {"L;2": 3, "L;4": 15}

# 16-bit TIFFs that Pillow does not list: grey with alpha, and big-endian grey whose zero is white.
for _order, _grey_and_alpha in ((II, "LA;16L"), (MM, "LA;16B")):
    for _alpha in (1, 2):
        OPEN_INFO.setdefault((_order, 1, (1,), 1, (16, 16), (_alpha,)), ("RGBA", _grey_and_alpha))
OPEN_INFO.setdefault((MM, _WHITE_IS_ZERO, (1,), 1, (16,), ()), ("I;16B", "I;16B"))


def prepare(image: Any) -> None:
    """Correct how an image that was just opened will be unpacked."""
    through_libtiff = image.format == "TIFF" and image.tile and image.tile[0].codec_name == "libtiff"
    if through_libtiff:
        _unpack_as(image, lambda layout: _NATIVE.get(layout, layout))
    if _is_planar(image) and len(image.getbands()) > 1:
        bytewise = not through_libtiff and _tag(image, BITSPERSAMPLE) == 16  # Pillow would unpack 8 bits
        if image.tag_v2.get(SAMPLESPERPIXEL) == 2 or (bytewise and image.mode == "CMYK"):
            raise ValueError("Pillow misreads such channels when stored one after the other; save them interleaved")
        if bytewise:
            order = "L" if image.tag_v2.prefix == II else "B"
            _unpack_as(image, lambda channel: f"{channel.upper()};16{order}")
    white = _FEW_GREYS.get(raw_mode(image), 0) if image.format == "PNG" else 0
    if white and 0 < image.info.get("transparency", 0) <= white:  # Pillow scales the pixels to 8 bits, but not this
        image.info["transparency"] *= 255 // white


def load_upright(image: Image.Image) -> None:
    image.load()
    if orientation(image) != 1:
        try:
            ImageOps.exif_transpose(image, in_place=True)
        except MemoryError:
            raise
        except Exception:  # rewriting odd EXIF entries fails, after the pixels were turned
            pass


def orientation(image: Image.Image) -> int:
    """EXIF's, from 1 to 8. A PNG may be decoded for it, since the tag can follow the pixels."""
    if image.format == "PNG" and "exif" not in image.info:
        image.load()
    try:
        found = image.getexif().get(ExifTags.Base.Orientation)
    except Exception:  # broken EXIF data does not spoil the pixels
        return 1
    return next((known for known in range(1, 9) if known == found), 1)


def has_deep_grey(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def stores_deep_colour(image: Any) -> bool:
    """Whether the file has more bits than the 8 of its mode. Ask before it is loaded."""
    if has_deep_grey(image):
        return False
    return _ppm_white(image) > 255 or (";16" in raw_mode(image) and image.format in ("PNG", "TIFF"))


def has_deep_colour(image: Any) -> bool:
    """Whether `read_samples` gets those bits."""
    if not stores_deep_colour(image) or image.mode == "CMYK":
        return False
    codec = image.tile[0].codec_name
    return codec != "ppm_plain" and not (codec == "libtiff" and _is_planar(image))


def read_samples(image: Any, again: Callable[[], Image.Image]) -> NDArray[np.float32]:
    """An image of deep grey or colour, upright and on white: (height, width, 1 or 3), from 0 to 1.

    `again` opens the file once more.
    """
    if has_deep_grey(image):
        values, white = _grey(image)
    else:
        values, white = _colour(image, again())
    samples = values.astype(np.float32)
    samples /= white
    if image.format == "TIFF" and image.tag_v2.get(PHOTOMETRIC_INTERPRETATION) == _WHITE_IS_ZERO:
        samples = 1 - samples
    if samples.shape[2] in (2, 4):
        samples, alpha = samples[..., :-1], samples[..., -1:]
        premultiplied = image.format == "TIFF" and image.tag_v2.get(EXTRASAMPLES) == _PREMULTIPLIED
        samples = (samples if premultiplied else samples * alpha) + (1 - alpha)
    elif (clear := image.info.get("transparency")) is not None:
        samples[(values == clear).all(2)] = 1
    return samples.clip(0, 1, out=samples)


def _grey(image: Any) -> tuple[NDArray, int]:
    load_upright(image)
    values, white = np.asarray(image)[..., None], 1 if image.mode == "F" else 65535
    if image.format == "TIFF" and (_tag(image, SAMPLEFORMAT) or _UNSIGNED) == _UNSIGNED:
        white = 2 ** _tag(image, BITSPERSAMPLE) - 1
        values = values.view(np.uint32) if image.mode == "I" else values
    if not 0 <= values.min() <= values.max() <= white:
        raise ValueError(f"its values run from {values.min():g} to {values.max():g}, outside 0 to {white}")
    return values, white


def _colour(high: Any, low: Any) -> tuple[NDArray, int]:
    """Pillow keeps the high byte of each sample. Told the other byte order, it keeps the low one."""
    if (stored := raw_mode(high)).startswith("LA;16"):  # has no such counterpart, but its four bytes fit RGBA
        _unpack_as(high, lambda layout: "RGBA")
        load_upright(high)
        return np.asarray(high).view({"B": ">u2", "L": "<u2", "N": "=u2"}[stored[-1]]), 65535
    white = _ppm_white(high) or 65535
    for image in (high, low):
        if image.format == "PPM":
            image.tile = [tile._replace(codec_name="raw", args="RGB;16B") for tile in image.tile]
        _unpack_as(image, lambda layout: layout.replace("RGBa", "RGBA"))  # or each byte is divided by its alpha
    _unpack_as(low, lambda layout: re.sub("16[BLN]", lambda order: _OTHER_BYTE[order[0]], layout))
    load_upright(high)
    load_upright(low)
    return np.asarray(high).astype(np.uint16) << 8 | np.asarray(low), white


def raw_mode(image: Any) -> str:
    """How Pillow will unpack an image that is not yet loaded, such as RGB;16B."""
    arguments = image.tile[0].args if image.tile else ""
    return str(arguments[0] if isinstance(arguments, tuple) and arguments else arguments)


def _unpack_as(image: Any, change: Callable[[str], str]) -> None:
    image.tile = [
        tile._replace(args=change(tile.args) if isinstance(tile.args, str) else (change(tile.args[0]), *tile.args[1:]))
        for tile in image.tile
    ]


def _ppm_white(image: Any) -> int:
    """The maximum of a PPM that Pillow rescales, or else 0."""
    rescaled = image.format == "PPM" and image.mode == "RGB" and image.tile[0].codec_name.startswith("ppm")
    return image.tile[0].args[-1] if rescaled else 0


def _is_planar(image: Any) -> bool:
    return image.format == "TIFF" and image.tag_v2.get(PLANAR_CONFIGURATION) == _PLANAR


def _tag(image: Any, number: int) -> int:
    """The first sample's value of a TIFF tag, or 0."""
    return image.tag_v2.get(number, (0,))[0]
