"""A cell is one piece of work in one dtype and layout. Each backend gives it a measurement."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ...ops.layout import memory_format

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
LAYOUTS = ("contiguous", "channels_last")


class Target(NamedTuple):
    """At most `milliseconds`, or else at most `times_torch` times what the `torch` backend takes in the same cell.

    With `peak_bytes`, only memory counts.
    """

    milliseconds: float | None = None
    times_torch: float | None = None
    no_more_memory: bool = False
    peak_bytes: int | None = None

    def __str__(self) -> str:
        if self.peak_bytes is not None:
            return f"{self.peak_bytes / 1e9:.3g} GB"
        if self.times_torch is None:
            return f"{float(f'{self.milliseconds:.3g}'):g} ms"  # 1000, not 1e+03
        return f"{1 / self.times_torch:.3g}x"


@dataclass
class Measurement:
    ran: list[str] = field(default_factory=list)  # the backends that really ran
    milliseconds: dict[str, float] = field(default_factory=dict)  # by pass
    repeats: dict[str, int] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)  # against the reference
    peak_bytes: int | None = None
    first_step_seconds: float | None = None
    notes: list[str] = field(default_factory=list)
    failure: str | None = None

    @property
    def total(self) -> float | None:
        return sum(self.milliseconds.values()) or None

    def fail(self, error: Exception) -> None:
        self.milliseconds = {}
        self.failure = f"{type(error).__name__}: {error}"


@dataclass
class Cell:
    name: str
    settings: dict[str, Any]
    measurements: dict[str, Measurement]  # by backend
    targets: dict[str, Target]

    def speedup(self, backend: str) -> float | None:
        """Over the `torch` backend."""
        own, baseline = self.measurements[backend], self.measurements.get("torch")
        return baseline.total / own.total if baseline and baseline.total and own.total else None

    def met(self, backend: str) -> bool | None:
        """None where there is no target, or no baseline to hold it against. A wrong result meets nothing."""
        own, target = self.measurements[backend], self.targets.get(backend)
        if target is None:
            return None
        if own.failure or own.total is None:
            return False
        if target.peak_bytes is not None:
            return own.peak_bytes is not None and own.peak_bytes <= target.peak_bytes
        if target.milliseconds is not None:
            return own.total <= target.milliseconds
        speedup = self.speedup(backend)
        if speedup is None or target.times_torch is None:
            return None
        if target.no_more_memory and (own.peak_bytes or 0) > (self.measurements["torch"].peak_bytes or 0):
            return False
        return 1 / speedup <= target.times_torch


def in_layout(tensor: torch.Tensor, layout: str) -> torch.Tensor:
    if layout == "contiguous":
        return tensor
    return tensor.contiguous(memory_format=memory_format(tensor.ndim, channels_last=True))
