"""Results as a table, printed a cell at a time because a run can take minutes."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from .cells import LAYOUTS, Cell, Measurement


class Column(NamedTuple):
    title: str
    figure: Callable[[Measurement], float | None]
    spec: str | None = None


OPERATOR_COLUMNS = (
    Column("forward", lambda measured: measured.milliseconds.get("forward")),
    Column("input grad", lambda measured: measured.milliseconds.get("input_gradient")),
    Column("weight grad", lambda measured: measured.milliseconds.get("weight_gradient")),
    Column("sum ms", lambda measured: measured.total),
    Column("error", lambda measured: max(measured.errors.values(), default=None), ".1e"),
)
SEPARABLE_COLUMNS = (Column("ms", lambda measured: measured.total), OPERATOR_COLUMNS[-1])
NETWORK_COLUMNS = (
    Column("first s", lambda measured: measured.first_step_seconds),
    Column("peak GiB", lambda measured: measured.peak_bytes and measured.peak_bytes / 2**30),
    Column("step ms", lambda measured: measured.total),
    Column("error", lambda measured: measured.errors.get("layers"), ".1e"),
)


class Table:
    def __init__(self, columns: Sequence[Column], labels: Sequence[str]) -> None:
        self.columns = columns
        self.label_width = max(map(len, labels))

    def header(self) -> str:
        titles = [*(column.title for column in self.columns), "vs torch", "target"]
        return self._line("", "dtype", "layout", "backend", titles, "")

    def lines(self, label: str, cell: Cell) -> str:
        lines = []
        for backend, measured in cell.measurements.items():
            speedup = cell.speedup(backend)
            figures = [
                *(_figure(column.figure(measured), column.spec) for column in self.columns),
                f"{_figure(speedup)}x" if speedup else "-",
                str(cell.targets.get(backend, "")),
            ]
            remarks = ["FAILED" if measured.failure else {True: "met", False: "MISSED", None: ""}[cell.met(backend)]]
            if measured.ran and measured.ran != [backend]:
                remarks.append(f"(ran {' and '.join(measured.ran)})")
            dtype, layout = cell.settings["dtype"], cell.settings["layout"]
            lines.append(self._line(label, dtype, layout, backend, figures, " ".join(remarks).strip()))
            lines += [f"    {text}" for text in (measured.failure, *measured.notes) if text]
        return "\n".join(lines)

    def _line(self, label: str, dtype: str, layout: str, backend: str, figures: Sequence[str], remarks: str) -> str:
        widths = [*(max(len(column.title), 7) for column in self.columns), 8, 8]
        left = [label.ljust(self.label_width), dtype.ljust(5), layout.ljust(max(map(len, LAYOUTS))), backend.ljust(7)]
        right = [figure.rjust(width) for figure, width in zip(figures, widths, strict=True)]
        return "  ".join([*left, *right, remarks]).rstrip()


def summary(cells: Sequence[Cell]) -> str:
    verdicts = [cell.met(backend) for cell in cells for backend in cell.measurements]
    failures = sum(bool(measured.failure) for cell in cells for measured in cell.measurements.values())
    text = f"{len(verdicts) - failures} measured, {failures} failed"
    if judged := len(verdicts) - verdicts.count(None):
        text += f", {verdicts.count(True)} of {judged} targets met"
    return text


def _figure(value: float | None, spec: str | None = None) -> str:
    if value is None:
        return "-"
    return format(value, spec or (".0f" if value >= 100 else "#.3g"))
