"""UniRepLKNet: "A Universal Perception Large-Kernel ConvNet" (Ding et al., CVPR 2024, https://arxiv.org/abs/2311.15599).

Layers carry the names of the authors' checkpoints, so those load with no renaming.
"""

from collections.abc import Container, Sequence
from itertools import pairwise
from typing import Any

import torch
from timm.layers import DropPath, LayerNorm2d, calculate_drop_path_rates
from timm.models import generate_default_cfgs
from torch import Tensor, nn

from ...errors import InputError
from ...ops import DepthwiseConv2d
from ...ops.dense import linear
from ...ops.norm.fusion import (
    attempt_response_norm,
    attempt_squeeze_excite,
    can_enter,
    norm_act,
    sum_branches,
    uses_kernels,
)
from ..checkpoints.records import weight_record
from ..layers.merging import Mergeable, add_branch, fold_norm
from ..layers.norm_layer import NormLayer, replace_norms
from ..registry import register_model
from .classifier import LAYER_NORM_EPS, ConvNeXtLayout, build_classifier, check_stages

FFN_RATIO = 4
SQUEEZE_RATIO = 4
# The (kernel size, dilation) of the branches beside a kernel of each size.
BRANCHES = {
    3: (),
    5: (),
    7: ((5, 1), (3, 2), (3, 3)),
    9: ((5, 1), (5, 2), (3, 3), (3, 4)),
    11: ((5, 1), (5, 2), (3, 3), (3, 4), (3, 5)),
    13: ((5, 1), (7, 2), (3, 3), (3, 4), (3, 5)),
    15: ((5, 1), (7, 2), (3, 3), (3, 5), (3, 7)),
    17: ((5, 1), (9, 2), (3, 4), (3, 5), (3, 7)),
}


def _depthwise(channels: int, size: int, dilation: int = 1, **factory: Any) -> nn.Conv2d:
    return DepthwiseConv2d(channels, channels, size, 1, dilation * (size // 2), dilation, bias=False, **factory)


class DilatedBranches(Mergeable):
    """A large depthwise kernel and small dilated ones beside it, each with BatchNorm. They merge into `lk_origin`."""

    def __init__(self, channels: int, kernel_size: int, **factory: Any) -> None:
        super().__init__()
        self.lk_origin = _depthwise(channels, kernel_size, **factory)
        self.origin_bn: nn.Module = nn.BatchNorm2d(channels, **factory)
        self.branch_names = []
        for size, dilation in BRANCHES[kernel_size]:
            conv, norm = f"dil_conv_k{size}_{dilation}", f"dil_bn_k{size}_{dilation}"
            self.add_module(conv, _depthwise(channels, size, dilation, **factory))
            self.add_module(norm, nn.BatchNorm2d(channels, **factory))
            self.branch_names.append((conv, norm))

    def forward(self, x: Tensor) -> Tensor:
        beside = [(getattr(self, conv), getattr(self, norm)) for conv, norm in self.branch_names]
        return sum_branches([(self.lk_origin, self.origin_bn), *beside], x)

    def side_branches(self) -> list[nn.Module]:
        return [getattr(self, conv) for conv, _ in self.branch_names]

    def is_merged_in(self, keys: Container[str], prefix: str) -> bool:
        return f"{prefix}lk_origin.bias" in keys

    def norms_to_fold(self) -> list[nn.Module]:
        return [self.origin_bn, *(getattr(self, norm) for _, norm in self.branch_names)]

    def reparameterize(self) -> None:
        self.origin_bn = fold_norm(self.lk_origin, self.origin_bn)
        for conv, norm in list(self.branch_names):
            fold_norm(getattr(self, conv), getattr(self, norm))
            add_branch(self.lk_origin, getattr(self, conv))
            delattr(self, conv)
            delattr(self, norm)
            self.branch_names.remove((conv, norm))  # at once, in case the next branch is refused


class SqueezeExcite(nn.Module):
    """timm's, under the authors' layer names."""

    def __init__(self, channels: int, **factory: Any) -> None:
        super().__init__()
        self.down = nn.Conv2d(channels, channels // SQUEEZE_RATIO, 1, **factory)
        self.up = nn.Conv2d(channels // SQUEEZE_RATIO, channels, 1, **factory)

    def forward(self, x: Tensor) -> Tensor:
        if (output := attempt_squeeze_excite(x, self.down, self.up)) is not None:
            return output
        return x * self.up(self.down(x.mean((2, 3), keepdim=True)).relu()).sigmoid()


class GlobalResponseNorm(nn.Module):
    """Scales each channel of an (N, H, W, C) map by its strength among the others. Merging takes `beta` away."""

    def __init__(self, channels: int, **factory: Any) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.zeros(1, 1, 1, channels, **factory))
        self.beta: nn.Parameter | None = nn.Parameter(torch.zeros(1, 1, 1, channels, **factory))

    def forward(self, x: Tensor) -> Tensor:
        if uses_kernels(x):
            bias = None if self.beta is None else self.beta.view(-1)
            output = attempt_response_norm(x.permute(0, 3, 1, 2), self.gamma.view(-1), bias, 1e-6, x.dtype)
            if output is not None:
                return output.permute(0, 2, 3, 1)
        strength = torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True)
        scale = 1 + self.gamma * strength / (strength.mean(-1, keepdim=True) + 1e-6)
        # Without the casts, autocast would widen the block's largest tensor to fp32.
        x = x * scale.to(x.dtype)
        return x if self.beta is None else x + self.beta.to(x.dtype)


class Permute(nn.Module):
    def __init__(self, *order: int) -> None:
        super().__init__()
        self.order = order

    def forward(self, x: Tensor) -> Tensor:
        return x.permute(self.order)


class Block(Mergeable):
    """A depthwise kernel, squeeze-excite and a feed-forward network in one residual branch."""

    def __init__(self, channels: int, kernel_size: int, layer_scale: float, drop_path: float, **factory: Any) -> None:
        super().__init__()
        if kernel_size not in BRANCHES:
            raise InputError(f"kernel_sizes must be among {', '.join(map(str, BRANCHES))}, got {kernel_size}")
        hidden = FFN_RATIO * channels
        self.gamma: nn.Parameter | None = nn.Parameter(torch.full((channels,), float(layer_scale), **factory))
        self.dwconv: Any = (DilatedBranches if BRANCHES[kernel_size] else _depthwise)(channels, kernel_size, **factory)
        self.norm: nn.Module = nn.BatchNorm2d(channels, **factory)
        self.se = SqueezeExcite(channels, **factory)
        self.pwconv1 = nn.Sequential(Permute(0, 2, 3, 1), nn.Linear(channels, hidden, **factory))
        self.act: Any = nn.Sequential(nn.GELU(), GlobalResponseNorm(hidden, **factory))
        self.pwconv2: Any = nn.Sequential(
            nn.Linear(hidden, channels, bias=False, **factory), Permute(0, 3, 1, 2), nn.BatchNorm2d(channels, **factory)
        )
        self.drop_path = DropPath(drop_path)

    def forward(self, x: Tensor) -> Tensor:
        y = self.se(norm_act(self.norm, self.dwconv(x)))
        if can_enter(self.pwconv1, nn.Sequential, x) and can_enter(self.pwconv2, nn.Sequential, x):
            (to_last, widen), (narrow, to_first, norm) = self.pwconv1, self.pwconv2
            y = to_first(linear(narrow, self.act(linear(widen, to_last(y)))))
        else:
            y, norm = self.pwconv2(self.act(self.pwconv1(y))), None
        return norm_act(norm, y, residual=x, drop_path=self.drop_path, layer_scale=self.gamma)

    def is_merged_in(self, keys: Container[str], prefix: str) -> bool:
        return f"{prefix}pwconv2.0.bias" in keys

    def norms_to_fold(self) -> list[nn.Module]:
        return [self.norm, self.pwconv2[2]]

    @torch.no_grad()
    def reparameterize(self) -> None:
        if self.gamma is None:
            return
        kernel = self.dwconv
        if isinstance(kernel, DilatedBranches):
            kernel.reparameterize()
            kernel = kernel.lk_origin
        self.norm = fold_norm(kernel, self.norm)

        response_norm, linear = self.act[1], self.pwconv2[0]
        self.pwconv2[2] = fold_norm(linear, self.pwconv2[2])
        # Not a matrix product, which autocast or TF32 would round.
        linear.bias.add_((linear.weight * response_norm.beta.flatten()).sum(1)).mul_(self.gamma)
        linear.weight.mul_(self.gamma[:, None])
        response_norm.beta = self.gamma = None


class UniRepLKNet(ConvNeXtLayout):
    """Defaults give UniRepLKNet-A.

    Args:
        widths: Channels of each stage.
        depths: Blocks of each stage.
        kernel_sizes: For each stage its kernel size, or sizes that its blocks take in turn.
        layer_scale: The initial scale of each residual branch.
        output_stride: 8, 16 or 32. Later stages are dilated in place of halving the map.
        norm_layer: Takes the place of every BatchNorm.
    """

    def __init__(
        self,
        widths: Sequence[int] = (40, 80, 160, 320),
        depths: Sequence[int] = (2, 2, 6, 2),
        kernel_sizes: Sequence[int | Sequence[int]] = (3, 13, 13, 13),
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

        def halving(old: int, new: int) -> list[nn.Module]:
            return [nn.Conv2d(old, new, 3, 2, 1, **factory), LayerNorm2d(new, LAYER_NORM_EPS, **factory)]

        stem = nn.Sequential(*halving(in_chans, widths[0] // 2), nn.GELU(), *halving(widths[0] // 2, widths[0]))
        halvings = [nn.Sequential(*halving(old, new)) for old, new in pairwise(widths)]
        patterns = [(sizes,) if isinstance(sizes, int) else sizes for sizes in kernel_sizes]
        all_rates: Any = calculate_drop_path_rates(drop_path_rate, list(depths), stagewise=True)
        stages = [
            [Block(width, sizes[index % len(sizes)], layer_scale, rate, **factory) for index, rate in enumerate(rates)]
            for width, sizes, rates in zip(widths, patterns, all_rates, strict=True)
        ]
        super().__init__(widths, [stem, *halvings], stages, num_classes, in_chans, global_pool, drop_rate, **factory)
        self._limit_stride(output_stride)
        if norm_layer:
            replace_norms(self, nn.BatchNorm2d, norm_layer)

    def no_weight_decay(self) -> set[str]:
        """timm spares other per-channel parameters because they have one axis. These have four."""
        return {name for name, _ in self.named_parameters() if ".act.1." in name}


def _record(size: int, file: str | None = None, **fields: Any) -> dict[str, Any]:
    if file:
        fields |= {
            "hf_hub_id": "DingXiaoH/UniRepLKNet",
            "hf_hub_filename": f"unireplknet_{file}.pth",
            "origin_url": "https://github.com/AILab-CVC/UniRepLKNet",
            "license": "apache-2.0",
        }
    return weight_record(size, first_conv="downsample_layers.0.0", paper_ids="arXiv:2311.15599", **fields)


default_cfgs = generate_default_cfgs(
    {
        "unireplknet_mini.untrained": _record(64),
        "unireplknet_a.in1k": _record(224, "a_in1k_224_acc77.03"),
        "unireplknet_f.in1k": _record(224, "f_in1k_224_acc78.58"),
        "unireplknet_p.in1k": _record(224, "p_in1k_224_acc80.23"),
        "unireplknet_n.in1k": _record(224, "n_in1k_224_acc81.64"),
        "unireplknet_t.in1k": _record(224, "t_in1k_224_acc83.21"),
        "unireplknet_s.in1k": _record(224, "s_in1k_224_acc83.91"),
        "unireplknet_s.in22k_ft_in1k_384": _record(384, "s_in22k_to_in1k_384_acc86.44"),
        "unireplknet_s.in22k": _record(224, "s_in22k_pretrain", num_classes=21841),
        "unireplknet_b.in22k_ft_in1k_384": _record(384, "b_in22k_to_in1k_384_acc87.40"),
        "unireplknet_b.in22k": _record(224, "b_in22k_pretrain", num_classes=21841),
        "unireplknet_l.in22k_ft_in1k_384": _record(384, "l_in22k_to_in1k_384_acc87.88"),
        "unireplknet_l.in22k": _record(192, "l_in22k_pretrain", num_classes=21841),
        "unireplknet_xl.in22k_ft_in1k_384": _record(384, "xl_in22k_to_in1k_384_acc87.96"),
        "unireplknet_xl.in22k": _record(192, "xl_in22k_pretrain", num_classes=21841),
    }
)

_DEEP = {"depths": (3, 3, 27, 3), "kernel_sizes": (3, 13, (13, 3, 3), 13)}


def _create(variant: str, width: int, pretrained: bool, arguments: dict[str, Any]) -> UniRepLKNet:
    widths = {"widths": (width, 2 * width, 4 * width, 8 * width)}
    return build_classifier(UniRepLKNet, f"unireplknet_{variant}", pretrained, **(widths | arguments))


@register_model
def unireplknet_mini(pretrained: bool = False, **kwargs: Any) -> UniRepLKNet:
    """Ours: the kernels of UniRepLKNet-A in a network that trains on a CPU."""
    return _create("mini", 16, pretrained, {"depths": (1, 1, 1, 1), "layer_scale": 1.0} | kwargs)


@register_model
def unireplknet_a(pretrained: bool = False, **kwargs: Any) -> UniRepLKNet:
    return _create("a", 40, pretrained, kwargs)


@register_model
def unireplknet_f(pretrained: bool = False, **kwargs: Any) -> UniRepLKNet:
    return _create("f", 48, pretrained, kwargs)


@register_model
def unireplknet_p(pretrained: bool = False, **kwargs: Any) -> UniRepLKNet:
    return _create("p", 64, pretrained, kwargs)


@register_model
def unireplknet_n(pretrained: bool = False, **kwargs: Any) -> UniRepLKNet:
    return _create("n", 80, pretrained, {"depths": (2, 2, 8, 2)} | kwargs)


@register_model
def unireplknet_t(pretrained: bool = False, **kwargs: Any) -> UniRepLKNet:
    return _create("t", 80, pretrained, {"depths": (3, 3, 18, 3), "kernel_sizes": (3, 13, (13, 3), 13)} | kwargs)


@register_model
def unireplknet_s(pretrained: bool = False, **kwargs: Any) -> UniRepLKNet:
    return _create("s", 96, pretrained, _DEEP | kwargs)


@register_model
def unireplknet_b(pretrained: bool = False, **kwargs: Any) -> UniRepLKNet:
    return _create("b", 128, pretrained, _DEEP | kwargs)


@register_model
def unireplknet_l(pretrained: bool = False, **kwargs: Any) -> UniRepLKNet:
    return _create("l", 192, pretrained, _DEEP | kwargs)


@register_model
def unireplknet_xl(pretrained: bool = False, **kwargs: Any) -> UniRepLKNet:
    return _create("xl", 256, pretrained, _DEEP | kwargs)
