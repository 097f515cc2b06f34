"""Reads a folder of images as a clip."""

import re
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from fractions import Fraction
from os import PathLike
from pathlib import Path

import av
import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps
from torch import Tensor

from .clip import Colour, Frame, Picture, Timing
from .colour import to_rgb
from .limits import check_size, positive_fraction
from .notices import Notices

SUFFIXES = (".bmp", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp")


class FolderReader:
    """Iterates over a folder's images in numeric order, `fps` to the second. Their sizes are checked at once."""

    def __init__(self, path: str | PathLike[str], fps: Fraction | float | str, notices: Notices | None = None) -> None:
        self.path = Path(path)
        self.notices = Notices() if notices is None else notices
        rate = positive_fraction("fps", fps)
        visible = (file for file in self.path.iterdir() if not file.name.startswith(".") and not file.is_dir())
        self.files = sorted((file for file in visible if file.suffix.lower() in SUFFIXES), key=_numeric_order)
        if not self.files:
            raise ValueError(f"{self.path} holds no frames ({', '.join(SUFFIXES)})")
        width, height, depth = self._inspect(self.files[0])
        for file in self.files[1:]:
            other = self._inspect(file)
            if other[:2] != (width, height):
                raise ValueError(f"{file} is {other[0]}x{other[1]}, but {self.files[0].name} is {width}x{height}")
            depth = max(depth, other[2])
        self.picture = Picture(width, height, Colour(depth=depth))
        self.timing = Timing(rate, 1 / rate, Fraction(0), len(self.files) / rate, len(self.files))

    def __iter__(self) -> Generator[Frame, None, None]:
        for index, file in enumerate(self.files):
            yield Frame(read_image(file), index * self.timing.tick, self.timing.tick)

    def _inspect(self, file: Path) -> tuple[int, int, int]:
        with _opened(file) as image:
            width, height = image.size
            if image.has_transparency_data:
                self.notices.add(f"{self.path}: transparency is left out")
            if _is_deep(image):
                return width, height, 16
            # A PNG would be decoded whole in search of late EXIF data.
            tagged = image.format != "PNG" or "exif" in image.info
            if tagged and image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation, 1) > 4:
                width, height = height, width
            return width, height, 8


def read_image(path: Path) -> Tensor:
    """Return float32 RGB in [0, 1], shaped (3, height, width)."""
    with _opened(path) as image:
        if _is_deep(image):  # Pillow would keep only 8 bits
            with path.open("rb") as file, av.open(file, "r") as container:
                return to_rgb(next(container.decode(video=0)))
        packed = np.asarray(ImageOps.exif_transpose(image).convert("RGB"))
    return torch.from_numpy(packed.transpose(2, 0, 1).astype(np.float32, order="C")) / 255


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            check_size(path, *image.size)
            yield image
    except (OSError, SyntaxError, StopIteration, Image.DecompressionBombError, av.FFmpegError) as error:
        raise ValueError(f"{path} cannot be read as an image: {error}") from error


def _is_deep(image: Image.Image) -> bool:
    return image.mode.startswith("I") or any(re.search(";16[BLN]", str(tile)) for tile in getattr(image, "tile", ()))


def _numeric_order(file: Path) -> tuple[list[int | str], str]:
    parts = re.split(r"(\d+)", file.stem.lower())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], file.name
