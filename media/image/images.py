"""Finds images, and reads them as a viewer shows them."""

import io
import struct
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from ... import moves
from ...errors import InputError
from ..files.listing import walk

# HEIC is listed so that it is reported where Pillow has no plugin for it.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".heic", ".heif"),
    *(".bmp", ".gif", ".tif", ".tiff", ".jp2", ".ppm", ".pgm", ".pbm", ".pnm"),
)
# Pillow detects the format by content, and would hand a PostScript file of any name to Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "BMP", "GIF", "TIFF", "JPEG2000", "PPM")
_DAMAGE = (OSError, SyntaxError, ValueError, TypeError, EOFError, IndexError, struct.error)


class UnreadableImage(InputError):
    """The message names the file and the cause."""


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def list_images(folder: str | PathLike[str]) -> list[Path]:
    """Every image at any depth, in numeric order. Hidden files and other kinds of file are not data."""
    return [Path(parent, name) for parent, names in walk(folder) for name in names if is_image(name)]


def read_image(
    source: str | PathLike[str] | IO[bytes], name: str | None = None, sufficient_side: int | None = None
) -> Image.Image:
    """Decode to upright 8-bit RGB, with white behind what is transparent. `name` stands for an open file in errors.

    A JPEG comes at a half, a quarter or an eighth of its size if both sides then still have `sufficient_side` pixels.
    """
    Image.init()
    try:
        with Image.open(source, formats=[known for known in _FORMATS if known in Image.OPEN]) as image:
            if sufficient_side:
                image.draft(None, (sufficient_side, sufficient_side))
            image.load()
            with suppress(*_DAMAGE):  # broken EXIF data does not spoil the pixels
                ImageOps.exif_transpose(image, in_place=True)
            return _to_rgb(image)
    except UnidentifiedImageError as error:
        raise UnreadableImage(f"{name or source} is empty, or not an image that Pillow can read") from error
    except (*_DAMAGE, Image.DecompressionBombError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UnreadableImage(f"{name or source} cannot be read as an image: {cause}") from error


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # `convert` would clip at 255
        values, white = np.asarray(image, np.float32), 1 if image.mode == "F" else 65535
        if not 0 <= values.min() <= values.max() <= white:
            raise InputError(f"its values run from {values.min():g} to {values.max():g}, outside 0 to {white}")
        image = Image.fromarray((values * (255 / white)).round().astype(np.uint8))
    elif image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with suppress(ImageCms.PyCMSError):
            managed = ImageCms.profileToProfile(
                image, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB"
            )
            image = managed or image
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


__getattr__ = moves.attributes_of(__name__)
