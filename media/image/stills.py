"""Reads and writes single frames as image files, with all their bits. Needs no PyTorch."""

import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from ...errors import InputError
from ..files.listing import list_entries
from ..limits import check_size
from ..pyav import av
from ..video.clip import Colour
from ..video.planes import Planes
from .images import is_image, read_image

# Pillow's format and settings, by suffix.
_JPEG = ("JPEG", {"quality": 95, "subsampling": 0})
_FORMATS: dict[str, tuple[str, dict[str, int]]] = {
    ".png": ("PNG", {"compress_level": 3}),
    ".jpg": _JPEG,
    ".jpeg": _JPEG,
    ".webp": ("WEBP", {"lossless": True}),
    ".tif": ("TIFF", {}),
    ".tiff": ("TIFF", {}),
    ".bmp": ("BMP", {}),
    ".ppm": ("PPM", {}),
}
# Pillow has no 16-bit RGB, so FFmpeg writes it: the encoder and its pixel format.
_DEEP = {"PNG": ("png", "rgb48be"), "TIFF": ("tiff", "rgb48le"), "PPM": ("ppm", "rgb48be")}


@dataclass(frozen=True)
class Still:
    """What an image's header says. The size is that of the upright image."""

    width: int
    height: int
    depth: int
    transparent: Path | None  # the first file with transparency
    profile: bytes | None  # ICC, where it describes the RGB values that `read_still` gives


def list_stills(folder: Path) -> list[Path]:
    files = [folder / name for name in list_entries(folder)[1] if is_image(name)]
    if not files:
        raise InputError(f"{folder} holds no frames (PNG, JPEG, TIFF or other images)")
    return files


def inspect_stills(files: Sequence[Path]) -> Still:
    """Describe images as one clip. Raises unless they have one size."""
    with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):  # our limit is lower
        clip = _inspect(files[0])
        for file in files[1:]:
            still = _inspect(file)
            if (still.width, still.height) != (clip.width, clip.height):
                raise InputError(
                    f"{file} is {still.width}x{still.height}, but {files[0].name} is {clip.width}x{clip.height}"
                )
            clip = replace(clip, depth=max(clip.depth, still.depth), transparent=clip.transparent or still.transparent)
    return clip


def _inspect(path: Path) -> Still:
    with _opened(path) as image:
        width, height = image.size
        deep = _is_deep(image)
        # A PNG would be decoded whole in search of late EXIF data. Pillow turns a TIFF's size itself.
        if not deep and image.format != "TIFF" and (image.format != "PNG" or "exif" in image.info):
            with suppress(SyntaxError, ValueError, TypeError):  # broken EXIF data does not spoil the pixels
                if image.getexif().get(ExifTags.Base.Orientation, 1) in (5, 6, 7, 8):
                    width, height = height, width
        profile = image.info.get("icc_profile") if image.mode.startswith(("RGB", "P")) else None
        return Still(width, height, 16 if deep else 8, path if image.has_transparency_data else None, profile)


def read_still(path: Path) -> Planes:
    with _opened(path) as image:
        if _is_deep(image):  # Pillow would keep only 8 bits
            with path.open("rb") as file, av.open(file, "r") as container:
                return Planes.of(next(container.decode(video=0)))
    return Planes((np.array(read_image(path)),), Colour())


def deepest(path: Path) -> int:
    """The bits that an image of this name can hold."""
    if path.suffix.lower() not in _FORMATS:
        raise InputError(f"the output {path} must end in one of {', '.join(_FORMATS)}")
    return 16 if _FORMATS[path.suffix.lower()][0] in _DEEP else 8


def write_still(path: Path, suffix: str, packed: np.ndarray, profile: bytes | None = None) -> None:
    """Write RGB shaped (height, width, 3) in the format of `suffix`. Only 8-bit images carry the `profile`."""
    name, settings = _FORMATS[suffix.lower()]
    if packed.dtype == np.uint8:
        Image.fromarray(packed).save(path, name, icc_profile=profile, **settings)
        return
    codec, layout = _DEEP[name]
    encoder = av.CodecContext.create(codec, "w")
    assert isinstance(encoder, av.VideoCodecContext)
    encoder.height, encoder.width, encoder.pix_fmt = *packed.shape[:2], layout
    frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(packed), layout)
    path.write_bytes(b"".join(map(bytes, encoder.encode(frame) + encoder.encode(None))))


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            check_size(path, *image.size)
            yield image
    except (OSError, SyntaxError, StopIteration, Image.DecompressionBombError, av.FFmpegError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"{path} cannot be read as an image: {cause}") from error


def _is_deep(image: Image.Image) -> bool:
    tiles = getattr(image, "tile", ())
    if any(tile[0] == "ppm" for tile in tiles):  # a PPM whose maximum is not 255
        return True
    return image.mode.startswith("I") or any(re.search(";16[BLN]", str(tile)) for tile in tiles)
