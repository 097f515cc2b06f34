"""Reads and writes single frames as image files, with all their bits. Needs no PyTorch."""

import io
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import Image
from PIL.TiffImagePlugin import IMAGELENGTH, IMAGEWIDTH, TiffImageFile

from ...errors import InputError
from ..files.listing import list_entries
from ..limits import check_size
from ..pyav import av
from ..video.clip import Colour
from ..video.planes import Planes
from .images import is_deep, is_image, opened_image, read_pixels
from .samples import orientation, stores_deep_colour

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
    reduced: Path | None = None  # the first file of which only 8 of 16 bits can be read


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
            still = _inspect(file, (clip.width, clip.height))
            if (still.width, still.height) != (clip.width, clip.height):
                raise InputError(
                    f"{file} is {still.width}x{still.height}, but {files[0].name} is {clip.width}x{clip.height}"
                )
            clip = replace(
                clip,
                depth=max(clip.depth, still.depth),
                transparent=clip.transparent or still.transparent,
                reduced=clip.reduced or still.reduced,
            )
    return clip


def _inspect(path: Path, expected: tuple[int, int] | None = None) -> Still:
    with opened_image(path) as image:
        # Pillow gives a TIFF's size upright, and any other as it is stored.
        size = (image.tag_v2[IMAGEWIDTH], image.tag_v2[IMAGELENGTH]) if isinstance(image, TiffImageFile) else image.size
        check_size(path, *size)
        deep = is_deep(image)
        reduced = path if stores_deep_colour(image) and not deep else None
        profile = image.info.get("icc_profile") if image.mode.startswith(("RGB", "P")) else None
        transparent = path if image.has_transparency_data else None
        # A PNG's orientation costs decoding it, so one that has the clip's size is taken to be upright.
        turned = (image.format, size) != ("PNG", expected) and orientation(image) > 4
        width, height = size[::-1] if turned else size
        return Still(width, height, 16 if deep else 8, transparent, profile, reduced)


def read_still(path: Path) -> Planes:
    pixels = read_pixels(path)
    return Planes((pixels,), Colour(depth=8 * pixels.itemsize))


def deepest(path: Path) -> int:
    """The bits that an image of this name can hold."""
    if path.suffix.lower() not in _FORMATS:
        raise InputError(f"the output {path} must end in one of {', '.join(_FORMATS)}")
    return 16 if _FORMATS[path.suffix.lower()][0] in _DEEP else 8


def write_still(path: Path, suffix: str, packed: np.ndarray, profile: bytes | None = None) -> None:
    """Write RGB shaped (height, width, 3) in the format of `suffix`. Only 8-bit images carry the `profile`."""
    name, settings = _FORMATS[suffix.lower()]
    if packed.dtype == np.uint8:
        content = io.BytesIO()  # given a file, Pillow takes a short write for a whole one
        Image.fromarray(packed).save(content, name, icc_profile=profile, **settings)
        path.write_bytes(content.getbuffer())
        return
    codec, layout = _DEEP[name]
    encoder = av.CodecContext.create(codec, "w")
    assert isinstance(encoder, av.VideoCodecContext)
    encoder.height, encoder.width, encoder.pix_fmt = *packed.shape[:2], layout
    frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(packed), layout)
    path.write_bytes(b"".join(map(bytes, encoder.encode(frame) + encoder.encode(None))))
