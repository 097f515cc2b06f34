"""Compares the jobs of a sweep: on the terminal, and as a CSV file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..media.files.publishing import atomic_write
from ..media.files.spreadsheet import write_csv
from ..media.terminal import printable

# A key of the metrics, its heading on the terminal, and its unit there.
_FIGURES = (
    ("steady_train_samples_per_second", "train/s", 1),
    ("train_startup_seconds", "start-up s", 1),
    ("samples_per_second", "score/s", 1),
    ("startup_seconds", "start-up s", 1),
    ("peak_memory_bytes", "peak MiB", 2**20),
)
_WHAT_RAN = ("backends", "step_settings")


class Result(NamedTuple):
    job: str
    settings: dict[str, str]  # those that the sweep varies
    monitor: str
    metrics: dict[str, Any]


def rounded(value: float) -> str:
    """A CPU takes seconds for a video, so small rates keep two digits."""
    return f"{value:.0f}" if value >= 10 else f"{value:.2g}"


def format_table(results: Sequence[Result]) -> str:
    keys, scores = _columns(results)
    rows = [["job", *keys, *scores, *(heading for _, heading, _ in _FIGURES), "ran"]]
    for job, settings, _, metrics in results:
        rows.append(
            [
                job,
                *(printable(settings.get(key, "-")) for key in keys),
                *(f"{metrics[name]:.4f}" if name in metrics else "-" for name in scores),
                *(rounded(round(metrics[key] / unit, 2)) if key in metrics else "-" for key, _, unit in _FIGURES),
                "; ".join(", ".join(metrics.get(key, ())) or "none" for key in _WHAT_RAN),
            ]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join([*map(str.rjust, row[:-1], widths), row[-1]]) for row in rows)


def write_table(path: Path, results: Sequence[Result]) -> None:
    keys, scores = _columns(results)
    figures = [*scores, *(key for key, _, _ in _FIGURES)]
    rows: list[list[Any]] = [["job", *keys, *figures, *_WHAT_RAN]]
    for job, settings, _, metrics in results:
        rows.append(
            [
                job,
                *(_number_or_text(settings.get(key, "")) for key in keys),
                *(metrics.get(key, "") for key in figures),
                *(" ".join(metrics.get(key, ())) for key in _WHAT_RAN),
            ]
        )
    with atomic_write(path) as file:
        file.write(write_csv(rows).encode(errors="backslashreplace"))


def _columns(results: Sequence[Result]) -> tuple[list[str], list[str]]:
    keys = dict.fromkeys(key for result in results for key in result.settings)
    return list(keys), list(dict.fromkeys(result.monitor for result in results))


def _number_or_text(setting: str) -> float | str:
    try:
        return int(setting) if setting.isdecimal() else float(setting)
    except ValueError:
        return setting
