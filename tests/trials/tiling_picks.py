"""Picks a few of a banded kernel's candidate tilings, which together take every path that any of them takes."""

import functools
import random
from typing import NamedTuple

from widekernel.ops.depthwise.plans import choice, cores, tilings


class Pick(NamedTuple):
    plan: choice.Plan
    paths: frozenset[str]


@functools.cache
def picks(name, geometry, dtype, properties):
    geometry = geometry.as_volume()
    if name == "input_gradient":
        geometry = choice.backwards(geometry)
    fit = cores.weight_gradient_core if name == "weight_gradient" else cores.forward_core
    candidates = [
        (patches, _paths(patches)) for patches in tilings.candidates(geometry, dtype, fit(geometry), properties)
    ]
    assert candidates, f"no tiling of {geometry} fits {properties}"
    random.Random(f"{name} {geometry}").shuffle(candidates)

    picked, missing = [], set().union(*(paths for _, paths in candidates))
    while missing:
        patches, paths = max(candidates, key=lambda candidate: len(candidate[1] & missing))
        launch = patches.weight_gradient() if name == "weight_gradient" else patches.forward(name == "input_gradient")
        picked.append(Pick(choice.Plan(launch, transposes=False), paths))
        missing -= paths
    return picked


def _paths(patches):
    geometry, core, tiling = patches.geometry, patches.core, patches.tiling
    frame_patches, row_patches, column_patches = patches.per_axis
    several_turns = patches.count > tiling.splits
    pixel_pairs = patches.in_units * core.rows * 4 * core.in_tiles * tiling.channels // 8
    whole_vectors = geometry.channels_last and patches.vector(geometry.size) == 8
    taken = {
        # A thread holds four or six pairs.
        "staged in place": whole_vectors and pixel_pairs <= 4 * 32 * tiling.warps and several_turns,
        "too large to stage in place": whole_vectors and pixel_pairs > 6 * 32 * tiling.warps,
        "one turn": not several_turns,
        "several turns": several_turns and not tiling.lookahead,
        "several turns with lookahead": several_turns and tiling.lookahead,
        # The weight gradient empties its registers every 16 turns.
        "many turns of one task": patches.count > 16 * tiling.splits and patches.tasks <= tiling.warps,
        "rounds": tiling.rounds > 1,
        "rounds of several turns": tiling.rounds > 1 and several_turns,
        "one split": tiling.splits == 1,
        "splits": tiling.splits > 1,
        "uneven splits": patches.count % tiling.splits,
        "slices": tiling.slices > 1,
        "movers": tiling.movers and several_turns,
        "several tasks per warp": patches.tasks > tiling.warps,
        "idle warps": patches.tasks < tiling.warps,
        "several items": patches.items > 1,
        "halo": core.halo and column_patches > 1,
        "whole rows": not core.halo,
        "row patches": row_patches > 1,
        "frame patches": frame_patches > 1,
        "several frames per patch": tiling.frames > 1,
        "channel tail": geometry.channels % tiling.channels,
        "batch tail": geometry.batch % tiling.images,
        # An odd count of shifts could run on into the next channel's table.
        f"several channels of {'odd' if geometry.kernel[1] % 2 else 'even'} height": tiling.channels > 1,
        f"input vectors of {patches.vector(geometry.size)} x {patches.dtype.itemsize} bytes": True,
        f"output vectors of {patches.vector(geometry.out_size)} x {patches.dtype.itemsize} bytes": True,
    }
    return frozenset(path for path, is_taken in taken.items() if is_taken)
