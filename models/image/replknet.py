"""RepLKNet: "Scaling Up Your Kernels to 31x31" (Ding et al., CVPR 2022, https://arxiv.org/abs/2203.06717).

Layers carry the names of the authors' checkpoints, so those load with no renaming.
"""

from collections.abc import Container, Sequence
from functools import partial
from typing import Any

import torch
from timm.layers import DropPath, calculate_drop_path_rates
from timm.models import generate_default_cfgs
from torch import Tensor, nn

from ...errors import InputError
from ...ops.norm.branches import prefers_planar
from ...ops.norm.fusion import can_enter, norm_act
from ...ops.norm.operator import is_channels_last
from ..checkpoints.records import on_drive, weight_record
from ..layers.matrix_product import convolve
from ..layers.merging import ConvBn, Mergeable, add_branch, conv_norm_act, sum_layers
from ..layers.norm_layer import NormLayer, replace_norms
from ..registry import register_model
from .classifier import Blocks, StagedClassifier, build_classifier, check_stages

FFN_RATIO = 4
# Residual branches start weak. At full strength, early training amplifies bf16 rounding about five times more.
BRANCH_GAIN = 0.1


class LargeKernel(Mergeable):
    """A large depthwise kernel and a small one beside it that eases training. They merge into `lkb_reparam`."""

    def __init__(self, channels: int, kernel_size: int, small_kernel: int | None, **factory: Any) -> None:
        super().__init__()
        if kernel_size % 2 == 0 or (small_kernel and (small_kernel % 2 == 0 or small_kernel > kernel_size)):
            raise InputError(
                "kernel_sizes and small_kernel must be odd, and small_kernel no larger than any of kernel_sizes; "
                f"got {kernel_size} and {small_kernel}"
            )

        def branch(size: int) -> ConvBn:
            return ConvBn(channels, channels, size, depthwise=True, **factory)

        self.lkb_origin: ConvBn | None = branch(kernel_size)
        self.small_conv = branch(small_kernel) if small_kernel else None
        self.lkb_reparam: nn.Conv2d | None = None

    def forward(self, x: Tensor) -> Tensor:
        return sum_layers(self.branches(), x)

    def branches(self) -> list[nn.Module]:
        return [layer for layer in (self.lkb_origin, self.small_conv, self.lkb_reparam) if layer is not None]

    def side_branches(self) -> list[nn.Module]:
        return [self.small_conv.conv] if self.small_conv else []

    def is_merged_in(self, keys: Container[str], prefix: str) -> bool:
        return f"{prefix}lkb_reparam.weight" in keys

    def reparameterize(self) -> None:
        if self.lkb_origin is None:
            return
        self.lkb_origin.reparameterize()
        large = self.lkb_origin.conv
        if self.small_conv is not None:
            self.small_conv.reparameterize()
            add_branch(large, self.small_conv.conv)
        self.lkb_reparam, self.lkb_origin, self.small_conv = large, None, None


class LargeKernelBlock(Mergeable):
    """The residual block that mixes positions."""

    def __init__(
        self, channels: int, inner: int, kernel_size: int, small_kernel: int | None, drop_path: float, **factory: Any
    ) -> None:
        super().__init__()
        self.prelkb_bn: nn.Module = nn.BatchNorm2d(channels, **factory)
        self.pw1 = ConvBn(channels, inner, relu=True, **factory)
        self.large_kernel = LargeKernel(inner, kernel_size, small_kernel, **factory)
        self.act = nn.ReLU(inplace=True)
        self.pw2 = ConvBn(inner, channels, **factory)
        nn.init.constant_(self.pw2.bn.weight, BRANCH_GAIN)
        self.drop_path = DropPath(drop_path)

    def forward(self, x: Tensor) -> Tensor:
        y = self._mix(norm_act(self.prelkb_bn, x))
        return conv_norm_act(self.pw2, y, residual=x, drop_path=self.drop_path)

    def _mix(self, x: Tensor) -> Tensor:
        first, kernel = self.pw1, self.large_kernel
        if not (can_enter(first, ConvBn, x) and can_enter(kernel, LargeKernel, x)) or kernel.lkb_origin is None:
            return self.act(kernel(first(x)))
        # The norms on either side of the kernels change the layout for them, at no cost.
        channels_last = is_channels_last(x)
        y = convolve(first.conv, x)
        y = norm_act(first.bn, y, first.act, channels_last=channels_last and not prefers_planar(y.shape))
        return sum_layers(kernel.branches(), y, self.act, channels_last=channels_last)

    def is_merged_in(self, keys: Container[str], prefix: str) -> bool:
        return f"{prefix}pw1.conv.bias" in keys and f"{prefix}prelkb_bn.weight" not in keys

    def norms_to_fold(self) -> list[nn.Module]:
        return [self.prelkb_bn]

    def reparameterize(self) -> None:
        self.prelkb_bn = self.pw1.absorb_input_norm(self.prelkb_bn)


class FeedForwardBlock(Mergeable):
    """The residual block that mixes channels."""

    def __init__(self, channels: int, drop_path: float, **factory: Any) -> None:
        super().__init__()
        self.preffn_bn: nn.Module = nn.BatchNorm2d(channels, **factory)
        self.pw1 = ConvBn(channels, FFN_RATIO * channels, **factory)
        self.act = nn.GELU()
        self.pw2 = ConvBn(FFN_RATIO * channels, channels, **factory)
        nn.init.constant_(self.pw2.bn.weight, BRANCH_GAIN)
        self.drop_path = DropPath(drop_path)

    def forward(self, x: Tensor) -> Tensor:
        y = conv_norm_act(self.pw1, norm_act(self.preffn_bn, x), self.act)
        return conv_norm_act(self.pw2, y, residual=x, drop_path=self.drop_path)

    def is_merged_in(self, keys: Container[str], prefix: str) -> bool:
        return f"{prefix}pw1.conv.bias" in keys and f"{prefix}preffn_bn.weight" not in keys

    def norms_to_fold(self) -> list[nn.Module]:
        return [self.preffn_bn]

    def reparameterize(self) -> None:
        self.preffn_bn = self.pw1.absorb_input_norm(self.preffn_bn)


class Stage(nn.Module):
    """One pair of blocks for each stochastic-depth rate."""

    def __init__(
        self,
        channels: int,
        inner: int,
        kernel_size: int,
        small_kernel: int | None,
        drop_paths: Sequence[float],
        **factory: Any,
    ) -> None:
        super().__init__()
        self.blocks = Blocks()
        for drop_path in drop_paths:
            self.blocks.append(LargeKernelBlock(channels, inner, kernel_size, small_kernel, drop_path, **factory))
            self.blocks.append(FeedForwardBlock(channels, drop_path, **factory))

    def forward(self, x: Tensor) -> Tensor:
        return self.blocks(x)


def _stem(in_chans: int, width: int, small_images: bool, **factory: Any) -> nn.Sequential:
    unit: Any = partial(ConvBn, relu=True, **factory)
    if small_images:
        half = width // 2
        return nn.Sequential(unit(in_chans, half, 3), unit(half, half, 3), *_transition(half, width, True, **factory))
    return nn.Sequential(
        unit(in_chans, width, 3, 2),
        unit(width, width, 3, depthwise=True),
        unit(width, width),
        unit(width, width, 3, 2, depthwise=True),
    )


def _transition(old: int, new: int, small_images: bool, **factory: Any) -> nn.Sequential:
    unit: Any = partial(ConvBn, relu=True, **factory)
    if small_images:
        return nn.Sequential(unit(old, new, 3), nn.MaxPool2d(2, ceil_mode=True), unit(new, new, 3))
    return nn.Sequential(unit(old, new), unit(new, new, 3, 2, depthwise=True))


class RepLKNet(StagedClassifier):
    """A stem that reduces by four, then stages with a halving transition between them. Defaults give RepLKNet-31B.

    Args:
        widths: Channels of each stage.
        depths: Block pairs of each stage.
        kernel_sizes: The large kernel of each stage.
        small_kernel: The kernel beside each large one; 0 or None for none.
        depthwise_ratio: Channels of the large kernels over those of their stage.
        small_images: For images of about 32 pixels: the stem reduces by two only, and it and the transitions are
            dense 3x3 layers around a max pool.
        output_stride: 8, 16 or 32. Later stages are dilated in place of halving the map.
        norm_layer: Takes the place of every BatchNorm.
    """

    gains_from_channels_last = True

    def __init__(
        self,
        widths: Sequence[int] = (128, 256, 512, 1024),
        depths: Sequence[int] = (2, 2, 18, 2),
        kernel_sizes: Sequence[int] = (31, 29, 27, 13),
        small_kernel: int | None = 5,
        depthwise_ratio: float = 1.0,
        num_classes: int = 1000,
        in_chans: int = 3,
        global_pool: str = "avg",
        drop_rate: float = 0.0,
        drop_path_rate: float = 0.0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        small_images: bool = False,
        output_stride: int | None = None,
        norm_layer: NormLayer | None = None,
    ) -> None:
        check_stages(widths=widths, depths=depths, kernel_sizes=kernel_sizes)
        super().__init__(widths, in_chans, drop_rate, stem_stride=2 if small_images else 4)
        factory: dict[str, Any] = {"device": device, "dtype": dtype}

        self.stem = _stem(in_chans, widths[0], small_images, **factory)
        self.stages = nn.ModuleList()
        self.transitions = nn.ModuleList()
        all_rates: Any = calculate_drop_path_rates(drop_path_rate, list(depths), stagewise=True)
        for index, (width, kernel_size, rates) in enumerate(zip(widths, kernel_sizes, all_rates, strict=True)):
            if index > 0:
                self.transitions.append(_transition(widths[index - 1], width, small_images, **factory))
            self.stages.append(Stage(width, int(width * depthwise_ratio), kernel_size, small_kernel, rates, **factory))

        self.norm = nn.BatchNorm2d(self.num_features, **factory)
        self.reset_classifier(num_classes, global_pool)
        self._limit_stride(output_stride)
        if norm_layer:
            replace_norms(self, nn.BatchNorm2d, norm_layer)

    def group_matcher(self, coarse: bool = False) -> dict[str, Any]:
        with_previous = (99999,)  # timm's mark for layers that join the group before them
        blocks = r"^stages\.(\d+)" if coarse else r"^stages\.(\d+)\.blocks\.(\d+)"
        return {
            "stem": r"^stem",
            "blocks": [(blocks, None), (r"^transitions\.(\d+)", with_previous), (r"^norm", with_previous)],
        }

    def _run_stage(self, index: int, x: Tensor) -> Tensor:
        return self.stages[index](self.transitions[index - 1](x) if index > 0 else self.stem(x))

    def _way_in(self, index: int) -> nn.Module:
        return self.transitions[index - 1]

    def _keep_stages(self, count: int) -> None:
        self.transitions, self.stages = self.transitions[: count - 1], self.stages[:count]

    def _norm_features(self, x: Tensor) -> Tensor:
        return norm_act(self.norm, x)


def _record(size: int, drive_id: str | None = None, copy: str | None = None, **fields: Any) -> dict[str, Any]:
    """`copy` names the file that OpenMMLab has converted from the authors'."""
    if copy:
        fields["url"] = f"https://download.openmmlab.com/mmclassification/v0/replknet/replknet-{copy}.pth"
    if drive_id:
        fields |= {"origin_url": on_drive(drive_id), "license": "mit"}
    return weight_record(size, first_conv="stem.0.conv", paper_ids="arXiv:2203.06717", **fields)


_HALVES: dict[str, Any] = {"mean": (0.5, 0.5, 0.5), "std": (0.5, 0.5, 0.5)}

default_cfgs = generate_default_cfgs(
    {
        "replknet_nano.untrained": _record(64),
        "replknet_31b.in1k": _record(224, "1azQUiCxK9feYVkkrPqwVPBtNsTzDrX7S", "31B_3rdparty_in1k_20221118-fd08e268"),
        "replknet_31b.in1k_384": _record(
            384, "1vo-P3XB6mRLUeDzmgv90dOu73uCeLfZN", "31B_3rdparty_in1k-384px_20221118-03a170ce"
        ),
        "replknet_31b.in22k_ft_in1k": _record(
            224, "1DslZ2voXZQR1QoFY9KnbsHAeF84hzS0s", "31B_in21k-pre_3rdparty_in1k_20221118-54ed5c46"
        ),
        "replknet_31b.in22k_ft_in1k_384": _record(
            384, "1Sc46BWdXXm2fVP-K_hKKU_W8vAB-0duX", "31B_in21k-pre_3rdparty_in1k-384px_20221118-76c92b24"
        ),
        "replknet_31b.in22k": _record(224, "1PYJiMszZYNrkZOeYwjccvxX8UHMALB7z", num_classes=21841),
        "replknet_31l.in22k_ft_in1k_384": _record(
            384, "1JYXoNHuRvC33QV1pmpzMTKEni1hpWfBl", "31L_in21k-pre_3rdparty_in1k-384px_20221118-dc3fc07c"
        ),
        "replknet_31l.in22k": _record(224, "16jcPsPwo5rko7ojWS9k_W-svHX-iFknY", num_classes=21841),
        "replknet_xl.meg73m_ft_in1k_320": _record(
            320, "1tPC60El34GntXByIRHb-z-Apm4Y5LX1T", "XL_meg73m-pre_3rdparty_in1k-320px_20221118-88259b1d", **_HALVES
        ),
        "replknet_xl.meg73m": _record(224, "1CBHAEUlCzoHfiAQmMIjZhDMAIyHUmAAj", **_HALVES),
    }
)


@register_model
def replknet_nano(pretrained: bool = False, **kwargs: Any) -> RepLKNet:
    """Ours: the kernels of RepLKNet-31B in a network that trains on a CPU."""
    shape = {"widths": (16, 32, 64, 128), "depths": (1, 1, 1, 1)}
    return build_classifier(RepLKNet, "replknet_nano", pretrained, **(shape | kwargs))


@register_model
def replknet_31b(pretrained: bool = False, **kwargs: Any) -> RepLKNet:
    return build_classifier(RepLKNet, "replknet_31b", pretrained, **({"widths": (128, 256, 512, 1024)} | kwargs))


@register_model
def replknet_31l(pretrained: bool = False, **kwargs: Any) -> RepLKNet:
    return build_classifier(RepLKNet, "replknet_31l", pretrained, **({"widths": (192, 384, 768, 1536)} | kwargs))


@register_model
def replknet_xl(pretrained: bool = False, **kwargs: Any) -> RepLKNet:
    shape = {
        "widths": (256, 512, 1024, 2048),
        "kernel_sizes": (27, 27, 27, 13),
        "small_kernel": None,
        "depthwise_ratio": 1.5,
    }
    return build_classifier(RepLKNet, "replknet_xl", pretrained, **(shape | kwargs))
