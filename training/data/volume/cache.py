"""The folder that keeps what was learnt from each volume, and its preprocessed form.

Entries are JSON and safetensors, so loading one runs no code. Each is named after all that it depends on, and appears
only when whole. There are no locks: whoever misses an entry, or finds it damaged, makes it.
"""

import hashlib
import os
import random
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import torch
from tqdm import tqdm

from ....media.files.publishing import published
from ....models.memory import free_bytes
from ....ops.runtime import cache
from ...engine.ranks import is_first_rank
from .layouts import Case

Item = TypeVar("Item")
Result = TypeVar("Result")

_VERSION = 1  # raise it when the same files would give other entries
_ABANDONED_AFTER_SECONDS = 3600
_MOST_THREADS = 16
_BYTES_PER_VALUE = 20  # at the peak of reading and preprocessing a volume


def cache_root(cache_dir: str | None) -> Path:
    return Path(cache_dir) if cache_dir else cache.folder() / "volumes"


class VolumeCache:
    """A folder for each data set, so that it can be removed alone."""

    def __init__(self, cache_dir: str | None, root: Path) -> None:
        root = root.resolve()
        self.folder = make_folder(cache_root(cache_dir) / f"{root.name[:40]}-{_digest(root)[:8]}")
        for partial in self.folder.glob(".*.partial"):
            with suppress(OSError):
                if time.time() - partial.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                    partial.unlink()

    def entry(self, case: Case, suffix: str, settings: object = None) -> Path:
        files = [(path.resolve(), (found := path.stat()).st_size, found.st_mtime_ns) for path in case.images]
        labels = case.labels.resolve(), (found := case.labels.stat()).st_size, found.st_mtime_ns
        return self.folder / f"{_digest((_VERSION, files, labels, settings))}{suffix}"


def make_folder(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OSError(f"cannot make the cache {folder} ({error.strerror}); name another with data.cache_dir") from error
    return folder


def store(entry: Path, content: bytes) -> None:
    try:
        with published(entry, overwrite=True) as partial:
            partial.write_bytes(content)
    except OSError as error:
        raise OSError(f"{error}; name another place for the cache with data.cache_dir") from error


def for_each(work: Callable[[Item], Result], items: Sequence[Item], values: int, verb: str, show: bool) -> list[Result]:
    """On as many threads as there is memory for volumes of this many values.

    Each process takes its own order, so that ranks mostly find each other's entries instead of making them again.
    """
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("SLURM_STEP_NUM_TASKS") or 1)
    fitting = free_bytes(torch.device("cpu")) // (2 * _BYTES_PER_VALUE * max(values, 1))
    threads = max(1, min(min(os.cpu_count() or 1, fitting) // ranks, _MOST_THREADS))
    order = random.Random().sample(range(len(items)), len(items))
    pool = ThreadPoolExecutor(threads)
    try:
        results = pool.map(lambda index: work(items[index]), order)
        hidden = None if show and is_first_rank() else True
        bar = tqdm(results, verb, len(items), leave=False, unit="volume", disable=hidden, delay=1)
        done = dict(zip(order, bar, strict=True))
    finally:
        pool.shutdown(cancel_futures=True)  # after Ctrl-C
    return [done[index] for index in range(len(items))]


def _digest(ingredients: object) -> str:
    return hashlib.sha256(repr(ingredients).encode()).hexdigest()[:32]
