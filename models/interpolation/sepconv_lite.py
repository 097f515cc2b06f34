"""SepConv Lite: aligns the two frames along their estimated motion, then filters and blends them.

The alignment takes care of distance, so the per-pixel filters can be short. They sum to one and start as the identity:
an untrained network is a plain blend, and a trained one cannot shift the colour of a flat area.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...errors import InputError
from ...ops import sepconv
from .frames import check_frames, pad_to_multiple
from .motion import CELL, MotionEstimator, Residual, enlarge, for_layer, halve, offsets_to_frames, warp, zeroed

_TAPS = 7
_MOTION_WIDTH, _FRAME_WIDTH = 96, 48


class Estimate(NamedTuple):
    frame: Tensor
    motions: list[Tensor]  # in cells of 2, 4, 8, ... pixels


class SepConvLite(nn.Module):
    """Whatever the dtype of the weights, frames are moved and filtered in float32 or better."""

    any_time = True
    tile_multiple = 2 * CELL
    reach = 128  # pixels, beyond the motion itself, that the finest scale and the filters can see

    def __init__(self) -> None:
        super().__init__()
        self.motion = MotionEstimator(_MOTION_WIDTH)
        # All of these work at half the frame's size.
        self.context = nn.ConvTranspose2d(_MOTION_WIDTH, _FRAME_WIDTH, 2, stride=2, bias=False)
        self.rough_view = nn.Conv2d(8, _FRAME_WIDTH, 4, stride=2, padding=1)
        self.aligner = Residual(_FRAME_WIDTH)
        self.offsets = zeroed(nn.Conv2d(_FRAME_WIDTH, 4, 3, padding=1, bias=False))
        self.aligned_view = nn.Conv2d(8, _FRAME_WIDTH, 4, stride=2, padding=1)
        self.composer = nn.Sequential(Residual(_FRAME_WIDTH, dilation=2), Residual(_FRAME_WIDTH))
        # For each of 2x2 pixels and both frames: a vertical filter, a horizontal one, and a vote in the blend.
        self.filters = zeroed(nn.Conv2d(_FRAME_WIDTH, 4 * 2 * (2 * _TAPS + 1), 1, bias=False))
        self.to(memory_format=torch.channels_last)

    def forward(
        self, first: Tensor, second: Tensor, time: float | Tensor = 0.5, motion: Tensor | None = None
    ) -> Tensor:
        """The frame at `time`, between 0 (`first`) and 1 (`second`). A tensor gives each sample its own time.

        For a tile of larger frames, `motion` is the same tile of their `coarse_motion`.
        """
        return self.estimate(first, second, time, motion).frame

    def coarse_motion(self, first: Tensor, second: Tensor, time: float | Tensor = 0.5) -> Tensor:
        """Steps right and down from `first` to `second`, in pixels, for blocks of 8x8."""
        pairs, times = _prepare(first, second, time)
        return self.motion(halve(pairs), times)[0] * self.tile_multiple

    def estimate(
        self, first: Tensor, second: Tensor, time: float | Tensor = 0.5, motion: Tensor | None = None
    ) -> Estimate:
        """As `forward`, with the motions that training can supervise."""
        pairs, times = _prepare(first, second, time)
        coarse = self.motion(halve(pairs), times) if motion is None else [motion / self.tile_multiple]
        fine, hidden = self.motion.refine(pairs, times, coarse[0])

        offsets = offsets_to_frames(enlarge(fine * 2, 2), times)
        _, view = _align(pairs, offsets, times, "bilinear")
        hidden = self.context(hidden) + self.rough_view(for_layer(view, self.rough_view))
        hidden = self.aligner(F.leaky_relu(hidden, 0.1))
        offsets = offsets + self.offsets(hidden).reshape(offsets.shape)

        aligned, view = _align(pairs, offsets, times, "bicubic")
        hidden = self.composer(hidden + F.leaky_relu(self.aligned_view(for_layer(view, self.aligned_view)), 0.1))
        frame = _filter_and_blend(aligned, self.filters(hidden), times)
        height, width = first.shape[2:]
        return Estimate(frame[:, :, :height, :width].to(first.dtype), [offsets[1::2] - offsets[::2], fine, *coarse])


def _prepare(first: Tensor, second: Tensor, time: float | Tensor) -> tuple[Tensor, Tensor]:
    check_frames(first, second)
    pairs = pad_to_multiple(torch.stack((first, second), 1).flatten(0, 1).contiguous(), CELL)
    # Positions need more digits than half precision has.
    pairs = pairs.to(torch.promote_types(pairs.dtype, torch.float32))
    if isinstance(time, Tensor):
        if time.numel() not in (1, len(first)):
            raise InputError(f"time must hold one value, or one for each of {len(first)} samples, got {time.numel()}")
        return pairs, time.to(pairs).reshape(-1, 1, 1, 1).expand(len(first), 1, 1, 1)
    if not 0 <= time <= 1:
        raise InputError(f"time must lie between 0 and 1, got {time}")
    return pairs, pairs.new_full((len(first), 1, 1, 1), time)


def _align(pairs: Tensor, offsets: Tensor, time: Tensor, mode: str) -> tuple[Tensor, Tensor]:
    """The frames moved by offsets of half their size, and what a network needs in order to judge the result."""
    aligned, outside = warp(pairs, enlarge(offsets * 2, 2), mode)
    first, second = aligned.unflatten(0, (-1, 2)).unbind(1)
    lost = outside.to(pairs.dtype)
    view = (first + second - 1, (second - first) * 8, lost[1::2] - lost[::2], (time - 0.5).expand_as(lost[::2]))
    return aligned, torch.cat(view, 1)


def _filter_and_blend(aligned: Tensor, predicted: Tensor, time: Tensor) -> Tensor:
    # A pixel shuffle, a cast and a change of layout in one copy.
    shuffled = predicted.unflatten(1, (2, -1, 2, 2)).permute(0, 1, 2, 5, 3, 6, 4)
    taps, votes = (
        part.to(aligned.dtype, memory_format=torch.contiguous_format, copy=True).flatten(5).flatten(3, 4).flatten(0, 1)
        for part in shuffled.split(2 * _TAPS, 2)
    )
    with torch.autocast(aligned.device.type, enabled=False):  # half precision would band a 10-bit frame
        taps = taps.unflatten(1, (2, _TAPS))
        identity = torch.eye(_TAPS, dtype=taps.dtype, device=taps.device)[_TAPS // 2, :, None, None]
        vertical, horizontal = (taps - taps.mean(2, keepdim=True)).add_(identity).unbind(1)
        filtered = sepconv(F.pad(aligned, (_TAPS // 2,) * 4, mode="replicate"), vertical, horizontal)
        first, second = filtered.unflatten(0, (-1, 2)).unbind(1)
        return first.lerp(second, (4 * (votes[1::2] - votes[::2]) + time.logit()).sigmoid())
