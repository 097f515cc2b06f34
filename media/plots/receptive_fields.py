"""Draws receptive fields side by side, on one logarithmic colour scale."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw

from .fonts import label_font

DECADES = 3  # below each field's peak
_COLOURS = ((8, 8, 24), (44, 22, 100), (130, 36, 120), (212, 72, 72), (248, 156, 40), (255, 250, 200))
_OUTLINES = ((255, 255, 255), (90, 220, 255))
_INK, _FAINT_INK = (20, 20, 20), (95, 95, 95)
_SIDE, _GAP, _ABOVE, _BELOW, _LEGEND, _COLUMNS = 448, 24, 56, 12, 84, 4


@dataclass(frozen=True)
class Panel:
    title: str
    field: np.ndarray  # (size, size), not negative
    squares: dict[float, tuple[int, int, int]]  # top, left and side, by the fraction of the field inside; two at most

    def describe_squares(self) -> list[str]:
        size = len(self.field)
        return [f"{fraction:.0%} within {min(side, size)} px" for fraction, (_, _, side) in self.squares.items()]


def draw_fields(panels: Sequence[Panel]) -> Image.Image:
    rows = -(-len(panels) // _COLUMNS)
    columns = -(-len(panels) // rows)
    row_height = _ABOVE + _SIDE + _BELOW
    sheet = Image.new("RGB", (_GAP + columns * (_SIDE + _GAP), _GAP // 2 + rows * row_height + _LEGEND), "white")
    for index, panel in enumerate(panels):
        row, column = divmod(index, columns)
        _draw_panel(sheet, panel, _GAP + column * (_SIDE + _GAP), _GAP // 2 + row * row_height)
    _draw_legend(sheet, (sheet.width - _SIDE) // 2, sheet.height - _LEGEND, len(panels[0].field))
    return sheet


def _colour(levels: np.ndarray) -> Image.Image:
    stops = np.linspace(0, 1, len(_COLOURS))
    channels = [np.interp(levels, stops, channel) for channel in zip(*_COLOURS, strict=True)]
    return Image.fromarray(np.stack(channels, -1).round().astype(np.uint8))


def _draw_panel(sheet: Image.Image, panel: Panel, x: int, y: int) -> None:
    shown = np.asarray(Image.fromarray(panel.field.astype(np.float32)).resize((_SIDE,) * 2, Image.Resampling.BOX))
    plot = _colour(1 + np.log10(np.maximum(shown / shown.max(), 10.0**-DECADES)) / DECADES)
    scale = _SIDE / len(panel.field)
    for (top, left, side), colour in zip(panel.squares.values(), _OUTLINES, strict=False):
        corners = [min(max(edge * scale, 0), _SIDE - 1) for edge in (left, top, left + side, top + side)]
        ImageDraw.Draw(plot).rectangle(corners, outline=colour)
    sheet.paste(plot, (x, y + _ABOVE))

    draw, title_font, font = ImageDraw.Draw(sheet), label_font(19), label_font(14)
    title = panel.title
    while draw.textlength(title, title_font) > _SIDE:
        title = f"...{title[4:]}"  # cut the start, since paths differ at the end
    draw.text((x, y + 4), title, _INK, title_font)
    for text, colour in zip(panel.describe_squares(), _OUTLINES, strict=False):
        draw.rectangle((x, y + 32, x + 15, y + 47), fill=_COLOURS[1])
        draw.rectangle((x + 3, y + 35, x + 12, y + 44), outline=colour)
        draw.text((x + 22, y + 31), text, _FAINT_INK, font)
        x += 42 + round(draw.textlength(text, font))


def _draw_legend(sheet: Image.Image, x: int, y: int, size: int) -> None:
    draw, font = ImageDraw.Draw(sheet), label_font(14)
    sheet.paste(_colour(np.tile(np.linspace(0, 1, _SIDE), (12, 1))), (x, y + 8))
    for decade in range(DECADES + 1):
        anchor = "rt" if decade == 0 else "lt" if decade == DECADES else "mt"
        draw.text((x + _SIDE - decade * _SIDE // DECADES, y + 26), f"{10.0**-decade:g}", _FAINT_INK, font, anchor)
    caption = f"Influence of each pixel of a {size}x{size} input, relative to the peak"
    draw.text((x + _SIDE // 2, y + 50), caption, _INK, font, "mt")
