"""Draws masks over three slices of a volume: axial, coronal and sagittal."""

from collections.abc import Mapping, Sequence

import numpy as np
from PIL import Image, ImageDraw

from ..plots.fonts import caption, label_font
from ..plots.overlays import class_colours

_SIDE, _GAP, _LINE = 256, 4, 22  # pixels
_OPACITY = 0.45


def draw_slices(
    image: np.ndarray, masks: Mapping[str, np.ndarray], extent: Sequence[float], classes: int, title: str
) -> Image.Image:
    """A row of three slices for each mask, side by side, through the fullest planes of the first.

    The arrays have the axes x, y and z, and span `extent` millimetres on grids that may differ. The patient's right is
    on the right, and the front or the top is up.
    """
    sheet = Image.new("RGB", (3 * len(masks) * (_SIDE + _GAP), _LINE + _SIDE + _GAP))
    first, colours = next(iter(masks.values())), np.array(class_colours(256))
    labelled = (first > 0) & (first < classes)
    for column, axis in enumerate((2, 1, 0)):
        others = tuple(other for other in range(3) if other != axis)
        areas = labelled.sum(others)
        place = (areas.argmax() + 0.5) / len(areas) if areas.any() else 0.5
        size = [max(1, round(_SIDE * extent[other] / max(extent))) for other in others]
        values = _slice(image, axis, place, size, Image.Resampling.BILINEAR)
        low, high = np.percentile(values, [0.5, 99.5])
        grey = (255 * (values - low) / ((high - low) or 1)).clip(0, 255)[..., None]
        for group, mask in enumerate(masks.values()):
            numbers = _slice(mask, axis, place, size, Image.Resampling.NEAREST).astype(np.uint8)
            opacity = _OPACITY * ((numbers > 0) & (numbers < classes))[..., None]
            panel = Image.fromarray((grey * (1 - opacity) + colours[numbers] * opacity).astype(np.uint8))
            left = (3 * group + column) * (_SIDE + _GAP) + (_SIDE - panel.width) // 2
            sheet.paste(panel, (left, _LINE + (_SIDE - panel.height) // 2))
    for group, kind in enumerate(masks):
        text = f"{title}: {kind}"
        ImageDraw.Draw(sheet).text((3 * group * (_SIDE + _GAP) + _GAP, 3), text, "white", label_font(14))
    return sheet


def with_legend(rows: Sequence[Image.Image], class_names: Sequence[str]) -> Image.Image:
    """The rows under one another, and the colour of each class but the background."""
    width, font, colours = max(row.width for row in rows), label_font(14), class_colours(len(class_names))
    entries, left, top = [], _GAP, sum(row.height for row in rows)
    for index, name in enumerate(class_names[1:], 1):
        length = 2 * _LINE + int(font.getlength(text := caption(name, index)))
        if left + length > width:
            left, top = _GAP, top + _LINE
        entries.append((left, top, text, tuple(colours[index])))
        left += length
    sheet = Image.new("RGB", (width, top + _LINE))
    for index, row in enumerate(rows):
        sheet.paste(row, (0, sum(above.height for above in rows[:index])))
    draw = ImageDraw.Draw(sheet)
    for left, top, text, colour in entries:
        draw.rectangle((left, top + 3, left + 14, top + 17), colour)
        draw.text((left + _LINE, top + 2), text, "white", font)
    return sheet


def _slice(volume: np.ndarray, axis: int, place: float, size: list[int], resampling: Image.Resampling) -> np.ndarray:
    plane = np.moveaxis(volume, axis, 0)[int(place * volume.shape[axis])].T[::-1].astype(np.float32)
    return np.asarray(Image.fromarray(plane).resize((size[0], size[1]), resampling))
