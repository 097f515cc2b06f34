"""Writes `curves.png` from the CSV files of a run and of its resumptions."""

import csv
from collections import defaultdict
from contextlib import suppress

from ...media.files.listing import numeric_order
from ...media.files.publishing import atomic_write
from ...media.plots.curves import draw_curves
from .run_folder import RunFolder


def read_curves(folder: RunFolder) -> dict[str, dict[int, float]]:
    """By column and step. A resumed run's rows replace those that were logged past its checkpoint."""
    curves: dict[str, dict[int, float]] = defaultdict(dict)
    for file in sorted(folder.logs.glob("*/metrics.csv"), key=lambda file: numeric_order(file.parent.name)):
        for row in csv.DictReader(file.read_text("utf-8", "replace").splitlines()):
            for column, value in row.items():
                if value and str(column).startswith(("train/", "val/")):
                    with suppress(KeyError, TypeError, ValueError):  # a kill can cut a row short
                        curves[column][int(row["step"])] = float(value)
    return {column: dict(sorted(curve.items())) for column, curve in curves.items() if curve}


def write_curves(folder: RunFolder, monitor: str, best_step: int | None) -> None:
    """Of the loss, the score that picks the best epoch, whatever else training logs, and the rate."""
    curves = read_curves(folder)
    trained = [column.removeprefix("train/") for column in curves if column.startswith("train/")]
    names = sorted(dict.fromkeys(["loss", monitor, *trained]), key=lambda name: name == "lr")
    panels = {
        name: splits
        for name in names
        if (splits := {split: curves[key] for split in ("train", "val") if (key := f"{split}/{name}") in curves})
    }
    if panels:
        with atomic_write(folder.curves) as file:
            draw_curves(panels, best_step, file)
