"""SepConv Lite: aligns the two frames along their estimated motion, then filters and blends them.

The alignment takes care of distance, so the per-pixel filters can be short. They sum to one and start as the identity:
an untrained network is a plain blend, and a trained one cannot shift the colour of a flat area.
"""

import torch
from torch import Tensor, nn

from .aligning import AligningInterpolator, align, filter_and_blend, filter_head, keep_still, stillness
from .aligning import Estimate as Estimate
from .motion import CELL, MotionEstimator, Residual, activated, offsets_to_frames, zeroed

_MOTION_WIDTH, _FRAME_WIDTH = 96, 48


class SepConvLite(AligningInterpolator):
    """The small interpolator, of 0.9 million parameters."""

    frame_multiple, reach = CELL, 128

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
        self.filters = filter_head(_FRAME_WIDTH)
        self.to(memory_format=torch.channels_last)

    def synthesise(self, pairs: Tensor, time: Tensor, motion: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        offsets = offsets_to_frames(motion, time)
        _, view = align(pairs, offsets, time, "bilinear", self.rough_view)
        hidden = self.aligner(activated(self.rough_view, view, before=self.context(hidden)))
        offsets = offsets + self.offsets(hidden).reshape(offsets.shape)

        aligned, view = align(pairs, offsets, time, "bicubic", self.aligned_view)
        hidden = self.composer(activated(self.aligned_view, view, after=hidden))
        frame, votes = filter_and_blend(aligned, hidden, self.filters, time)
        # The votes' sum says where still pixels stay. In weights from release 0.1.0 it is zero: no gradient reached it.
        return keep_still(frame, pairs, time, (4 * votes).tanh() * stillness(pairs)), offsets
