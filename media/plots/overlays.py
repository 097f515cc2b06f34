"""Draws masks over their images: one alone, or a sheet of them beside the true ones."""

import colorsys
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from .fonts import caption, label_font

Colour = Sequence[int]

PANEL_SIDE = 384
_OPACITY = 0.55
_TEXT, _LINE, _GAP = 13, 22, 6
_FIRST_COLOURS = (
    *((60, 70, 110), (230, 60, 50), (60, 190, 80), (255, 215, 40), (30, 140, 255), (255, 140, 30), (170, 70, 210)),
    *((60, 225, 225), (255, 110, 200), (185, 240, 90), (150, 90, 40), (0, 120, 115), (245, 235, 200), (130, 0, 50)),
)


class Example(NamedTuple):
    """One row of a sheet. Its three parts have one size."""

    name: str
    image: Image.Image
    labels: NDArray[np.integer]
    predicted: NDArray[np.integer]


def class_colours(count: int) -> list[Colour]:
    """Steps of the golden angle keep the hues of neighbouring classes apart."""
    further = (
        colorsys.hsv_to_rgb(index * 0.618 % 1, (0.9, 0.55)[index % 2], (1.0, 0.8, 0.6)[index % 3])
        for index in range(len(_FIRST_COLOURS), count)
    )
    return [*_FIRST_COLOURS[:count], *([round(255 * part) for part in colour] for colour in further)]


def draw_overlay(image: Image.Image, labels: NDArray[np.integer], colours: Sequence[Colour]) -> Image.Image:
    """On the image in grey, so that a class has one hue. The label -1, of an ignored pixel, is drawn black."""
    painted = Image.fromarray(np.array([*colours, (0, 0, 0)], np.uint8)[labels])
    return Image.blend(image.convert("L").convert("RGB"), painted, _OPACITY)


def make_example(name: str, image: Image.Image, labels: NDArray, predicted: NDArray) -> Example:
    """At the size of a sheet's panel."""
    size = tuple(max(1, round(side * PANEL_SIDE / max(image.size))) for side in image.size)
    masks = (Image.fromarray(each.astype(np.int32)) for each in (labels, predicted))
    small = (np.asarray(mask.resize((size[0], size[1]), Image.Resampling.NEAREST)) for mask in masks)
    return Example(name, image.resize((size[0], size[1]), Image.Resampling.BILINEAR), *small)


def draw_sheet(examples: Sequence[Example], names: Sequence[str], colours: Sequence[Colour]) -> Image.Image:
    """The legend has the classes that the sheet shows."""
    font, column = label_font(_TEXT), PANEL_SIDE + _GAP
    shown = sorted({int(label) for each in examples for mask in each[2:] for label in np.unique(mask)})
    entries = [(caption(names[at], at), colours[at]) if at >= 0 else ("(ignored)", (0, 0, 0)) for at in shown]
    entry_width = 2 * _LINE + int(max(font.getlength(text) for text, _ in entries))
    across = max(1, 3 * column // entry_width)
    height = sum(each.image.height + _LINE for each in examples) + _LINE * (1 + (len(entries) - 1) // across)
    sheet = Image.new("RGB", (3 * column + _GAP, height + 2 * _GAP), "white")
    pen, top = ImageDraw.Draw(sheet), 0
    for number, (name, image, *masks) in enumerate(examples):
        panels = [image, *(draw_overlay(image, mask, colours) for mask in masks)]
        headings = (caption(name, number, "image"), "labels", "prediction")
        for place, (heading, panel) in enumerate(zip(headings, panels, strict=True)):
            pen.text((_GAP + place * column, top + _LINE / 2), heading, "black", font, "lm")
            sheet.paste(panel, (_GAP + place * column, top + _LINE))
        top += _LINE + image.height
    for place, (text, colour) in enumerate(entries):
        left, middle = _GAP + place % across * entry_width, top + _GAP + (place // across + 0.5) * _LINE
        pen.rectangle((left, middle - 7, left + 14, middle + 7), tuple(colour), "grey")
        pen.text((left + 20, middle), text, "black", font, "lm")
    return sheet
