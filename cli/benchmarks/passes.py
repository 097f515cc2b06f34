"""Checks and times the passes of an operator on several backends."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol

import torch

from ... import ops
from . import timing
from .agreement import broken_promise, relative_error
from .cells import Measurement


class Problem(Protocol):
    """One cell's tensors, and the float64 results for a part of them."""

    device: torch.device

    def prepare(self, name: str, backend: str) -> Callable[[], Any]:
        """A function that runs one pass and nothing else."""

    def check(self, name: str, result: Any, measurement: Measurement) -> None:
        """Calls `judge` on what that function gave."""


def measure_passes(
    make_problem: Callable[[], Problem], names: Collection[str], backends: Sequence[str], budget_seconds: float
) -> dict[str, Measurement]:
    measurements = {backend: Measurement() for backend in backends}
    problem = None
    for backend, measurement in measurements.items():
        try:
            problem = problem or make_problem()
            for name in names:
                _measure(problem, name, backend, budget_seconds, measurement)
        except Exception as error:  # whatever went wrong, the other cells are still wanted
            measurement.fail(error)
    return measurements


def judge(
    name: str, result: torch.Tensor, sample: torch.Tensor, reference: torch.Tensor, dtype: str, measurement: Measurement
) -> None:
    """`sample` is the part of `result` that has a reference."""
    measurement.errors[name] = relative_error(sample, reference)
    fault = broken_promise(sample, reference, dtype) if result.isfinite().all() else "is not finite"
    if fault and not measurement.failure:
        measurement.failure = f"disagrees with float64: {name} {fault}"


def _measure(problem: Problem, name: str, backend: str, budget_seconds: float, measurement: Measurement) -> None:
    with ops.record_backends() as ran:
        work = problem.prepare(name, backend)
        problem.check(name, work(), measurement)  # also the warm-up
    measurement.ran = sorted({*measurement.ran, *ran})
    if problem.device.type == "cuda":
        result = timing.device_time(work, budget_seconds)
        if result.includes_host_time:
            measurement.notes.append(f"{name} could not be queued ahead of the GPU, so it includes host time")
    else:
        result = timing.wall_time(work, problem.device, budget_seconds)
    measurement.milliseconds[name], measurement.repeats[name] = result.milliseconds, result.repeats
