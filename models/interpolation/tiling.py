"""Runs a frame interpolator on overlapping tiles, so that its memory follows the tile and not the frame.

A model states its `reach`, the pixels that a result depends on in each direction, and the `tile_multiple` at which
tiles may start. Whatever it derives from the whole frame is computed once and handed to every tile.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

MOTION_STRIDE = 8  # pixels to an entry of `coarse_motion`


class Tiling(NamedTuple):
    """One pair of frames, ready to be made in tiles."""

    margin: int
    multiple: int
    run: Callable[[slice, slice], Tensor]  # the model on these rows and columns
    like: Tensor

    def side_for(self, pixels: int) -> int:
        """The largest side whose tiles, with their margins, have at most so many pixels; else the smallest side."""
        shorter = min(self.like.shape[2:])
        outer = max(math.isqrt(pixels), pixels // shorter if pixels >= shorter**2 else 0)
        return max(outer - 2 * self.margin, self.multiple) // self.multiple * self.multiple

    def make(self, side: int) -> Tensor:
        """Each tile gives at most `side` by `side` pixels of the result, rounded up to the model's multiple."""
        result = torch.empty_like(self.like)
        for rows in self._spans(result.shape[2], side):
            for columns in self._spans(result.shape[3], side):
                tile = self.run(rows.seen, columns.seen)
                result[..., rows.given, columns.given] = tile[..., rows.inside, columns.inside]
        return result

    def _spans(self, length: int, side: int) -> list["_Span"]:
        side = _round_up(side, self.multiple)
        spans, start = [], 0
        while start < length:
            # At the frame's edges a tile needs no margin, and gives those pixels too.
            low = max(start - self.margin, 0)
            high = min(low + side + 2 * self.margin, length)
            stop = length if high == length else high - self.margin
            spans.append(_Span(slice(low, high), slice(start, stop), slice(start - low, stop - low)))
            start = stop
        return spans


class _Span(NamedTuple):
    seen: slice  # of the frame, by the model
    given: slice  # of the frame, to the result
    inside: slice  # the same pixels, of the tile


def prepare(model: Any, first: Tensor, second: Tensor, **arguments: float) -> Tiling:
    reach = model.reach
    if hasattr(model, "coarse_motion"):
        motion = model.coarse_motion(first, second, **arguments)
        reach += math.ceil(motion.abs().nan_to_num(0, 0, 0).max())

        def context(rows: slice, columns: slice) -> dict[str, Any]:
            return {"motion": motion[..., _coarse(rows), _coarse(columns)]}
    else:
        context = model.tile_context(first, second)

    def run(rows: slice, columns: slice) -> Tensor:
        return model(first[..., rows, columns], second[..., rows, columns], **arguments, **context(rows, columns))

    return Tiling(_round_up(reach, model.tile_multiple), model.tile_multiple, run, first)


def _coarse(pixels: slice) -> slice:
    return slice(pixels.start // MOTION_STRIDE, math.ceil(pixels.stop / MOTION_STRIDE))


def _round_up(length: int, multiple: int) -> int:
    return -(-length // multiple) * multiple
