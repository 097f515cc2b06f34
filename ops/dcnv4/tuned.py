"""The tilings that `widekernel bench --tune` found, in the kernel cache. Nothing is timed here."""

import json
from functools import cache, lru_cache

from ..runtime import cache as disk
from ..runtime import nvrtc
from ..runtime.plan import Card
from ..runtime.sources import with_headers
from . import plans, tilings
from .plans import Task, Tiling

_NAME = "dcnv4-tiling"


@lru_cache(maxsize=4096)
def choose(task: Task, card: Card) -> Tiling | None:
    """What was kept for this task and card, or else what follows from the shape."""
    entry = disk.find(_NAME, _key(task, card))
    if entry is None:
        return tilings.choose(task, card)
    fields = json.loads(entry)
    if fields is None:
        return None
    return Tiling(*fields) if tilings.fits(task, Tiling(*fields), card) else tilings.choose(task, card)


def keep(task: Task, card: Card, tiling: Tiling | None) -> None:
    disk.keep(_NAME, _key(task, card), json.dumps(tiling).encode())
    choose.cache_clear()


def _key(task: Task, card: Card) -> object:
    """Padded and unpadded offsets share an entry."""
    return task.name, task.geometry._replace(columns=0), task.dtype, card, Tiling._fields, _sources(task.name)


@cache
def _sources(name: str) -> dict[str, bytes]:
    """A tiling was checked and timed with these only."""
    return with_headers(plans.source("tiled", name), (plans.KERNELS, nvrtc.INCLUDE))
