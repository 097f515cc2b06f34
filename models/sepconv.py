"""SepConv (Niklaus, Mai and Liu, 2017): a U-Net predicts a pair of 1-D filters for each pixel of each frame.

Layers carry the names they have in the authors' files.
"""

import re

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .frames import REACH, TAPS, apply_filters, check_frames, pad_to_multiple

# The network needs only 32, but its result depends on the padded size, and this is the authors'.
_SIZE_MULTIPLE = 128


def _conv(in_channels: int, out_channels: int) -> nn.Conv2d:
    return nn.Conv2d(in_channels, out_channels, 3, padding=1)


def _up() -> nn.Upsample:
    return nn.Upsample(scale_factor=2, mode="bilinear", align_corners=True)


def _triple(in_channels: int, width: int, out_channels: int | None = None) -> nn.Sequential:
    convolutions = (_conv(in_channels, width), _conv(width, width), _conv(width, out_channels or width))
    return nn.Sequential(*(layer for conv in convolutions for layer in (conv, nn.ReLU(inplace=True))))


def _enlarge(width: int) -> nn.Sequential:
    return nn.Sequential(_up(), _conv(width, width), nn.ReLU(inplace=True))


def _head() -> nn.Sequential:
    return nn.Sequential(*_triple(64, 64, TAPS), _up(), _conv(TAPS, TAPS))


class SepConv(nn.Module):
    """`model(first, second)` is the frame between two RGB frames (N, 3, H, W) in [0, 1]. It is not clamped.

    Args:
        paper_padding: Show the network 25 more repeated pixels on every side, as the paper does.
    """

    def __init__(self, paper_padding: bool = False) -> None:
        super().__init__()
        self.margin = REACH if paper_padding else 0
        self.moduleConv1 = _triple(6, 32)
        self.moduleConv2 = _triple(32, 64)
        self.moduleConv3 = _triple(64, 128)
        self.moduleConv4 = _triple(128, 256)
        self.moduleConv5 = _triple(256, 512)
        self.moduleDeconv5, self.moduleUpsample5 = _triple(512, 512), _enlarge(512)
        self.moduleDeconv4, self.moduleUpsample4 = _triple(512, 256), _enlarge(256)
        self.moduleDeconv3, self.moduleUpsample3 = _triple(256, 128), _enlarge(128)
        self.moduleDeconv2, self.moduleUpsample2 = _triple(128, 64), _enlarge(64)
        self.moduleVertical1, self.moduleHorizontal1 = _head(), _head()
        self.moduleVertical2, self.moduleHorizontal2 = _head(), _head()

    def forward_features(self, first: Tensor, second: Tensor) -> Tensor:
        x = torch.cat([first.flip(1), second.flip(1)], 1)  # the weights expect BGR
        x = self.moduleConv1(pad_to_multiple(x, _SIZE_MULTIPLE, self.margin))
        skips = []
        for encode in (self.moduleConv2, self.moduleConv3, self.moduleConv4, self.moduleConv5):
            x = encode(F.avg_pool2d(x, 2))
            skips.append(x)
        x = F.avg_pool2d(x, 2)
        x = self.moduleUpsample5(self.moduleDeconv5(x)) + skips.pop()
        x = self.moduleUpsample4(self.moduleDeconv4(x)) + skips.pop()
        x = self.moduleUpsample3(self.moduleDeconv3(x)) + skips.pop()
        return self.moduleUpsample2(self.moduleDeconv2(x)) + skips.pop()

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        check_frames(first, second)
        x = self.forward_features(first, second)
        middle = apply_filters(first, self.moduleVertical1(x), self.moduleHorizontal1(x), self.margin)
        return middle + apply_filters(second, self.moduleVertical2(x), self.moduleHorizontal2(x), self.margin)


def rename_key(key: str) -> str:
    """The authors' current code saves `netConv1` where their files say `moduleConv1`."""
    return re.sub(r"^net(?=Conv|Deconv|Upsample|Vertical|Horizontal)", "module", key)
