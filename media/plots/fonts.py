"""The font for the labels of plots."""

from functools import cache

from PIL import ImageFont

from ..terminal import printable

_LONGEST_NAME = 28


@cache
def label_font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    for name in ("DejaVuSans.ttf", "Arial.ttf", "arial.ttf"):  # Pillow's own font lacks accents
        try:
            return ImageFont.truetype(name, size)
        except OSError:
            continue
    return ImageFont.load_default(size)


def caption(name: str, index: int, kind: str = "class") -> str:
    """The name, or its number if the font would draw boxes."""
    name = printable(" ".join(name.split()))
    font = label_font(13)
    missing = bytes(font.getmask("\uffff"))
    if any(bytes(font.getmask(letter)) == missing for letter in name if not letter.isascii()):
        return f"{kind} {index}"
    end = (_LONGEST_NAME - 3) // 2  # long names often differ only at one end
    return name if len(name) <= _LONGEST_NAME else f"{name[:end]}...{name[-end:]}"
