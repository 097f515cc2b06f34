"""What our interpolators share: they align two frames along their motion, then filter and blend them."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...errors import InputError
from ...ops import sepconv
from ...ops.alignment import cuda as kernels
from .frames import check_frames, pad_to_multiple
from .motion import CELL, MotionEstimator, enlarge, for_layer, halve, warp, zeroed

_TAPS = 7
_STILL = 12 / 255  # a change, summed over the colours, at which a pixel's stillness has fallen to 1/e


class Estimate(NamedTuple):
    frame: Tensor
    motions: list[Tensor]  # in cells of 2, 4, 8, ... pixels


class AligningInterpolator(nn.Module):
    """Whatever the dtype of the weights, frames are moved and filtered in float32 or better."""

    any_time = True
    tile_multiple = 2 * CELL
    frame_multiple: int  # to which frames are padded
    reach: int  # pixels, beyond the motion itself, that the finest scale and the filters can see
    motion: MotionEstimator

    def forward(
        self, first: Tensor, second: Tensor, time: float | Tensor = 0.5, motion: Tensor | None = None
    ) -> Tensor:
        """The frame at `time`, between 0 (`first`) and 1 (`second`). A tensor gives each sample its own time.

        For a tile of larger frames, `motion` is the same tile of their `coarse_motion`.
        """
        return self.estimate(first, second, time, motion).frame

    def coarse_motion(self, first: Tensor, second: Tensor, time: float | Tensor = 0.5) -> Tensor:
        """Steps right and down from `first` to `second`, in pixels, for blocks of 8x8."""
        pairs, times = self._prepare(first, second, time)
        return self.motion(halve(pairs), times)[0] * self.tile_multiple

    def estimate(
        self, first: Tensor, second: Tensor, time: float | Tensor = 0.5, motion: Tensor | None = None
    ) -> Estimate:
        """As `forward`, with the motions that training can supervise."""
        pairs, times = self._prepare(first, second, time)
        coarse = self.motion(halve(pairs), times) if motion is None else [motion / self.tile_multiple]
        fine, hidden = self.motion.refine(pairs, times, coarse[0])
        frame, offsets = self.synthesise(pairs, times, enlarge(fine * 2, 2), hidden)
        height, width = first.shape[2:]
        return Estimate(frame[:, :, :height, :width].to(first.dtype), [offsets[1::2] - offsets[::2], fine, *coarse])

    def synthesise(self, pairs: Tensor, time: Tensor, motion: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """The frame and the offsets that aligned it, from a motion of half its size and features of a quarter."""
        raise NotImplementedError

    def _prepare(self, first: Tensor, second: Tensor, time: float | Tensor) -> tuple[Tensor, Tensor]:
        check_frames(first, second)
        pairs = pad_to_multiple(torch.stack((first, second), 1).flatten(0, 1).contiguous(), self.frame_multiple)
        # Positions need more digits than half precision has.
        pairs = pairs.to(torch.promote_types(pairs.dtype, torch.float32))
        if isinstance(time, Tensor):
            if time.numel() not in (1, len(first)):
                raise InputError(
                    f"time must hold one value, or one for each of {len(first)} samples, got {time.numel()}"
                )
            return pairs, time.to(pairs).reshape(-1, 1, 1, 1).expand(len(first), 1, 1, 1)
        if not 0 <= time <= 1:
            raise InputError(f"time must lie between 0 and 1, got {time}")
        return pairs, pairs.new_full((len(first), 1, 1, 1), time)


def split_pairs(pairs: Tensor) -> tuple[Tensor, ...]:
    return pairs.unflatten(0, (-1, 2)).unbind(1)


def compare(pairs: Tensor, hint: Tensor, time: Tensor) -> Tensor:
    """Eight channels from which a network judges two frames: their sum, their difference, a hint and the time."""
    first, second = split_pairs(pairs)
    return torch.cat((first + second - 1, (second - first) * 8, hint, (time - 0.5).expand_as(hint)), 1)


def align(pairs: Tensor, offsets: Tensor, time: Tensor, mode: str, layer: nn.Conv2d) -> tuple[Tensor, Tensor]:
    """The frames moved by offsets of half their size, and their comparison for `layer`."""
    if gpu := kernels.gpu_for_inference(pairs, offsets, time, layer.weight):
        return kernels.warp_frames(pairs, offsets, time, mode, layer.weight.dtype, gpu)
    aligned, outside = warp(pairs, enlarge(offsets * 2, 2), mode)
    lost = outside.to(pairs.dtype)
    return aligned, for_layer(compare(aligned, lost[1::2] - lost[::2], time), layer)


def stillness(pairs: Tensor) -> Tensor:
    """1 where a pixel is the same in both frames, and near 0 where it changes."""
    first, second = split_pairs(pairs)
    return ((second - first).abs().sum(1, keepdim=True) * (-1 / _STILL)).exp()


def filter_head(width: int) -> nn.Conv2d:
    """For each of 2x2 pixels and both frames: a vertical filter, a horizontal one, and a vote in the blend."""
    return zeroed(nn.Conv2d(width, 4 * 2 * (2 * _TAPS + 1), 1, bias=False))


def unpack_filters(planes: Tensor, like: Tensor) -> tuple[Tensor, Tensor]:
    """The head's output as each frame's 2x7 taps and its votes, in the dtype of `like`."""
    if gpu := kernels.gpu_for_inference(planes, like):
        return kernels.unpack_filters(planes, _TAPS, gpu)
    # A pixel shuffle and a cast in one copy.
    shuffled = planes.unflatten(1, (2, -1, 2, 2)).permute(0, 1, 2, 5, 3, 6, 4)
    taps, votes = (
        part.to(like.dtype, memory_format=torch.contiguous_format, copy=True).flatten(5).flatten(3, 4).flatten(0, 1)
        for part in shuffled.split(2 * _TAPS, 2)
    )
    filters = taps.unflatten(1, (2, _TAPS))
    filters[:, :, _TAPS // 2].add_(1 - filters.sum(2))  # so they sum to one however they were rounded
    return taps, votes


def filter_and_blend(aligned: Tensor, hidden: Tensor, head: nn.Conv2d, time: Tensor) -> tuple[Tensor, Tensor]:
    """The blended frame, and the sum of the two votes, of which the blend takes only the difference."""
    # Centring the weights centres the filters, without a pass over 28 maps of the frame's size.
    tap_weights, vote_weights = head.weight.reshape(2, 2 * _TAPS + 1, -1).split(2 * _TAPS, 1)
    tap_weights = tap_weights.unflatten(1, (2, _TAPS))
    weights = torch.cat(((tap_weights - tap_weights.mean(2, keepdim=True)).flatten(1, 2), vote_weights), 1)
    # Unlike the convolution, a matrix product turns channels-last features into the planes that `sepconv` reads.
    planes = weights.view(1, head.out_channels, -1).expand(len(hidden), -1, -1).bmm(hidden.flatten(2))
    with torch.autocast(aligned.device.type, enabled=False):  # half precision would band a 10-bit frame
        taps, votes = unpack_filters(planes.unflatten(2, hidden.shape[2:]), aligned)
        first, second = split_pairs(sepconv(F.pad(aligned, (_TAPS // 2,) * 4, mode="replicate"), *taps.chunk(2, 1)))
        for_first, for_second = split_pairs(votes)
        return first.lerp(second, (4 * (for_second - for_first) + time.logit()).sigmoid()), for_first + for_second


def keep_still(frame: Tensor, pairs: Tensor, time: Tensor, weight: Tensor) -> Tensor:
    """Mixes in the frames as they were before aligning: a caption does not move with the scene behind it."""
    first, second = split_pairs(pairs)
    return frame.lerp(first.lerp(second, time), weight)
