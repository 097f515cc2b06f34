"""Two clocks: the GPU's own for operators, the wall's for whole models and the CPU. Callers warm their work up."""

import functools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from ...ops import torch_internals
from .cells import Measurement

Work = Callable[[], object]

FLUSH_BYTES = 256 * 2**20  # several times any GPU's L2 cache
MIN_REPEATS, MAX_REPEATS = 3, 60
# A batch of runs has to fit the driver's queue, or the host waits for the GPU after all.
BATCH_RUNS = 20
FIRST_LEAD_SECONDS, MAX_LEAD_SECONDS = 0.002, 0.05
MAX_LATE_BATCHES = 4
MAX_ROUNDS = 10

DEVICE_METHOD = (
    f"Median of CUDA-event timings, with L2 emptied by clearing {FLUSH_BYTES >> 20} MB before each run. Runs are "
    "queued while the GPU is held, and count only if queued whole before they started, which leaves host time out."
)
WALL_METHOD = "Median wall-clock time of synchronised runs."
ROUNDS_METHOD = (
    f"The time of a step is the median over {MIN_REPEATS} to {MAX_ROUNDS} rounds of the wall-clock time per step; the "
    "host waits for the device only at the end of a round."
)


class Timing(NamedTuple):
    milliseconds: float
    repeats: int
    includes_host_time: bool


class _Batch(NamedTuple):
    queued_ahead: list[float]  # milliseconds of the runs that never waited for the host
    late: list[float]
    host_seconds_per_run: float


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def wall_seconds(work: Work, device: torch.device) -> float:
    synchronize(device)
    start = time.perf_counter()
    work()
    synchronize(device)
    return time.perf_counter() - start


def wall_time(work: Work, device: torch.device, budget_seconds: float) -> Timing:
    seconds = [wall_seconds(work, device)]
    while len(seconds) < _repeats(statistics.median(seconds), budget_seconds):
        seconds.append(wall_seconds(work, device))
    return Timing(1e3 * statistics.median(seconds), len(seconds), includes_host_time=True)


class RoundTimer:
    """Times `run(steps)` a round at a time, and keeps `measurement` up to date."""

    def __init__(
        self, run: Callable[[int], object], device: torch.device, budget_seconds: float, measurement: Measurement
    ) -> None:
        self._run, self._device, self._budget_seconds, self.measurement = run, device, budget_seconds, measurement
        self.steps_run = 0
        self._seconds: list[float] = []  # per step, in each round
        self._spent_seconds = 0.0

    @property
    def wants_more(self) -> bool:
        rounds = len(self._seconds)
        return rounds < MIN_REPEATS or (rounds < MAX_ROUNDS and self._spent_seconds < self._budget_seconds)

    def run_round(self) -> None:
        if not self.steps_run:
            self._estimate = self._time(1)  # not counted, as the allocator may still grow
            return
        steps = max(1, int(self._budget_seconds / MAX_ROUNDS / min([self._estimate, *self._seconds])))
        seconds = self._time(steps)
        self._seconds.append(seconds / steps)
        self._spent_seconds += seconds
        self.measurement.milliseconds["step"] = 1e3 * statistics.median(self._seconds)
        self.measurement.repeats["step"] = self.steps_run - 1

    def _time(self, steps: int) -> float:
        self.steps_run += steps
        return wall_seconds(lambda: self._run(steps), self._device)


def in_turns(timers: Sequence[RoundTimer]) -> Iterator[None]:
    """Gives each timer a round in turn, so that all meet the same load on the host. Yields after each turn of all."""
    active = list(timers)
    while active:
        for timer in tuple(active):
            try:
                timer.run_round()
                done = not timer.wants_more
            except Exception as error:  # whatever went wrong, the others are still wanted
                timer.measurement.fail(error)
                done = True
            if done:
                active.remove(timer)
        yield


def device_time(work: Work, budget_seconds: float) -> Timing:
    """On the current CUDA device and stream.

    A kernel may take a tenth of the time that Python needs to launch it. On an idle GPU the events would time Python.
    """
    flush = torch.empty(FLUSH_BYTES // 4, dtype=torch.int32, device="cuda")
    good: list[float] = []
    late: list[float] = []
    runs, lead_seconds, late_batches = 1, FIRST_LEAD_SECONDS, 0
    while True:
        batch = _run_batch(work, flush, runs, lead_seconds)
        good += batch.queued_ahead
        late += batch.late
        late_batches += not batch.queued_ahead
        median = statistics.median(good or late)
        missing = _repeats(median / 1e3, budget_seconds) - len(good)
        # Work that synchronises, or has more kernels than the queue holds, can never be queued ahead.
        if missing <= 0 or late_batches == MAX_LATE_BATCHES:
            return Timing(median, len(good or late), includes_host_time=not good)
        runs = min(missing, BATCH_RUNS) if batch.queued_ahead else 1
        margin = 1.5 * 2**late_batches
        lead_seconds = min(margin * runs * batch.host_seconds_per_run, MAX_LEAD_SECONDS)


def _repeats(seconds_each: float, budget_seconds: float) -> int:
    return max(MIN_REPEATS, min(MAX_REPEATS, int(budget_seconds / max(seconds_each, 1e-9))))


def _run_batch(work: Work, flush: torch.Tensor, runs: int, lead_seconds: float) -> _Batch:
    events = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in range(runs)]
    was_late = []
    torch_internals.sleep_cycles(int(lead_seconds * _cycles_per_second(flush.device)))
    began = time.perf_counter()
    for start, end in events:
        flush.zero_()
        start.record()
        work()
        end.record()
        was_late.append(start.query())
    batch = _Batch([], [], (time.perf_counter() - began) / runs)
    torch.cuda.synchronize()
    for (start, end), late in zip(events, was_late, strict=True):
        (batch.late if late else batch.queued_ahead).append(start.elapsed_time(end))
    return batch


@functools.cache
def _cycles_per_second(device: torch.device) -> float:
    cycles = 10**7
    torch_internals.sleep_cycles(cycles)  # loads the kernel and wakes the GPU
    return cycles / wall_seconds(lambda: torch_internals.sleep_cycles(cycles), device)
