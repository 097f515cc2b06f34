"""Per-class metrics of a classifier: as a table in the log, as JSON, and as a plot of the confusion matrix."""

import json
import logging
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ...media.files.publishing import atomic_write
from ...media.files.spreadsheet import write_csv
from ...media.plots.confusion_matrix import draw_confusion
from ...media.terminal import printable
from ..data.labelled import sample_name
from ..engine.run_folder import RunFolder

if TYPE_CHECKING:
    from .task import Task

logger = logging.getLogger(__name__)

TABLE_ROWS = 20
_HEADINGS = {
    "iou": "IoU",
    "dice": "Dice",
    "recall": "recall",
    "precision": "precision",
    "f1": "f1",
    "average_precision": "AP",
}


def report_classes(
    names: Sequence[str], labels: Sequence[int], predicted: Sequence[int], folder: RunFolder | None
) -> None:
    counts = Counter(zip(labels, predicted, strict=True))  # sparse: 21,841 classes would need 4 GB as a matrix
    report_figures(class_figures(names, counts), folder)
    if folder:
        with atomic_write(folder.confusion) as file:
            draw_confusion(names, counts).save(file, "PNG")


def report_figures(
    figures: list[dict[str, Any]], folder: RunFolder | None, count: str = "samples", rank_by: str = "recall"
) -> None:
    logger.info("%s", _table(figures, count, rank_by))
    if folder:
        with atomic_write(folder.class_figures) as file:
            file.write(f"{json.dumps(figures, indent=2, ensure_ascii=False)}\n".encode(errors="backslashreplace"))


def write_predictions(
    task: "Task", folder: RunFolder, labels: Sequence[str], predicted: Sequence[str], confidences: Sequence[float]
) -> None:
    """In the data's order, whatever the number of ranks."""
    scored = sorted(zip(task.sample_indices, labels, predicted, confidences, strict=True))
    samples = task.loaders.validation_set
    rows = [(sample_name(samples, at), label, guess, round(sure, 6)) for at, label, guess, sure in scored]
    text = write_csv([("file", "label", "prediction", "confidence"), *rows])
    with atomic_write(folder.predictions) as file:
        # Without the byte order mark, Excel garbles accents.
        file.write(text.encode("utf-8" if text.isascii() else "utf-8-sig", "backslashreplace"))


def class_figures(names: Sequence[str], counts: Counter[tuple[int, int]]) -> list[dict[str, Any]]:
    """A metric whose denominator is zero is None."""
    taken_for: list[dict[str, int]] = [{} for _ in names]
    chosen: Counter[int] = Counter()
    for (label, prediction), count in counts.most_common():
        taken_for[label][names[prediction]] = count
        chosen[prediction] += count
    figures = []
    for index, name in enumerate(names):
        samples, correct = sum(taken_for[index].values()), counts[index, index]
        figures.append(
            {
                "class": name,
                "samples": samples,
                "recall": correct / samples if samples else None,
                "precision": correct / chosen[index] if chosen[index] else None,
                "f1": 2 * correct / (samples + chosen[index]) if samples + chosen[index] else None,
                "predicted_as": taken_for[index],
            }
        )
    return figures


def _table(figures: list[dict[str, Any]], count: str = "samples", rank_by: str = "recall") -> str:
    rows, lines = [row | {"class": printable(row["class"])} for row in figures if row[count]], []
    if len(rows) > TABLE_ROWS:
        lines.append(f"the {TABLE_ROWS} of {len(rows)} classes with the lowest {_HEADINGS[rank_by]}:")
        rows = sorted(rows, key=lambda row: row[rank_by])[:TABLE_ROWS]
    width, keys = (
        max([len("class"), *(len(row["class"]) for row in rows)]),
        [key for key in _HEADINGS if key in figures[0]],
    )
    digits = max([7, *(len(str(row[count])) for row in rows)])
    lines.append(f"{'class':<{width}}  {count:>{digits}}" + "".join(f"{_HEADINGS[key]:>11}" for key in keys))
    for row in rows:
        cells = ("-" if row[key] is None else f"{row[key]:.4f}" for key in keys)
        lines.append(f"{row['class']:<{width}}  {row[count]:>{digits}}" + "".join(f"{cell:>11}" for cell in cells))
    return "\n".join(lines)
