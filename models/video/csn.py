"""CSN: "Video Classification with Channel-Separated Convolutional Networks" (Tran et al., ICCV 2019).

This is the interaction-reduced form of arXiv:1904.02811: a ResNet whose 3x3x3 layers are depthwise.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import calculate_drop_path_rates
from timm.models import generate_default_cfgs
from torch import Tensor, nn

from ...ops.norm.fusion import norm_act
from ..image.classifier import build_classifier, check_stages
from ..registry import register_model
from .clip_resnet import Bottleneck, ClipResNet, Foldable, ResidualBlock, Stage, WindowAverage, kinetics_record

REDUCTION = 4  # of a block's inner width, and of the stem's


class Stem(Foldable):
    pairs = (("conv", "norm"),)

    def __init__(self, in_chans: int, width: int, **factory: Any) -> None:
        super().__init__()
        self.conv = nn.Conv3d(in_chans, width, (3, 7, 7), (1, 2, 2), (1, 3, 3), bias=False, **factory)
        self.norm = nn.BatchNorm3d(width, **factory)

    def forward(self, x: Tensor) -> Tensor:
        x = norm_act(self.norm, self.conv(x), "relu")
        # Frame by frame, since the gradient of max_pool3d is not deterministic on a GPU.
        return F.max_pool2d(x.flatten(1, 2), 3, 2, 1).unflatten(1, x.shape[1:3])


def _block(old: int, width: int, stride: int, drop_path: float, **factory: Any) -> ResidualBlock:
    branch = Bottleneck(old, width // REDUCTION, width, (stride, stride, stride), nn.ReLU(inplace=True), **factory)
    return ResidualBlock(branch, drop_path, **factory)


class CSN(ClipResNet):
    """The stem reduces height and width by four. Stages after the first halve all three axes. Defaults give R101.

    Args:
        widths: Channels of each stage.
        depths: Blocks of each stage.
        head_window: The frames, rows and columns of the last map that the head averages at a time.
    """

    def __init__(
        self,
        widths: Sequence[int] = (256, 512, 1024, 2048),
        depths: Sequence[int] = (3, 4, 23, 3),
        head_window: Sequence[int] = (4, 7, 7),
        num_classes: int = 400,
        in_chans: int = 3,
        global_pool: str = "avg",
        drop_rate: float = 0.0,
        drop_path_rate: float = 0.0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        check_stages(widths=widths, depths=depths)
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        old = widths[0] // REDUCTION
        stem, stages = Stem(in_chans, old, **factory), []
        all_rates: Any = calculate_drop_path_rates(drop_path_rate, list(depths), stagewise=True)
        for index, (first_rate, *rates) in enumerate(all_rates):
            width = widths[index]
            first = _block(old, width, 2 if index else 1, first_rate, **factory)
            stages.append(Stage([first, *(_block(width, width, 1, rate, **factory) for rate in rates)]))
            old = width
        pool = WindowAverage(head_window)
        super().__init__(widths, stem, stages, pool, widths[-1], num_classes, in_chans, global_pool, drop_rate)


_FIELDS: dict[str, Any] = {"first_conv": "blocks.0.conv", "paper_ids": "arXiv:1904.02811"}

default_cfgs = generate_default_cfgs(
    {
        "csn_nano.untrained": kinetics_record(64, 64, **_FIELDS),
        "csn_r101.k400": kinetics_record(224, 256, "CSN_32x2_R101.pyth", **_FIELDS),
    }
)


@register_model
def csn_nano(pretrained: bool = False, **kwargs: Any) -> CSN:
    """Ours: CSN with one narrow block in each stage, which trains on a CPU."""
    shape = {"widths": (64, 128, 192, 256), "depths": (1, 1, 1, 1)}
    return build_classifier(CSN, "csn_nano", pretrained, **(shape | kwargs))


@register_model
def csn_r101(pretrained: bool = False, **kwargs: Any) -> CSN:
    return build_classifier(CSN, "csn_r101", pretrained, **({"widths": (256, 512, 1024, 2048)} | kwargs))
