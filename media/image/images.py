"""Finds images, and reads them as a viewer shows them. Training and every command decode through this module."""

import io
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from os import PathLike
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms, PngImagePlugin, UnidentifiedImageError

from ... import moves
from ...errors import InputError
from ..files.listing import walk
from ..limits import MAX_PNG_TEXT
from . import samples

# HEIC is listed so that it is reported where Pillow has no plugin for it.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".heic", ".heif"),
    *(".bmp", ".gif", ".tif", ".tiff", ".jp2", ".ppm", ".pgm", ".pbm", ".pnm"),
)
# Pillow detects the format by content, and would hand a PostScript file of any name to Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "BMP", "GIF", "TIFF", "JPEG2000", "PPM")

# Editors and generators write more text than Pillow's default of 1 MiB a chunk. Its limit on all chunks stays.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, MAX_PNG_TEXT)

ImageSource = str | PathLike[str] | IO[bytes]


class UnreadableImage(InputError):
    """The message names the file and the cause."""


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def list_images(folder: str | PathLike[str]) -> list[Path]:
    """Every image at any depth, in numeric order. Hidden files and other kinds of file are not data."""
    return [Path(parent, name) for parent, names in walk(folder) for name in names if is_image(name)]


def read_image(source: ImageSource, name: str | None = None, sufficient_side: int | None = None) -> Image.Image:
    """Decode to upright 8-bit RGB, with white behind what is transparent. `name` stands for an open file in errors.

    A JPEG comes at a half, a quarter or an eighth of its size if both sides then still have `sufficient_side` pixels.
    """
    with opened_image(source, name) as image:
        if is_deep(image):
            return Image.fromarray(_deep_rgb(image, np.uint8))
        if sufficient_side:
            image.draft(None, (sufficient_side, sufficient_side))
        return as_rgb(image)


def read_pixels(source: ImageSource, name: str | None = None) -> NDArray:
    """The same image shaped (height, width, 3): uint16 if it has more than 8 bits, and else uint8."""
    with opened_image(source, name) as image:
        return _deep_rgb(image, np.uint16) if is_deep(image) else np.array(as_rgb(image))


def is_animated(path: str | PathLike[str], formats: tuple[str, ...] = ("GIF", "WEBP", "PNG")) -> bool:
    """False too for a file that cannot be read as an image."""
    if not Path(path).is_file():  # looking into a pipe would use up its start
        return False
    with suppress(UnreadableImage), opened_image(path) as image:
        return image.format in formats and getattr(image, "is_animated", False)
    return False


def is_deep(image: Image.Image) -> bool:
    """Whether more than 8 bits can be read of an image that is open and not yet loaded."""
    return samples.has_deep_grey(image) or samples.has_deep_colour(image)


@contextmanager
def opened_image(source: ImageSource, name: str | None = None) -> Iterator[Image.Image]:
    """Yield the image with only its header read. Any failure to decode it in the block is an `UnreadableImage`."""
    try:
        with ExitStack() as stack:
            # Given a name, Pillow maps the file into memory, at the wrong width if it is a rotated TIFF.
            file = stack.enter_context(open(source, "rb")) if isinstance(source, str | PathLike) else source
            yield stack.enter_context(_open(file))
    except InputError:
        raise
    except UnidentifiedImageError as error:
        cause = "it is empty, damaged, or in a format that Pillow lacks"
        raise UnreadableImage(f"{name or source} cannot be read as an image: {cause}") from error
    except Exception as error:  # a decoder can raise anything for a damaged file, a MemoryError too
        cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise UnreadableImage(f"{name or source} cannot be read as an image: {cause}") from error


def _open(file: IO[bytes]) -> Image.Image:
    Image.init()
    image = Image.open(file, formats=[known for known in _FORMATS if known in Image.OPEN])
    samples.prepare(image)
    return image


def _deep_rgb(image: Image.Image, dtype: type[np.unsignedinteger]) -> NDArray:
    values = samples.read_samples(image, lambda: _open(image.fp))  # type: ignore[attr-defined]
    values *= np.iinfo(dtype).max
    pixels = values.round(out=values).astype(dtype)
    return pixels.repeat(3, 2) if pixels.shape[2] == 1 else pixels


def as_rgb(image: Image.Image) -> Image.Image:
    """Upright and on white. `image` itself may be turned."""
    samples.load_upright(image)
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with suppress(ImageCms.PyCMSError):
            managed = ImageCms.profileToProfile(
                image, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB"
            )
            image = managed or image
    elif image.has_transparency_data:
        straight = image.convert("LA") if image.mode == "La" else image
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), straight.convert("RGBA"))
    return image.convert("RGB")


__getattr__ = moves.attributes_of(__name__)
