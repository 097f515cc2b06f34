"""SepConv++ (Niklaus, Mai and Wang, 2021): SepConv with a residual network, normalised input and normalised filters.

Layers carry the names they have in the authors' files.
"""

from collections import OrderedDict
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from .frames import TAPS, apply_filters, check_frames, pad_to_multiple

_WIDTHS = (32, 64, 128, 256, 512)  # of the rows, each half the size of the one before
_LEAST_FILTER_SUM = 0.01
_Statistics = tuple[Tensor, Tensor]  # each sample's deviation and mean


def _wide_pair(first: Tensor, second: Tensor) -> Tensor:
    pair = pad_to_multiple(torch.cat([first.flip(1), second.flip(1)], 1), 2)  # the weights expect BGR
    return pair.to(torch.promote_types(pair.dtype, torch.float32))  # fp16 can barely hold the epsilon


def _statistics(pair: Tensor) -> _Statistics:
    return torch.std_mean(pair, (1, 2, 3), correction=0, keepdim=True)


def _conv(in_channels: int, out_channels: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(in_channels, out_channels, 3, stride, padding=1)


def _up() -> nn.Upsample:
    return nn.Upsample(scale_factor=2, mode="bilinear", align_corners=False)


def _block(*layers: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(netMain=nn.Sequential(*layers)))


def _head() -> nn.Sequential:
    return _block(_up(), _conv(_WIDTHS[1], 64), nn.PReLU(), _conv(64, TAPS))


class _Encoder(nn.Module):
    """From row 0 to rows 1 to 4."""

    def __init__(self) -> None:
        super().__init__()
        self.netVer = nn.ModuleDict(
            {
                str(row): _block(nn.PReLU(), _conv(narrow, wide, stride=2), nn.PReLU(), _conv(wide, wide))
                for row, (narrow, wide) in enumerate(pairwise(_WIDTHS), start=1)
            }
        )

    def forward(self, x: Tensor) -> list[Tensor]:
        rows = []
        for block in self.netVer.values():
            x = block(x)
            rows.append(x)
        return rows


class _Decoder(nn.Module):
    """From rows 1 to 4 to a new row 1. Its layers count from the smallest row."""

    def __init__(self) -> None:
        super().__init__()
        widths = _WIDTHS[:0:-1]
        self.netHor = nn.ModuleList(
            _block(nn.PReLU(), _conv(width, width), nn.PReLU(), _conv(width, width)) for width in widths
        )
        self.netVer = nn.ModuleDict(
            {
                str(index): _block(nn.PReLU(), _up(), _conv(wide, narrow), nn.PReLU(), _conv(narrow, narrow))
                for index, (wide, narrow) in enumerate(pairwise(widths), start=1)
            }
        )

    def forward(self, rows: list[Tensor]) -> Tensor:
        x, *larger = [row + block(row) for block, row in zip(self.netHor, reversed(rows), strict=True)]
        for block, row in zip(self.netVer.values(), larger, strict=True):
            x = row + block(x)[:, :, : row.shape[2], : row.shape[3]]  # an odd row is one pixel smaller
        return x


class SepConvPlus(nn.Module):
    """`model(first, second)` is the frame between two RGB frames (N, 3, H, W) in [0, 1]. It is not clamped."""

    reach, tile_multiple = 144, 16

    def __init__(self) -> None:
        super().__init__()
        self.netInput = _conv(3, _WIDTHS[0] // 2)
        self.netEncode = nn.Sequential(_Encoder())
        self.netDecode = nn.Sequential(_Decoder())
        self.netVerone, self.netHorone = _head(), _head()
        self.netVertwo, self.netHortwo = _head(), _head()

    def tile_context(self, first: Tensor, second: Tensor) -> Callable[[slice, slice], dict[str, Any]]:
        """Gives `forward`'s arguments for a tile: it is normalised as the whole frames are."""
        statistics = _statistics(_wide_pair(first, second))
        return lambda rows, columns: {"statistics": statistics}

    def forward_features(self, first: Tensor, second: Tensor, statistics: _Statistics | None = None) -> Tensor:
        wide = _wide_pair(first, second)
        std, mean = statistics or _statistics(wide)
        pair = ((wide - mean) / (std + 1e-7)).to(first.dtype)
        return self.netDecode(self.netEncode(torch.cat([self.netInput(frame) for frame in pair.chunk(2, 1)], 1)))

    def forward(self, first: Tensor, second: Tensor, statistics: _Statistics | None = None) -> Tensor:
        check_frames(first, second)
        x = self.forward_features(first, second, statistics)
        ones = torch.ones_like(first[:, :1])  # filtered, they become the sum of the filters
        sums = apply_filters(torch.cat([first, ones], 1), self.netVerone(x), self.netHorone(x))
        sums = sums + apply_filters(torch.cat([second, ones], 1), self.netVertwo(x), self.netHortwo(x))
        colours, total = sums.split(3, 1)
        return colours / total.masked_fill(total.abs() < _LEAST_FILTER_SUM, 1)
