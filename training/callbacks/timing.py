"""Times training and scoring at their steady pace, and says what the start-up took beyond that."""

import time
from typing import Any, NamedTuple

import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor

from ...ops.torch_internals import pytree
from ..engine.loaders import Batch
from ..tasks.task import Task

_NEW_SHAPES = 4  # past these, changing shapes are part of the work
_WARM_UP_BATCHES = 2  # DDP, for one, rebuilds its buckets in the second


class Pace(NamedTuple):
    samples_per_second: float
    startup_seconds: float


class _Lap(NamedTuple):
    samples: int
    seconds: float
    steady: bool


class Stopwatch:
    """Cuts one rank's work into laps. A shape's first batch builds kernels and graphs, so its lap is not steady."""

    def __init__(self) -> None:
        self._laps: list[_Lap] = []
        self._shapes: set[tuple[torch.Size, ...]] = set()
        self.start()

    @property
    def samples(self) -> int:
        return sum(lap.samples for lap in self._laps)

    @property
    def seconds(self) -> float:
        return sum(lap.seconds for lap in self._laps)

    def start(self) -> None:
        self._samples, self.steady, self._clock = 0, True, time.perf_counter()

    def count(self, batch: Batch) -> None:
        tensors = [leaf for leaf in pytree.tree_leaves(batch) if isinstance(leaf, Tensor)]
        self._samples += len(tensors[0]) if tensors else 0
        if len(self._shapes) < _NEW_SHAPES and (shapes := tuple(each.shape for each in tensors)) not in self._shapes:
            self._shapes.add(shapes)
            self.steady = False

    def end_lap(self, device: torch.device) -> None:
        torch.get_device_module(device).synchronize()
        self._laps.append(_Lap(self._samples, time.perf_counter() - self._clock, self.steady))
        self.start()

    def steady_rate(self) -> float | None:
        """Over the second half of the steady laps: the first may live on batches that were read during start-up."""
        steady = [lap for lap in self._laps if lap.steady]
        late = steady[len(steady) // 2 :]
        return sum(lap.samples for lap in late) / sum(lap.seconds for lap in late) if late else None

    def pace(self, rate: float) -> Pace:
        return Pace(rate, max(0.0, self.seconds - self.samples / rate))


class TrainingTimer(Callback):
    """Waits for the device only around the start-up, and at the steps at which the loss is read anyway."""

    def __init__(self, log_every_n_steps: int) -> None:
        self.stopwatch = Stopwatch()
        self._interval, self._batches = log_every_n_steps, 0

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.stopwatch.start()
        self._step = trainer.global_step

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Batch, batch_idx: int
    ) -> None:
        self._batches += 1
        self.stopwatch.count(batch)
        if self._batches <= _WARM_UP_BATCHES:
            self.stopwatch.steady = False
        logs = trainer.global_step > self._step and trainer.global_step % self._interval == 0
        self._step = trainer.global_step
        # The last batch may be smaller, and so a new shape. It gets a lap of its own.
        ending = batch_idx + 2 >= trainer.num_training_batches or trainer.should_stop
        if logs or ending or not self.stopwatch.steady:
            self.stopwatch.end_lap(pl_module.device)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.stopwatch.start()


class ScoringTimer(Callback):
    """If no batch of the pass was steady, it times the first one again, once the scores are known."""

    def __init__(self) -> None:
        self.pace = Pace(0.0, 0.0)  # of a rank that gets no samples
        self._first: Batch = None

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stopwatch = Stopwatch()

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Batch,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if len(batch) > 0:
            self._first = batch if self._first is None else self._first
            self._stopwatch.count(batch)
            self._stopwatch.end_lap(pl_module.device)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert isinstance(pl_module, Task)
        if self._first is not None:
            self.pace = self._stopwatch.pace(self._stopwatch.steady_rate() or self._rate_again(trainer, pl_module))
        self._first = None

    def _rate_again(self, trainer: Trainer, task: Task) -> float:
        stopwatch = Stopwatch()
        with trainer.precision_plugin.val_step_context():
            task.score_batch(self._first)
        stopwatch.count(self._first)
        stopwatch.end_lap(task.device)
        return stopwatch.samples / stopwatch.seconds
