"""Reads and writes masks: images whose values are class numbers, or colours that stand for them."""

from os import PathLike
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from . import samples
from .images import UnreadableImage, opened_image

# A mask is read as codes. A number is its own code, a colour's is `colour_code`, and a one-bit image's white is `SET`.
COLOURS = 2**24
SET = 2 * COLOURS
_LOSSY_FORMATS = {"JPEG": "a JPEG", "MPO": "a JPEG", "WEBP": "a WebP", "AVIF": "an AVIF", "HEIF": "a HEIF"}
_SCALED_GREYS = {"L;2": 85, "L;4": 17}  # what Pillow multiplies them by


def colour_code(red: Any, green: Any, blue: Any) -> Any:
    return COLOURS + (red << 16 | green << 8 | blue)


def grey_code(value: int) -> int:
    """The colour in which a grey mask's value, or a one-bit mask's white, appears."""
    return colour_code(*[255 if value == SET else value] * 3)


def is_grey(code: int) -> bool:
    return code == grey_code(code & 255)


def describe_code(code: int) -> str:
    return str(tuple((code - COLOURS).to_bytes(3))) if COLOURS <= code < SET else str(1 if code == SET else code)


def read_mask(path: str | PathLike[str], by_colour: bool = False) -> NDArray[np.integer]:
    """The codes of the upright mask, (height, width).

    A palette gives its indices, and RGB that is all grey its one value. With `by_colour`, both give colours.
    """
    with opened_image(path) as image:
        kind = "JPEG" if image.info.get("compression") in ("jpeg", "tiff_jpeg") else image.format
        if lossy := _LOSSY_FORMATS.get(kind or ""):
            raise UnreadableImage(f"{path} is {lossy}, whose compression changes class numbers; export masks as PNG")
        if image.format == "TIFF" and _is_stack(image):
            raise UnreadableImage(f"{path} is a stack of pages; save each as a file, or the stack as a NIfTI volume")
        if samples.stores_deep_colour(image) or image.mode not in ("1", "P", "PA", "L", "LA", "RGB", "RGBA"):
            return _deep_numbers(path, image)
        scale = _SCALED_GREYS.get(samples.raw_mode(image), 1)
        samples.load_upright(image)
        values = np.asarray(image)
        if image.mode == "1":
            return np.where(values, np.int32(SET), np.int32(0))
        if image.mode.endswith("A") and np.ptp(values[..., -1]) and (values[..., :-1] == values[0, 0, :-1]).all():
            raise UnreadableImage(f"{path} has its shapes only in its transparency; save them as grey values")
        if image.mode.startswith("RGB") and (by_colour or (values[..., 1:3] != values[..., :1]).any()):
            return colour_code(*np.moveaxis(values[..., :3].astype(np.int32), 2, 0))
        numbers = values[..., 0] if values.ndim == 3 else values
        if by_colour and image.mode.startswith("P"):
            palette = np.array(image.getpalette(), np.int32).reshape(-1, 3)
            if (palette != np.arange(len(palette))[:, None]).any():  # which would be a grey image in all but name
                return colour_code(*palette.T)[numbers]
        return numbers // scale if scale > 1 else numbers


def read_palette(path: str | PathLike[str]) -> list[int] | None:
    """The code of each entry's colour."""
    with opened_image(path) as image:
        if not image.mode.startswith("P"):
            return None
        return colour_code(*np.array(image.getpalette(), np.int32).reshape(-1, 3).T).tolist()


def _is_stack(image: Image.Image) -> bool:
    """Smaller pages are previews."""
    if not getattr(image, "is_animated", False):
        return False
    image.seek(1)
    second = image.size
    image.seek(0)
    return image.size == second


def _deep_numbers(path: str | PathLike[str], image: Image.Image) -> NDArray[np.integer]:
    if not samples.has_deep_grey(image):
        raise UnreadableImage(f"{path} is neither grey, a palette nor 8-bit RGB, so it cannot be a mask")
    samples.load_upright(image)
    values = np.asarray(image)
    if not ((values == np.floor(values)) & (np.abs(values) < COLOURS)).all():
        raise UnreadableImage(f"{path} holds values that are no class numbers, such as fractions")
    return values.astype(np.int32)


def count_codes(codes: NDArray[np.integer]) -> dict[int, int]:
    """The pixels of each code."""
    # Masks are mostly long runs, and sorting only their starts is many times faster.
    flat = codes.ravel()
    starts = np.flatnonzero(np.r_[True, flat[1:] != flat[:-1]])
    found, which = np.unique(flat[starts], return_inverse=True)
    counts = np.bincount(which, np.diff(starts, append=len(flat)))
    return dict(zip(found.tolist(), counts.astype(np.int64).tolist(), strict=True))


def mask_image(labels: NDArray[np.integer], classes: int) -> Image.Image:
    """Grey, which every library reads as the same numbers. OpenCV would turn a palette into colours."""
    return Image.fromarray(labels.astype(np.uint8 if classes <= 256 else np.uint16))
