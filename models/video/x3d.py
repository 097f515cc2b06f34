"""X3D: "Expanding Architectures for Efficient Video Recognition" (Feichtenhofer, CVPR 2020, arXiv:2004.04730)."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch
from timm.layers import calculate_drop_path_rates
from timm.models import generate_default_cfgs
from torch import Tensor, nn

from ...ops import DepthwiseConv3d
from ...ops.norm.fusion import norm_act
from ..image.classifier import build_classifier, check_stages
from ..registry import register_model
from .clip_resnet import (
    Bottleneck,
    ClipResNet,
    Foldable,
    ResidualBlock,
    SqueezeExcite,
    Stage,
    WindowAverage,
    kinetics_record,
    pointwise,
)

EXPANSION = 2.25


class Stem(Foldable):
    """The checkpoints call the spatial convolution `conv_t`, and the temporal one `conv_xy`."""

    pairs = (("conv.conv_xy", "norm"),)

    def __init__(self, in_chans: int, width: int, **factory: Any) -> None:
        super().__init__()
        spatial = nn.Conv3d(in_chans, width, (1, 3, 3), (1, 2, 2), (0, 1, 1), bias=False, **factory)
        temporal = DepthwiseConv3d(width, width, (5, 1, 1), padding=(2, 0, 0), bias=False, **factory)
        self.conv = nn.Sequential(OrderedDict(conv_t=spatial, conv_xy=temporal))
        self.norm = nn.BatchNorm3d(width, **factory)

    def forward(self, x: Tensor) -> Tensor:
        return norm_act(self.norm, self.conv(x), "relu")


class ProjectedPool(Foldable):
    """The window's average, with a widening layer before it and another after it."""

    pairs = (("pre_conv", "pre_norm"),)

    def __init__(self, channels: int, out_channels: int, window: Sequence[int], **factory: Any) -> None:
        super().__init__()
        inner = int(channels * EXPANSION)
        self.pre_conv = pointwise(channels, inner, **factory)
        self.pre_norm = nn.BatchNorm3d(inner, **factory)
        self.pool = WindowAverage(window)
        self.post_conv = pointwise(inner, out_channels, **factory)

    def forward(self, x: Tensor) -> Tensor:
        return self.post_conv(self.pool(norm_act(self.pre_norm, self.pre_conv(x), "relu"))).relu_()


def _block(old: int, width: int, position: int, drop_path: float, **factory: Any) -> ResidualBlock:
    inner = int(width * EXPANSION)
    gate = nn.Identity() if position % 2 else SqueezeExcite(inner, **factory)
    in_channels, stride = (width, (1, 1, 1)) if position else (old, (1, 2, 2))
    return ResidualBlock(
        Bottleneck(in_channels, inner, width, stride, nn.SiLU(), gate, **factory), drop_path, **factory
    )


class X3D(ClipResNet):
    """The stem and each stage halve height and width, and all keep every frame. Defaults give X3D-M.

    Args:
        widths: Channels of each stage.
        depths: Blocks of each stage.
        head_window: The frames, rows and columns of the last map that the head averages at a time.
        head_width: Channels that enter the classifier.
        zero_init_last: Start each block's last BatchNorm with a scale of 0, as the authors do, and not 0.1.
    """

    def __init__(
        self,
        widths: Sequence[int] = (24, 48, 96, 192),
        depths: Sequence[int] = (3, 5, 11, 7),
        head_window: Sequence[int] = (16, 7, 7),
        head_width: int = 2048,
        num_classes: int = 400,
        in_chans: int = 3,
        global_pool: str = "avg",
        drop_rate: float = 0.5,
        drop_path_rate: float = 0.0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        zero_init_last: bool = False,
    ) -> None:
        check_stages(widths=widths, depths=depths)
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        stem = Stem(in_chans, widths[0], **factory)
        all_rates: Any = calculate_drop_path_rates(drop_path_rate, list(depths), stagewise=True)
        stages = [
            Stage(_block(old, width, position, rate, **factory) for position, rate in enumerate(rates))
            for old, width, rates in zip([widths[0], *widths[:-1]], widths, all_rates, strict=True)
        ]
        pool = ProjectedPool(widths[-1], head_width, head_window, **factory)
        super().__init__(widths, stem, stages, pool, head_width, num_classes, in_chans, global_pool, drop_rate)
        for layer in self.modules():
            if zero_init_last and isinstance(layer, Bottleneck):
                nn.init.zeros_(layer.norm_c.weight)


def _record(size: int, test_size: int, file: str | None = None) -> dict[str, Any]:
    return kinetics_record(size, test_size, file, first_conv="blocks.0.conv.conv_t", paper_ids="arXiv:2004.04730")


default_cfgs = generate_default_cfgs(
    {
        "x3d_nano.untrained": _record(64, 64),
        "x3d_xs.k400": _record(160, 182, "X3D_XS.pyth"),
        "x3d_s.k400": _record(160, 182, "X3D_S.pyth"),
        "x3d_m.k400": _record(224, 256, "X3D_M.pyth"),
        "x3d_l.k400": _record(312, 356, "X3D_L.pyth"),
    }
)


def _build(variant: str, pretrained: bool, kwargs: dict[str, Any], **shape: Any) -> X3D:
    return build_classifier(X3D, variant, pretrained, **({"widths": (24, 48, 96, 192)} | shape | kwargs))


@register_model
def x3d_nano(pretrained: bool = False, **kwargs: Any) -> X3D:
    """Ours: X3D with five narrow blocks, which trains on a CPU."""
    shape = {"widths": (16, 32, 48, 64), "depths": (1, 2, 1, 1), "head_width": 256, "drop_rate": 0.0}
    return _build("x3d_nano", pretrained, kwargs, **shape)


@register_model
def x3d_xs(pretrained: bool = False, **kwargs: Any) -> X3D:
    return _build("x3d_xs", pretrained, kwargs, head_window=(4, 5, 5))


@register_model
def x3d_s(pretrained: bool = False, **kwargs: Any) -> X3D:
    return _build("x3d_s", pretrained, kwargs, head_window=(13, 5, 5))


@register_model
def x3d_m(pretrained: bool = False, **kwargs: Any) -> X3D:
    return _build("x3d_m", pretrained, kwargs)


@register_model
def x3d_l(pretrained: bool = False, **kwargs: Any) -> X3D:
    return _build("x3d_l", pretrained, kwargs, depths=(5, 10, 25, 15), head_window=(16, 10, 10))
