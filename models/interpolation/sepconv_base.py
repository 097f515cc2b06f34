"""SepConv Base: as SepConv Lite, with warped features, a U-Net before the filters, and a residual after them.

It also sees the frames as they were before aligning, and so can tell a caption from the scene that moves behind it.
Most of its weights work at a quarter or an eighth of the frame's size, where a GPU is not held up by memory.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .aligning import AligningInterpolator, align, compare, filter_and_blend, filter_head, keep_still, stillness
from .motion import MotionEstimator, Residual, Stack, activated, for_layer, offsets_to_frames, warp_features, zeroed

_MOTION_WIDTH, _FEATURES = 128, 16
_WIDTHS = (64, 128, 192)  # at a half, a quarter and an eighth of the frame's size
_RESIDUAL_SCALE = 0.1  # colours need far smaller steps than features
_STILL_BIAS = -3.0  # at first, a twentieth of the result is unaligned


class UNet(nn.Module):
    """What coarser scales add to features of `widths[0]` channels."""

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        outer, width, *inner = widths
        self.down = nn.Conv2d(outer, width, 4, stride=2, padding=1, bias=False)
        self.before = nn.Sequential(Residual(width), Residual(width))
        self.inner = UNet(widths[1:]) if inner else None
        self.after = Residual(width)
        self.up = nn.ConvTranspose2d(width, outer, 2, stride=2, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.before(self.down(x))
        return x + self.up(self.after(hidden if self.inner is None else self.inner(hidden)))


class SepConvBase(AligningInterpolator):
    """The larger interpolator, of 5 million parameters. Untrained, it is a plain blend."""

    frame_multiple, reach = 8, 208

    def __init__(self) -> None:
        super().__init__()
        width = _WIDTHS[0]
        self.motion = MotionEstimator(_MOTION_WIDTH)
        # All of these give features of half the frame's size. The encoder takes 2x2 pixels' colours and stillness.
        self.encoder = Stack(
            nn.Conv2d(4 * 4, 2 * _FEATURES, 3, padding=1),
            nn.Conv2d(2 * _FEATURES, _FEATURES, 3, padding=1, bias=False),
        )
        self.context = nn.ConvTranspose2d(_MOTION_WIDTH, width, 2, stride=2, bias=False)
        self.still_view = nn.Conv2d(8, width, 4, stride=2, padding=1)
        self.warped_features = nn.Conv2d(2 * _FEATURES, width, 3, padding=1, bias=False)
        self.aligner = Residual(width)
        self.offsets = zeroed(nn.Conv2d(width, 4, 3, padding=1, bias=False))
        self.aligned_view = nn.Conv2d(8, width, 4, stride=2, padding=1, bias=False)
        self.composer = nn.Sequential(Residual(width), UNet(_WIDTHS), Residual(width))
        self.filters = filter_head(width)
        # For each of 2x2 pixels: a residual colour, and whether it stays still.
        self.finish = zeroed(nn.Conv2d(width, 4 * 4, 1, bias=False))
        self.to(memory_format=torch.channels_last)

    def synthesise(self, pairs: Tensor, time: Tensor, motion: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        still, offsets = stillness(pairs), offsets_to_frames(motion, time)
        hidden = self.context(hidden) + self.warped_features(self._warp_features(pairs, still, offsets))
        view = for_layer(compare(pairs, still, time), self.still_view)
        hidden = self.aligner(activated(self.still_view, view, before=hidden))
        offsets = offsets + self.offsets(hidden).reshape(offsets.shape)

        aligned, view = align(pairs, offsets, time, "bicubic", self.aligned_view)
        hidden = self.composer(hidden + self.aligned_view(view))
        frame, _ = filter_and_blend(aligned, hidden, self.filters, time)
        finish = self.finish(hidden).to(pairs.dtype, memory_format=torch.contiguous_format)
        residual, stays = F.pixel_shuffle(finish, 2).split(3, 1)
        frame = frame.add(residual, alpha=_RESIDUAL_SCALE)
        return keep_still(frame, pairs, time, (4 * stays + _STILL_BIAS).sigmoid()), offsets

    def _warp_features(self, pairs: Tensor, still: Tensor, offsets: Tensor) -> Tensor:
        """Stillness is warped with each frame, and so marks the copies of a caption that the warp has dragged along."""
        marked = torch.cat((pairs.sub(0.5).mul_(4), still[:, None].expand(-1, 2, -1, -1, -1).flatten(0, 1)), 1)
        features = self.encoder(for_layer(marked, self.warped_features, fold=2))
        return warp_features(features, offsets, self.warped_features)[0]
