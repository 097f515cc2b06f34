"""Draws a run's losses, scores and rate against its steps."""

import math
from collections.abc import Mapping
from typing import BinaryIO

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

Curve = Mapping[int, float]  # by step

_COLOURS = {"train": "tab:blue", "val": "tab:orange"}
_COLUMNS = 3


def draw_curves(panels: Mapping[str, Mapping[str, Curve]], best_step: int | None, file: BinaryIO) -> None:
    """A panel for each quantity, with a curve for each split that has it."""
    columns, rows = min(len(panels), _COLUMNS), math.ceil(len(panels) / _COLUMNS)
    width, height = 4.2 * columns, 3.2 * rows
    figure = Figure((width, height))
    margins = {"left": 0.75 / width, "right": 1 - 0.2 / width, "bottom": 0.55 / height, "top": 1 - 0.35 / height}
    grid = figure.add_gridspec(rows, columns, wspace=0.24, hspace=0.4, **margins)
    last_step = max(max(curve) for curves in panels.values() for curve in curves.values())
    for place, (name, curves) in enumerate(panels.items()):
        axes = figure.add_subplot(grid[place])
        for split, curve in curves.items():
            marker = "o" if len(curve) <= 30 else None
            axes.plot(
                list(curve), list(curve.values()), label=split, color=_COLOURS[split], marker=marker, markersize=3
            )
        if best_step is not None and "val" in curves:
            axes.axvline(best_step, color="grey", linestyle=":", label="best.ckpt")
        axes.set_title(name, y=1, parse_math=False)
        axes.set(xlabel="step", xlim=(0, 1.03 * max(last_step, 1)))
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        axes.grid(alpha=0.3)
        if place == 0:
            axes.legend(fontsize="small")
    figure.savefig(file, format="png", dpi=100)
