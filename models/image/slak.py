"""SLaK: "More ConvNets in the 2020s: Scaling up Kernels Beyond 51x51 using Sparsity" (Liu et al., ICLR 2023).

https://arxiv.org/abs/2207.03620. Layers carry the names of the authors' checkpoints, so those load with no renaming.
The weights are dense: the authors' pruned ones are zeros in their files.
"""

from collections.abc import Container, Mapping, Sequence
from itertools import pairwise
from typing import Any

import torch
from timm.layers import DropPath, LayerNorm2d, calculate_drop_path_rates
from timm.models import generate_default_cfgs
from torch import Tensor, nn

from ...errors import InputError
from ...ops.norm.fusion import norm_act, norm_for_linear
from ..checkpoints.records import on_drive, weight_record
from ..layers.matrix_product import feed_forward
from ..layers.merging import ConvBn, Mergeable, add_branch, sum_layers
from ..layers.norm_layer import NormLayer, replace_norms
from ..registry import register_model
from .classifier import LAYER_NORM_EPS, ConvNeXtLayout, build_classifier, check_stages

FFN_RATIO = 4
STRIP_WIDTH = 5


class CrossedStrips(Mergeable):
    """The sum of a tall strip, a wide strip and a small square.

    Merging adds the square to the tall strip. One full square would have five times the taps of both strips at 51.
    """

    def __init__(self, channels: int, length: int, **factory: Any) -> None:
        super().__init__()
        if length % 2 == 0 or length < STRIP_WIDTH:
            raise InputError(f"kernel_sizes must be odd and at least {STRIP_WIDTH}, got {length}")

        def branch(height: int, width: int) -> ConvBn:
            return ConvBn(channels, channels, (height, width), depthwise=True, **factory)

        self.LoRA1 = branch(length, STRIP_WIDTH)
        self.LoRA2 = branch(STRIP_WIDTH, length)
        self.small_conv: ConvBn | None = branch(STRIP_WIDTH, STRIP_WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        return sum_layers([layer for layer in (self.LoRA1, self.LoRA2, self.small_conv) if layer is not None], x)

    def side_branches(self) -> list[nn.Module]:
        return [self.small_conv.conv] if self.small_conv else []

    def is_merged_in(self, keys: Container[str], prefix: str) -> bool:
        return f"{prefix}LoRA1.conv.bias" in keys and f"{prefix}small_conv.conv.weight" not in keys

    def reparameterize(self) -> None:
        if self.small_conv is None:
            return
        for branch in (self.LoRA1, self.LoRA2, self.small_conv):
            branch.reparameterize()
        add_branch(self.LoRA1.conv, self.small_conv.conv)
        self.small_conv = None


class Block(nn.Module):
    """ConvNeXt's block, with the strips in place of its 7x7 kernel."""

    def __init__(self, channels: int, length: int, layer_scale: float, drop_path: float, **factory: Any) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.full((channels,), float(layer_scale), **factory))
        self.large_kernel = CrossedStrips(channels, length, **factory)
        self.norm = nn.LayerNorm(channels, LAYER_NORM_EPS, **factory)
        self.pwconv1 = nn.Linear(channels, FFN_RATIO * channels, **factory)
        self.act = nn.GELU()
        self.pwconv2 = nn.Linear(FFN_RATIO * channels, channels, **factory)
        self.drop_path = DropPath(drop_path)

    def forward(self, x: Tensor) -> Tensor:
        y = norm_for_linear(self.norm, self.large_kernel(x).permute(0, 2, 3, 1))
        y = feed_forward(self.pwconv1, self.act, self.pwconv2, y).permute(0, 3, 1, 2)
        return norm_act(None, y, residual=x, drop_path=self.drop_path, layer_scale=self.gamma)


class SLaK(ConvNeXtLayout):
    """Defaults give SLaK-T. Each side of an image must survive the halvings: 32 pixels for four stages.

    Args:
        widths: Channels of each stage.
        depths: Blocks of each stage.
        kernel_sizes: The length of each stage's strips.
        layer_scale: The initial scale of each residual branch.
        output_stride: 8, 16 or 32. Later stages are dilated in place of halving the map.
        norm_layer: Takes the place of every BatchNorm.
    """

    def __init__(
        self,
        widths: Sequence[int] = (124, 249, 499, 998),
        depths: Sequence[int] = (3, 3, 9, 3),
        kernel_sizes: Sequence[int] = (51, 49, 47, 13),
        layer_scale: float = 1e-6,
        num_classes: int = 1000,
        in_chans: int = 3,
        global_pool: str = "avg",
        drop_rate: float = 0.0,
        drop_path_rate: float = 0.0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        output_stride: int | None = None,
        norm_layer: NormLayer | None = None,
    ) -> None:
        check_stages(widths=widths, depths=depths, kernel_sizes=kernel_sizes)
        factory: dict[str, Any] = {"device": device, "dtype": dtype}

        def norm(channels: int) -> nn.Module:
            return LayerNorm2d(channels, LAYER_NORM_EPS, **factory)

        stem = nn.Sequential(nn.Conv2d(in_chans, widths[0], 4, 4, **factory), norm(widths[0]))
        halvings = [nn.Sequential(norm(old), nn.Conv2d(old, new, 2, 2, **factory)) for old, new in pairwise(widths)]
        all_rates: Any = calculate_drop_path_rates(drop_path_rate, list(depths), stagewise=True)
        stages = [
            [Block(width, length, layer_scale, rate, **factory) for rate in rates]
            for width, length, rates in zip(widths, kernel_sizes, all_rates, strict=True)
        ]
        super().__init__(widths, [stem, *halvings], stages, num_classes, in_chans, global_pool, drop_rate, **factory)
        self._limit_stride(output_stride)
        if norm_layer:
            replace_norms(self, nn.BatchNorm2d, norm_layer)


def arguments_in(state_dict: Mapping[str, Tensor]) -> dict[str, Any]:
    """The strip lengths of a weight file. The authors released SLaK-T with several."""
    lengths: list[int] = []
    while f"downsample_layers.{len(lengths)}.0.weight" in state_dict:
        strip = state_dict.get(f"stages.{len(lengths)}.0.large_kernel.LoRA1.conv.weight")
        lengths.append(STRIP_WIDTH if strip is None else max(strip.shape[2:], default=0))  # a stage may have no block
    return {"kernel_sizes": lengths} if lengths else {}


def _record(size: int, drive_id: str | None = None) -> dict[str, Any]:
    origin = {"origin_url": on_drive(drive_id), "license": "mit"} if drive_id else {}
    return weight_record(size, first_conv="downsample_layers.0.0", paper_ids="arXiv:2207.03620", **origin)


default_cfgs = generate_default_cfgs(
    {
        "slak_nano.untrained": _record(64),
        "slak_tiny.in1k": _record(224, "1Iut2f5FMS_77jGPYoUJDQzDIXOsax1u4"),
        "slak_small.in1k": _record(224, "1etM6KQbnlsgDAZ37adsQJ3UI8Bbv2AVe"),
        "slak_base.in1k": _record(224, "1duUxUD3RSblQ6eDHd0n-u0aulwGypf1j"),
    }
)


@register_model
def slak_nano(pretrained: bool = False, **kwargs: Any) -> SLaK:
    """Ours: the strips of SLaK-T in a network that trains on a CPU."""
    shape = {"widths": (16, 32, 64, 128), "depths": (1, 1, 1, 1), "layer_scale": 1.0}
    return build_classifier(SLaK, "slak_nano", pretrained, **(shape | kwargs))


@register_model
def slak_tiny(pretrained: bool = False, **kwargs: Any) -> SLaK:
    return build_classifier(SLaK, "slak_tiny", pretrained, **({"widths": (124, 249, 499, 998)} | kwargs))


@register_model
def slak_small(pretrained: bool = False, **kwargs: Any) -> SLaK:
    shape = {"widths": (124, 249, 499, 998), "depths": (3, 3, 27, 3)}
    return build_classifier(SLaK, "slak_small", pretrained, **(shape | kwargs))


@register_model
def slak_base(pretrained: bool = False, **kwargs: Any) -> SLaK:
    shape = {"widths": (166, 332, 665, 1331), "depths": (3, 3, 27, 3)}
    return build_classifier(SLaK, "slak_base", pretrained, **(shape | kwargs))
