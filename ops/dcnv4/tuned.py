"""The tilings that `widekernel bench --tune` found, in the kernel cache. Nothing is timed here."""

import json
from functools import cache

from ..runtime import cache as disk
from ..runtime import nvrtc
from ..runtime.plan import GpuProperties
from ..runtime.sources import with_headers
from . import plans, tilings
from .plans import Task, Tiling

_NAME = "dcnv4-tiling"


def choose(task: Task, properties: GpuProperties) -> Tiling | None:
    """What was kept for this task and GPU, or else what follows from the shape."""
    entry = disk.find(_NAME, _key(task, properties))
    if entry is None:
        return tilings.choose(task, properties)
    fields = json.loads(entry)
    if fields is None:
        return None
    return Tiling(*fields) if tilings.fits(task, Tiling(*fields), properties) else tilings.choose(task, properties)


def keep(task: Task, properties: GpuProperties, tiling: Tiling | None) -> None:
    disk.keep(_NAME, _key(task, properties), json.dumps(tiling).encode())


def _key(task: Task, properties: GpuProperties) -> object:
    """Padded and unpadded offsets share an entry."""
    return task.name, task.geometry._replace(columns=0), task.dtype, properties, Tiling._fields, _sources(task.name)


@cache
def _sources(name: str) -> dict[str, bytes]:
    """A tiling was checked and timed with these only."""
    return with_headers(plans.source("tiled", name), (plans.KERNELS, nvrtc.INCLUDE))
