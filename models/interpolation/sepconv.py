"""SepConv (Niklaus, Mai and Liu, 2017): a U-Net predicts a pair of 1-D filters for each pixel of each frame.

Layers carry the names they have in the authors' files.
"""

import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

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


class _Axis(NamedTuple):
    start: int
    tile: int  # this length and the next are padded
    frame: int


class Place(NamedTuple):
    """Where a tile lies. With aligned corners, the points that upsampling reads depend on the whole frame's size."""

    rows: _Axis
    columns: _Axis


def _run(layers: nn.Sequential, x: Tensor, place: Place | None) -> Tensor:
    if place is None:
        return layers(x)
    for layer in layers:
        x = _double(_double(x, 3, place.columns), 2, place.rows) if isinstance(layer, nn.Upsample) else layer(x)
    return x


def _double(x: Tensor, dim: int, axis: _Axis) -> Tensor:
    """The tile's part of `_up` on the whole frame, along one axis."""
    size = x.shape[dim]
    scale = axis.tile // size
    start, whole = axis.start // scale, axis.frame // scale
    numerators = (2 * start + torch.arange(2 * size, device=x.device)) * (whole - 1)
    below, fraction = numerators // (2 * whole - 1) - start, numerators % (2 * whole - 1) / (2 * whole - 1)
    low, high = (x.index_select(dim, index.clamp(0, size - 1)) for index in (below, below + 1))
    return low.lerp_(high, fraction.to(x.dtype).view(-1, *[1] * (3 - dim)))


class SepConv(nn.Module):
    """`model(first, second)` is the frame between two RGB frames (N, 3, H, W) in [0, 1]. It is not clamped.

    Args:
        paper_padding: Show the network 25 more repeated pixels on every side, as the paper does.
    """

    reach, tile_multiple = 384, _SIZE_MULTIPLE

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

    def tile_context(self, first: Tensor, second: Tensor) -> Callable[[slice, slice], dict[str, Any]]:
        """Gives `forward`'s arguments for a tile: its place in the frame."""
        return lambda rows, columns: {"place": Place(self._axis(rows, first, 2), self._axis(columns, first, 3))}

    def _axis(self, tile: slice, frames: Tensor, dim: int) -> _Axis:
        def padded(length: int) -> int:
            return math.ceil((length + 2 * self.margin) / _SIZE_MULTIPLE) * _SIZE_MULTIPLE

        return _Axis(tile.start, padded(tile.stop - tile.start), padded(frames.shape[dim]))

    def forward_features(self, first: Tensor, second: Tensor, place: Place | None = None) -> Tensor:
        x = torch.cat([first.flip(1), second.flip(1)], 1)  # the weights expect BGR
        x = self.moduleConv1(pad_to_multiple(x, _SIZE_MULTIPLE, self.margin))
        skips = []
        for encode in (self.moduleConv2, self.moduleConv3, self.moduleConv4, self.moduleConv5):
            x = encode(F.avg_pool2d(x, 2))
            skips.append(x)
        x = F.avg_pool2d(x, 2)
        x = _run(self.moduleUpsample5, self.moduleDeconv5(x), place) + skips.pop()
        x = _run(self.moduleUpsample4, self.moduleDeconv4(x), place) + skips.pop()
        x = _run(self.moduleUpsample3, self.moduleDeconv3(x), place) + skips.pop()
        return _run(self.moduleUpsample2, self.moduleDeconv2(x), place) + skips.pop()

    def forward(self, first: Tensor, second: Tensor, place: Place | None = None) -> Tensor:
        check_frames(first, second)
        x = self.forward_features(first, second, place)

        def filtered(frame: Tensor, vertical: nn.Sequential, horizontal: nn.Sequential) -> Tensor:
            return apply_filters(frame, _run(vertical, x, place), _run(horizontal, x, place), self.margin)

        middle = filtered(first, self.moduleVertical1, self.moduleHorizontal1)
        return middle + filtered(second, self.moduleVertical2, self.moduleHorizontal2)


def rename_key(key: str) -> str:
    """The authors' current code saves `netConv1` where their files say `moduleConv1`."""
    return re.sub(r"^net(?=Conv|Deconv|Upsample|Vertical|Horizontal)", "module", key)
