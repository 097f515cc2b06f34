"""Which tilings suit a pass of DCNv4, and which of them its shape speaks for. Nothing is timed."""

from functools import lru_cache
from itertools import product
from math import ceil, prod

import torch

from ..runtime.plan import Card, ceil_div
from . import plans
from .geometry import Geometry
from .plans import Task, Tiling

_MOST_POINTS = 64
_MOST_FP32_TERMS = 8192  # points in a tile, beyond which 32-bit fixed point could miss the accuracy of fp32
_SEARCHED = 12  # tile sizes for each reach and depth


@lru_cache(maxsize=4096)
def choose(task: Task, card: Card) -> Tiling | None:
    """None stands for the direct kernel."""
    ranked = _ranked(task, card, _usual_units(task), _usual_reach(task.geometry))
    return ranked[0] if ranked else None


def candidates(task: Task, card: Card) -> list[Tiling | None]:
    """What is worth timing, starting with what `choose` gives."""
    usual = _usual_reach(task.geometry)
    depths = sorted({_units(task, most) for most in (2, 3, 4)})
    settings = product(depths, (usual // 2, usual, 3 * usual // 2, 2 * usual, 3 * usual))
    found = (tiling for units, reach in settings for tiling in _ranked(task, card, units, reach)[:_SEARCHED])
    return list(dict.fromkeys([choose(task, card), *found, None]))


def fits(task: Task, tiling: Tiling, card: Card) -> bool:
    geometry = task.geometry
    if task.dtype == torch.float64 or geometry.points > _MOST_POINTS or tiling.threads > 320:
        return False
    if task.name != "value_gradient":
        suits = task.vector * task.dtype.itemsize >= 8
    else:
        few_terms = task.dtype.itemsize == 2 or tiling.height * tiling.width * geometry.points <= _MOST_FP32_TERMS
        suits = few_terms and geometry.group_channels % 4 == 0
    return suits and plans.shared_bytes(task, tiling) <= card.shared_bytes and plans.blocks(task, tiling) < 2**31


def _usual_reach(geometry: Geometry) -> int:
    return max(4, ceil(2 * abs(geometry.offset_scale)))


def _units(task: Task, most: int) -> int:
    """Spreads a group's channels evenly over the fewest parts of at most `most` units."""
    total = ceil_div(task.geometry.group_channels, task.unit)
    return ceil_div(total, ceil_div(total, most))


def _usual_units(task: Task) -> int:
    return _units(task, 4)


def _ranked(task: Task, card: Card, units: int, reach: int) -> list[Tiling]:
    heights, widths = (
        {ceil_div(size, ceil_div(size, most)) for most in range(1, 65)} for size in task.geometry.out_size
    )
    tilings = (Tiling(height, width, units, reach) for height, width in product(sorted(heights), sorted(widths)))
    return sorted((t for t in tilings if fits(task, t, card)), key=lambda tiling: _cycles(task, tiling, card))


def _cycles(task: Task, tiling: Tiling, card: Card) -> float:
    return plans.blocks(task, tiling) * (tiling.threads * 20 + prod(plans.window(task.geometry, tiling)))
