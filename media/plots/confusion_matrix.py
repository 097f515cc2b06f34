"""Draws a confusion matrix: true classes down, predicted ones across, shaded by their fraction of the row."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from .fonts import caption, label_font

_MAX_SIDE = 2000  # pixels of the matrix; with more classes than that, neighbours share a pixel
_TEXT = 13
_MARGIN = 30


def draw_confusion(names: Sequence[str], counts: Counter[tuple[int, int]]) -> Image.Image:
    """Classes that are neither in the data nor predicted are left out."""
    shown = sorted({index for pair in counts for index in pair})
    place = {index: position for position, index in enumerate(shown)}
    cell = 48 if len(shown) <= 30 else max(1, min(18, _MAX_SIDE // len(shown)))
    per_cell = math.ceil(len(shown) / _MAX_SIDE)
    matrix = np.zeros((math.ceil(len(shown) / per_cell),) * 2, np.int64)
    for (label, prediction), count in counts.items():
        matrix[place[label] // per_cell, place[prediction] // per_cell] += count
    shade = np.sqrt(matrix / matrix.sum(axis=1, keepdims=True).clip(min=1))  # the root keeps rare mistakes visible
    side = cell * len(matrix)
    grid = ImageOps.colorize(Image.fromarray((255 * shade).astype(np.uint8)), "white", "#08306b", mid="#6baed6")

    # Where the cells are too small for a line of text each, every few classes get a name.
    stride = math.ceil((_TEXT + 3) / cell) * per_cell
    ticks = [
        (position // per_cell * cell + cell / 2, caption(names[shown[position]], shown[position]))
        for position in range(0, len(shown), stride)
    ]
    border = _MARGIN + 8 + math.ceil(max(label_font(_TEXT).getlength(text) for _, text in ticks))
    plot = Image.new("RGB", (border + side + _MARGIN,) * 2, "white")
    plot.paste(grid.resize((side, side), Image.Resampling.NEAREST), (border, _MARGIN))
    plot.paste(_axis("true class", ticks, border, side), (0, _MARGIN))
    plot.paste(_axis("predicted class", ticks, border, side, across=True), (border, _MARGIN + side))
    pen = ImageDraw.Draw(plot)
    pen.rectangle((border - 1, _MARGIN - 1, border + side, _MARGIN + side), outline="grey")
    if cell == 48:
        for row, column in np.argwhere(matrix).tolist():
            centre = (border + (column + 0.5) * cell, _MARGIN + (row + 0.5) * cell)
            pen.text(
                centre,
                str(matrix[row, column]),
                "white" if shade[row, column] > 0.6 else "black",
                label_font(_TEXT),
                "mm",
            )
    return plot


def _axis(title: str, ticks: list[tuple[float, str]], depth: int, length: int, across: bool = False) -> Image.Image:
    """The strip to the left of the matrix, or the one below it."""
    strip = Image.new("RGB", (depth, length), "white")
    for offset, text in ticks:
        ImageDraw.Draw(strip).text((depth - 6, offset), text, "black", label_font(_TEXT), "rm")
    heading = Image.new("RGB", (length, _MARGIN), "white")
    ImageDraw.Draw(heading).text((length / 2, _MARGIN / 2), title, "dimgrey", label_font(_TEXT), "mm")
    strip.paste(heading.rotate(-90 if across else 90, expand=True))
    return strip.rotate(90, expand=True) if across else strip
