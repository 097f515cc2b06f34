"""Batches any task's map-style data sets: their order, each rank's shard, seeding, and resuming within an epoch."""

import itertools
import logging
import math
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from lightning import LightningDataModule
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader, Dataset, default_collate

from ...errors import InputError
from ...media.terminal import printable
from ...ops import torch_internals
from ..config.schema import LoaderConfig, TrainerConfig, require
from ..errors import USER_ERRORS
from .seeding import seed_batch, seed_host
from .stopping import shield_worker, signals_held

logger = logging.getLogger(__name__)

PRELOAD_LIMIT = 8 * 2**30  # bytes
_SPARE_CORES = 2  # for the thread that feeds the GPU and the one that pins batches
_FEW_WORKERS, _MOST_WORKERS = 2, 16

Batch = Any  # tensors in a list, a tuple or a dict, with the samples along their first axis
Draws = np.ndarray  # one row for each sample of a batch: its index and its seed


class Samples(Protocol):
    """A data set. `__getitem__` may draw from the global generators of Python, NumPy and PyTorch.

    It may also have:
        name: A method that gives a sample's file, from its index.
        needs_workers: False if a sample costs nothing to read, so that no workers are started for it.

    Training samples may also have:
        weights: How often each is drawn, relative to the others. An epoch then repeats some and omits others.
        period: The number of samples after which they repeat. Training preloads those.
        finish: A method that completes each batch once it is on the device.
    """

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


class UnreadableSample(InputError):
    """A data set raises this, with the file's name, for a sample that the run can skip."""


class BatchLimits(NamedTuple):
    """Lightning's arguments that shorten a pass: each a number of batches, or a fraction."""

    train: float = 1.0
    validation: float = 1.0
    repeat: bool = False  # the first epoch's batches

    @classmethod
    def of(cls, config: TrainerConfig) -> "BatchLimits":
        def limit(key: str) -> Any:
            value = config.extra.get(key)
            valid = value is None or (isinstance(value, int | float) and value >= 0 and (value <= 1 or value % 1 == 0))
            require(valid, f"trainer.{key}", "a number of batches, or a fraction", value)
            return value

        require(limit("limit_train_batches") != 0, "trainer.limit_train_batches", "positive", 0)
        if both := limit("overfit_batches") or limit("fast_dev_run"):
            return cls(both, both, repeat=True)
        return cls(limit("limit_train_batches") or 1.0, limit("limit_val_batches") or 1.0)


def limited(batches: int, limit: float) -> int:
    return max(1, int(batches * limit)) if isinstance(limit, float) and limit <= 1 else min(batches, int(limit))


def training_batch_count(samples: int, batch_size: int, ranks: int) -> int:
    """BatchNorm cannot train on one value per channel, so a last batch that leaves a rank one sample is dropped."""
    whole, rest = divmod(samples, batch_size * ranks)
    return max(1, whole + (rest >= 2 * ranks))


def training_draws(
    samples: int, batch_size: int, seed: int, epoch: int, rank: int, ranks: int, weights: np.ndarray | None = None
) -> list[Draws]:
    """One rank's batches. Together the ranks see what one would see at their combined batch size."""
    generator = np.random.default_rng([seed, epoch])
    order = (
        generator.permutation(samples)
        if weights is None
        else generator.choice(samples, samples, p=weights / weights.sum())
    )
    order = np.resize(order, max(samples, 2 * ranks))  # tiny data is drawn again
    draws = np.stack([order, generator.integers(2**32, size=len(order))], axis=1)
    size = batch_size * ranks
    count = training_batch_count(samples, batch_size, ranks)
    return [draws[start + rank : start + size : ranks] for start in range(0, count * size, size)]


def ordered_draws(samples: int, batch_size: int, rank: int = 0, ranks: int = 1) -> list[Draws]:
    """Every sample once, over all ranks. A rank with none gets an empty batch, so that it joins the collectives."""
    draws = np.arange(rank, max(samples, rank), ranks)[:, None].repeat(2, axis=1)
    return [draws[start : start + batch_size] for start in range(0, max(len(draws), 1), batch_size)]


def automatic_workers(device: torch.device, local_ranks: int) -> int:
    """A model on the CPU needs the cores itself. A launcher may have bound each rank to its own cores already."""
    if device.type == "cpu":
        return _FEW_WORKERS
    cores = (os.cpu_count() or 1) // local_ranks
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    return min(max(cores - _SPARE_CORES, _FEW_WORKERS), _MOST_WORKERS)


class _BatchReader(Dataset[Any]):
    """Runs in the workers. Returns a batch, the indices drawn for it, and why any samples are not in it."""

    def __init__(self, samples: Samples, replace_unreadable: bool) -> None:
        self.samples = samples
        self.replace_unreadable = replace_unreadable

    def __getitem__(self, draws: Draws) -> tuple[Batch, list[int], list[str]] | Exception:
        unreadable: list[str] = []
        try:
            read = [(index, each) for index, seed in draws.tolist() for each in self._read(index, seed, unreadable)]
        except USER_ERRORS as error:  # raised in a worker, its message would gain a traceback
            return error
        return default_collate([each for _, each in read]) if read else [], [index for index, _ in read], unreadable

    def _read(self, index: int, seed: int, unreadable: list[str]) -> list[Any]:
        count = len(self.samples)
        for candidate in itertools.chain([index], ((seed + offset) % count for offset in range(count))):
            seed_host(seed)
            try:
                return [self.samples[candidate]]
            except UnreadableSample as error:
                unreadable.append(str(error))
                if not self.replace_unreadable:
                    return []
        raise InputError(f"none of the {count} training samples can be read; the first: {unreadable[0]}")


def _identity(batch: Any) -> Any:
    return batch


class _Pass:
    """Lightning calls `iter` twice an epoch. On a generator, the unused call starts no workers."""

    def __init__(self, length: int, batches: Callable[[], Iterator[Batch]]) -> None:
        self.length = length
        self.batches = batches

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Batch]:
        return self.batches()


class Loaders(LightningDataModule):
    """Training batches depend only on the seed and their place in the run, whatever the number of workers.

    Args:
        preload: Read each training sample once and keep them all on the device.
    """

    def __init__(
        self,
        train: Samples | None,
        validation: Samples,
        config: LoaderConfig,
        seed: int = 0,
        preload: bool = False,
        limits: BatchLimits | None = None,
    ) -> None:
        super().__init__()
        for split, samples in (("training", train), ("validation", validation)):
            if samples is not None and len(samples) == 0:
                raise InputError(f"data={config.name} has no {split} samples")
        if preload and train is not None:
            _check_preload_size(train)
        self.train_set = train
        self.validation_set = validation
        self.config = config
        self.seed = seed
        self.limits = limits or BatchLimits()
        self.period: int | None = getattr(train, "period", None)
        self.preload = preload or self.period is not None
        self.epoch, self.batch = 0, 0  # of the next training batch
        self.validation_indices: list[int] = []  # of the latest validation batch
        self.unreadable: set[str] = set()
        self._loaders: dict[bool, DataLoader] = {}
        self._preloaded: Batch = None

    @property
    def batches_per_epoch(self) -> int:
        assert self.trainer is not None and self.train_set is not None
        batches = training_batch_count(len(self.train_set), self.config.batch_size, self.trainer.world_size)
        return limited(batches, self.limits.train)

    @property
    def validation_samples(self) -> int:
        """How many of them are scored, over all ranks."""
        assert self.trainer is not None
        samples, size = len(self.validation_set), self.config.validation_batch_size * self.trainer.world_size
        return min(samples, size * limited(math.ceil(samples / size), self.limits.validation))

    def train_dataloader(self) -> _Pass:
        """What is left of the current epoch."""
        return _Pass(self.batches_per_epoch - self.batch, self._training_batches)

    def val_dataloader(self) -> _Pass:
        assert self.trainer is not None
        shard = self.trainer.global_rank, self.trainer.world_size
        plan = ordered_draws(self.validation_samples, self.config.validation_batch_size, *shard)
        return _Pass(len(plan), lambda: self._read(plan, training=False))

    def more_training_batches(self, count: int) -> Iterator[Batch]:
        """Up to an epoch of them, ready for the model. Workers of their own leave the run's place as it is."""
        assert self.trainer is not None
        other = Loaders(self.train_set, self.validation_set, self.config, self.seed + 1, limits=self.limits)
        other.trainer, other.epoch, other.unreadable = self.trainer, self.epoch, self.unreadable
        finish = getattr(self.train_set, "finish", _identity)
        try:
            for batch in itertools.islice(other.train_dataloader(), count):
                batch = self.transfer_batch_to_device(batch, self.trainer.strategy.root_device, 0)
                yield self.trainer.precision_plugin.convert_input(finish(batch))
        finally:
            other.teardown("")

    def on_after_batch_transfer(self, batch: Batch, dataloader_idx: int) -> Batch:
        assert self.trainer is not None
        if self.trainer.training and (finish := getattr(self.train_set, "finish", None)):
            return self.trainer.precision_plugin.convert_input(finish(batch))  # for precisions such as bf16-true
        return batch

    def teardown(self, stage: str) -> None:
        for loader in self._loaders.values():
            CombinedLoader(loader).reset()  # ends the workers, for which the garbage collector would wait seconds
        self._loaders.clear()
        self._preloaded = None

    def on_exception(self, exception: BaseException) -> None:
        self.teardown("")

    def note_unreadable(self, messages: list[str]) -> None:
        for message in messages:
            if message not in self.unreadable:
                self.unreadable.add(message)
                logger.warning("left out %s", printable(message))

    def _training_batches(self) -> Iterator[Batch]:
        assert self.trainer is not None and self.train_set is not None
        rank, device = self.trainer.global_rank, self.trainer.strategy.root_device
        samples, weights = len(self.train_set), getattr(self.train_set, "weights", None)
        epoch, ranks = 0 if self.limits.repeat else self.epoch, self.trainer.world_size
        plan = training_draws(samples, self.config.batch_size, self.seed, epoch, rank, ranks, weights)
        plan = plan[: self.batches_per_epoch]
        rest = plan[self.batch :]
        batches = self._pick(rest, device) if self.preload else self._read(rest, training=True)
        for _, batch in zip(rest, batches, strict=True):
            seed_batch(self.seed, self.epoch, self.batch, rank, device)
            self.epoch, self.batch = divmod(self.epoch * len(plan) + self.batch + 1, len(plan))
            yield batch

    def _read(self, plan: list[Draws], training: bool) -> Iterator[Batch]:
        assert self.trainer is not None
        if training not in self._loaders:
            samples = self.train_set if training else self.validation_set
            assert samples is not None
            device, workers = self.trainer.strategy.root_device, self.config.num_workers
            if not getattr(samples, "needs_workers", True):
                workers = 0
            elif workers == -1:
                # A resumed run's first plan is only the rest of an epoch.
                batches = self.batches_per_epoch if training else len(plan)
                workers = min(automatic_workers(device, self.trainer.num_devices), batches)
                logger.debug("%d loader workers for %s", workers, "training" if training else "validation")
            self._loaders[training] = DataLoader(
                _BatchReader(samples, replace_unreadable=training),
                batch_size=None,
                sampler=[],
                collate_fn=_identity,
                num_workers=workers,
                worker_init_fn=shield_worker,
                persistent_workers=workers > 0,
                pin_memory=device.type == "cuda" and not (training and self.preload),
            )
        loader: Any = self._loaders[training]
        loader.sampler[:] = plan
        with signals_held():
            results = iter(loader)
        for result in results:
            if isinstance(result, Exception):
                raise result
            batch, indices, unreadable = result
            if not training:
                self.validation_indices = indices
            self.note_unreadable(unreadable)
            yield batch

    def _pick(self, plan: list[Draws], device: torch.device) -> Iterator[Batch]:
        assert self.train_set is not None
        count, tree_map = self.period or len(self.train_set), torch_internals.pytree.tree_map
        if self._preloaded is None:
            everything = self._read(ordered_draws(count, self.config.batch_size), training=True)
            # Copies, since each tensor from a worker holds a file descriptor.
            batches = [tree_map(lambda part: part.to(device, copy=True), batch) for batch in everything]
            self._preloaded = tree_map(lambda *parts: torch.cat(parts), *batches)
            self._loaders.pop(True)
        indices = torch.from_numpy(np.concatenate(plan)[:, 0] % count).to(device)
        for chosen in indices.split([len(draws) for draws in plan]):
            yield tree_map(lambda part, chosen=chosen: part[chosen], self._preloaded)


def _check_preload_size(samples: Samples) -> None:
    first = _BatchReader(samples, replace_unreadable=True)[ordered_draws(1, 1)[0]]
    if isinstance(first, Exception):
        raise first
    count = getattr(samples, "period", None) or len(samples)
    size = count * sum(part.nbytes for part in torch_internals.pytree.tree_leaves(first[0]))
    if size > PRELOAD_LIMIT:
        raise InputError(
            f"augmentation.preload=true would keep {size / 2**30:.1f} GiB on the device, "
            f"and the limit is {PRELOAD_LIMIT // 2**30} GiB"
        )
