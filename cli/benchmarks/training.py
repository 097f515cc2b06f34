"""Checks and times the loop in which a user trains a model, under each setup."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, nullcontext
from typing import NamedTuple

import torch
from torch import nn

from ... import ops
from ...errors import UnavailableError
from ...models.deploy.outputs import main_output
from ...ops.runtime import cache, graphs
from . import timing
from .cells import Cell, Measurement
from .setups import CapturedStep, Setup, blocks, compiling_every_version, one_rank, release_gpu_memory
from .workload import Outputs, Reference, Workload, autocast, criterion

MAX_STEPS_TO_REPLAY = 8

METHOD = (
    "A training step clears the gradients, runs the model and a cross-entropy under autocast, and calls backward. "
    "There is no optimizer. Ours is `ops.accelerate(model)`, with `graph=True` for a CUDA graph. On the backend "
    "`torch` the model is as timm builds it, and its graph is one capture of the whole step. `torch.compile` is "
    "applied to each block. DDP has one rank and default settings. With a graph, every timed step must be a replay. "
    "Peak memory is what PyTorch reserved for that model alone, from its creation through warm-up and capture. "
    f"{timing.ROUNDS_METHOD} All steps without a graph take turns in the same rounds."
)


class Case(NamedTuple):
    workload: Workload
    setup: Setup
    name: str | None = None  # the setup's, if it has one


class _Loop:
    """One model under one setup. With no optimizer, every step computes the same."""

    def __init__(self, case: Case, device: torch.device) -> None:
        self.workload, self.setup, self.device = case.workload, case.setup, device
        self.images, self.labels = self.workload.batch(device)
        self.model = self.network = self.workload.in_layout(self.workload.create_model(device))
        is_stock = self.setup.backend == "torch"
        if not is_stock:
            ops.accelerate(self.model, graph=self.setup.graph)
        if self.setup.compile:
            for block in list(blocks(self.model)) or [self.model]:
                block.compile(dynamic=False)
        if self.setup.ddp:
            self.network = nn.parallel.DistributedDataParallel(self.model, [device] if device.type == "cuda" else None)
        self.parameters = list(self.model.parameters())
        self.captured = CapturedStep(self._step) if is_stock and self.setup.graph and device.type == "cuda" else None

    def _step(self) -> Outputs:
        self.zero_grad()
        with autocast(self.device, self.workload.dtype):
            logits = main_output(self.network(self.images))
            loss = criterion(logits, self.labels)
        loss.backward()
        return Outputs(logits.detach(), loss.detach())

    def zero_grad(self) -> None:
        for parameter in self.parameters:  # as an optimizer does it; the model's own zero_grad walks every module
            parameter.grad = None

    def replays(self) -> int:
        return self.captured.replays if self.captured else graphs.replay_count(self.model)

    def run(self, steps: int = 1) -> None:
        step = self.captured or self._step
        with ops.use_backend(self.setup.backend):
            for _ in range(steps):
                self.outputs = step()

    def start(self, measurement: Measurement) -> None:
        """Runs the steps that compile and capture."""
        cached = len(cache.entry_sizes())
        # To record it would compile another program than the one that is timed.
        with nullcontext(set[str]()) if self.setup.compile else ops.record_backends() as ran:
            seconds = measurement.first_step_seconds = timing.wall_seconds(self.run, self.device)
        measurement.ran = sorted(ran)
        self.with_gradients = [parameter for parameter in self.parameters if parameter.grad is not None]
        if self.setup.graph:
            steps = 1
            while not self.replays():
                if steps == MAX_STEPS_TO_REPLAY:
                    hint = "" if self.device.type == "cuda" else "; that needs a GPU"
                    raise UnavailableError(f"no CUDA graph was replayed in {steps} steps{hint}")
                seconds, steps = seconds + timing.wall_seconds(self.run, self.device), steps + 1
            measurement.first_replay_seconds = seconds
        measurement.kernels_built = len(cache.entry_sizes()) - cached
        self.run()  # a second step, or replay, can need more memory than the first

    def check_gradients(self) -> None:
        gradients = [parameter.grad for parameter in self.with_gradients if parameter.grad is not None]
        if missing := len(self.with_gradients) - len(gradients):
            raise UnavailableError(f"{missing} parameters that got a gradient in the first step no longer get one")
        if not torch.stack([gradient.isfinite().all() for gradient in gradients]).all():
            raise FloatingPointError("a gradient is not finite")

    def move(self, device: torch.device) -> None:
        self.zero_grad()
        self.model.to(device)
        self.images, self.labels = self.images.to(device), self.labels.to(device)
        self.outputs = Outputs(*(tensor.to(device) for tensor in self.outputs))


class Training:
    """The training cells of one run."""

    def __init__(self, device: torch.device, budget_seconds: float) -> None:
        self.device, self.budget_seconds = device, budget_seconds
        self._references: dict[Workload, Reference] = {}

    def measure_graph(self, case: Case) -> Iterator[Cell]:
        """Alone, as a graph holds its memory, and as its time depends little on the host."""
        cell, measurement = _new_cell(case)
        with measurement.recording_failure():
            self._check(case, self._time_graph(case, measurement), measurement)
        yield cell

    def _time_graph(self, case: Case, measurement: Measurement) -> Outputs:
        with ExitStack() as stack:
            if case.setup.ddp:
                stack.enter_context(one_rank(self.device))
            if case.setup.compile:
                stack.enter_context(compiling_every_version())
            loop = self._start(case, measurement)
            before = loop.replays()
            timer = timing.RoundTimer(loop.run, self.device, self.budget_seconds, measurement)
            for _ in timing.in_turns([timer]):
                pass
            if not measurement.failure:
                if (replays := loop.replays() - before) != timer.steps_run:
                    raise UnavailableError(f"only {replays} of {timer.steps_run} timed steps replayed a CUDA graph")
                loop.check_gradients()
            return loop.outputs

    def measure_in_turns(self, cases: Sequence[Case]) -> Iterator[Cell]:
        """Steps that wait for the host follow its load, so only times from the same moments can be compared."""
        cells, loops = [], []
        with compiling_every_version() if any(case.setup.compile for case in cases) else nullcontext():
            for case in cases:
                cell, measurement = _new_cell(case)
                cells.append(cell)
                with measurement.recording_failure():
                    loops.append((self._start_and_park(case, measurement), measurement))
                    self._check(case, loops[-1][0].outputs, measurement)
                yield cell
            timers = []
            for loop, measurement in loops:
                with measurement.recording_failure():
                    loop.move(self.device)
                    timers.append(timing.RoundTimer(loop.run, self.device, self.budget_seconds, measurement))
            for _ in timing.in_turns(timers):
                yield cells[-1]

    def _start_and_park(self, case: Case, measurement: Measurement) -> _Loop:
        loop = self._start(case, measurement)
        loop.check_gradients()
        loop.move(torch.device("cpu"))  # so that the next model's memory is measured alone
        return loop

    def _start(self, case: Case, measurement: Measurement) -> _Loop:
        on_gpu = self.device.type == "cuda"
        release_gpu_memory(self.device)
        if on_gpu:
            torch.cuda.reset_peak_memory_stats(self.device)
            held_by_others = torch.cuda.memory_reserved(self.device)
        loop = _Loop(case, self.device)
        loop.start(measurement)
        if on_gpu:
            measurement.peak_bytes = torch.cuda.max_memory_reserved(self.device) - held_by_others
        return loop

    def _check(self, case: Case, outputs: Outputs, measurement: Measurement) -> None:
        """After the first step, for which the reference would warm things up."""
        work = case.workload._replace(layout="contiguous")
        if work not in self._references:
            self._references[work] = Reference(work.create_model(self.device), *work.batch(self.device), work.dtype)
        self._references[work].judge(outputs, measurement)


def _new_cell(case: Case) -> tuple[Cell, Measurement]:
    settings, measurement = case.workload.settings | ({"setup": case.name} if case.name else {}), Measurement()
    return Cell(case.workload.model, settings, {case.setup.backend: measurement}), measurement
