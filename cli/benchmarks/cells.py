"""A cell is one piece of work in one dtype and layout. Each backend gives it a measurement."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from ...ops.layout import memory_format

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
LAYOUTS = ("contiguous", "channels_last")


@dataclass
class Measurement:
    ran: list[str] = field(default_factory=list)  # the backends that really ran
    milliseconds: dict[str, float] = field(default_factory=dict)  # by pass
    repeats: dict[str, int] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)  # against the reference
    peak_bytes: int | None = None
    first_step_seconds: float | None = None
    first_replay_seconds: float | None = None  # from the start of the first step
    kernels_built: int | None = None  # in that time, as they were not in the cache
    notes: list[str] = field(default_factory=list)
    failure: str | None = None

    @property
    def total(self) -> float | None:
        return sum(self.milliseconds.values()) or None

    @contextmanager
    def recording_failure(self) -> Iterator[None]:
        """Whatever goes wrong in one measurement, the others are still wanted."""
        try:
            yield
        except Exception as error:
            self.fail(error)

    def fail(self, error: Exception) -> None:
        self.milliseconds = {}
        self.failure = f"{type(error).__name__}: {error}"


@dataclass(eq=False)
class Cell:
    name: str
    settings: dict[str, Any]
    measurements: dict[str, Measurement]  # by backend

    @property
    def label(self) -> str:
        size = "x".join(map(str, self.settings.get("size", ())))
        return " ".join(filter(None, [self.name, self.settings.get("pass"), self.settings.get("mode"), size]))

    @property
    def work(self) -> str:
        """Equal for cells that compute the same, whatever their layout or setup."""
        return repr((self.name, [item for item in self.settings.items() if item[0] not in ("layout", "setup")]))


# Yields a cell whenever it is new or has changed, so that the record can be written.
Job = Callable[[], Iterable[Cell]]


def best_torch_times(cells: Iterable[Cell]) -> dict[str, float]:
    """By `Cell.work`, the least time of the backend `torch` in any layout and setup."""
    best: dict[str, float] = {}
    for cell in cells:
        if (measured := cell.measurements.get("torch")) and measured.total:
            best[cell.work] = min(measured.total, best.get(cell.work, measured.total))
    return best


def speedup(measured: Measurement, baseline_milliseconds: float | None) -> float | None:
    return baseline_milliseconds / measured.total if baseline_milliseconds and measured.total else None


def in_layout(tensor: torch.Tensor, layout: str) -> torch.Tensor:
    if layout == "contiguous":
        return tensor
    return tensor.contiguous(memory_format=memory_format(tensor.ndim, channels_last=True))
