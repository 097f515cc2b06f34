"""Results as a table, printed a few cells at a time because a run can take minutes."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from .cells import LAYOUTS, Cell, Measurement, best_torch_times, speedup

_SPEEDUP = "vs best torch"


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
    Column("replay s", lambda measured: measured.first_replay_seconds),
    Column("peak GiB", lambda measured: measured.peak_bytes and measured.peak_bytes / 2**30),
    Column("step ms", lambda measured: measured.total),
    Column("error", lambda measured: measured.errors.get("logits"), ".1e"),
)


class Table:
    def __init__(self, columns: Sequence[Column], label_width: int) -> None:
        self.columns, self.label_width = columns, label_width

    def header(self, compared: bool) -> str:
        titles = [*(column.title for column in self.columns), *[_SPEEDUP] * compared]
        return self._line(["", "dtype", "layout", "run as"], titles, "")

    def lines(self, cells: Sequence[Cell], compared: bool) -> Iterator[str]:
        """With `compared`, each has its speed-up over the fastest `torch` of the same work among `cells`."""
        best = best_torch_times(cells) if compared else None
        for cell in cells:
            for backend, measured in cell.measurements.items():
                yield self._measurement(cell, backend, best)
                yield from (f"    {text}" for text in (measured.failure, *measured.notes) if text)

    def better_layouts(self, cells: Sequence[Cell]) -> Iterator[str]:
        """A line for each way to run each piece of work, in the layout that is faster for it."""
        choices: dict[str, dict[str, list[tuple[Cell, str]]]] = {}
        for cell in cells:
            for backend in cell.measurements:
                choices.setdefault(cell.work, {}).setdefault(_way(cell, backend), []).append((cell, backend))

        def rank(choice: tuple[Cell, str]) -> tuple[bool, float]:
            measured = choice[0].measurements[choice[1]]
            return bool(measured.failure), measured.total or float("inf")

        best = best_torch_times(cells)
        for ways in choices.values():
            yield from (self._measurement(*min(layouts, key=rank), best) for layouts in ways.values())

    def _measurement(self, cell: Cell, backend: str, best: dict[str, float] | None) -> str:
        measured = cell.measurements[backend]
        figures = [_figure(column.figure(measured), column.spec) for column in self.columns]
        if best is not None:
            ratio = speedup(measured, best.get(cell.work))
            figures.append(f"{_figure(ratio)}x" if ratio else "-")
        remarks = ["FAILED"] if measured.failure else []
        if measured.ran and measured.ran != [backend]:
            remarks.append(f"(ran {' and '.join(measured.ran)})")
        names = [cell.label, cell.settings["dtype"], cell.settings["layout"], _way(cell, backend)]
        return self._line(names, figures, " ".join(remarks))

    def _line(self, names: Sequence[str], figures: Sequence[str], remarks: str) -> str:
        left = map(str.ljust, names, (self.label_width, len("dtype"), max(map(len, LAYOUTS)), len("stock-compiled")))
        right = map(str.rjust, figures, [*(max(len(column.title), 7) for column in self.columns), len(_SPEEDUP)])
        return "  ".join([*left, *right, remarks]).rstrip()


def summary(cells: Sequence[Cell]) -> str:
    failed = [bool(measured.failure) for cell in cells for measured in cell.measurements.values()]
    return f"{failed.count(False)} measured, {failed.count(True)} failed"


def _way(cell: Cell, backend: str) -> str:
    return cell.settings.get("setup", backend)


def _figure(value: float | None, spec: str | None = None) -> str:
    if value is None:
        return "-"
    return format(value, spec or (".0f" if value >= 100 else "#.3g"))
