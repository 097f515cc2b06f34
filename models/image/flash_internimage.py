"""FlashInternImage: "Efficient Deformable ConvNets: Rethinking Dynamic and Sparse Operator for Vision Applications"
(Xiong et al., CVPR 2024).

https://arxiv.org/abs/2401.06197. Layers carry the names of the authors' checkpoints, so those load with no renaming.
That is why each norm has a number in a `Sequential`. Within a level, maps are (N, H, W, C).
"""

from collections import OrderedDict
from collections.abc import Container, Sequence
from typing import Any

import torch
from timm.layers import DropPath, LayerNorm2d, Mlp, calculate_drop_path_rates
from timm.models import generate_default_cfgs
from torch import Tensor, nn

from ...errors import InputError
from ...ops import DCNv4
from ...ops.dense import linear
from ...ops.norm.fusion import can_enter, norm_act, norm_for_linear
from ..checkpoints.records import weight_record
from ..layers.merging import Mergeable, fold_norm
from ..layers.norm_layer import NormLayer, replace_norms
from ..registry import register_model
from .classifier import (
    LAYER_NORM_EPS,
    Blocks,
    StagedClassifier,
    build_classifier,
    check_stages,
    initialise,
)

FFN_RATIO = 4
HEAD_RATIO = 1.5


def _norm(channels: int, **factory: Any) -> nn.Module:
    return nn.Sequential(nn.LayerNorm(channels, LAYER_NORM_EPS, **factory))


def _norm_2d(channels: int, **factory: Any) -> nn.Module:
    return nn.Sequential(nn.Identity(), LayerNorm2d(channels, LAYER_NORM_EPS, **factory))


class ChannelsLast(nn.Sequential):
    """Runs layers for (N, C, H, W) maps on (N, H, W, C) ones."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


def _before_linear(norm: Any, x: Tensor) -> Tensor:
    return norm_for_linear(norm[0], x) if can_enter(norm, nn.Sequential, x) and len(norm) == 1 else norm(x)


def _named(**layers: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(layers))


class Block(nn.Module):
    """DCNv4 and then a feed-forward network. With a `layer_scale`, each one's norm follows it, and is scaled."""

    def __init__(
        self, dcn: DCNv4, output_bias: bool, layer_scale: float | None, drop_path: float, **factory: Any
    ) -> None:
        super().__init__()
        channels = dcn.channels
        self.post_norm = layer_scale is not None
        if layer_scale is not None:
            self.add_layer_scale(channels, layer_scale, **factory)
        self.norm1 = _norm(channels, **factory)
        self.dcn = dcn
        self.norm2 = _norm(channels, **factory)
        self.mlp = Mlp(channels, FFN_RATIO * channels, bias=(True, output_bias), **factory)
        self.drop_path = DropPath(drop_path)

    def add_layer_scale(self, channels: int, scale: float, **factory: Any) -> None:
        self.gamma1 = nn.Parameter(torch.full((channels,), float(scale), **factory))
        self.gamma2 = nn.Parameter(torch.full((channels,), float(scale), **factory))

    def _sample(self, x: Tensor) -> Tensor:
        return self.dcn(x.flatten(1, 2), x.shape[1:3]).view(x.shape)

    def _mix_channels(self, x: Tensor) -> Tensor:
        mlp = self.mlp
        if not can_enter(mlp, Mlp, x):
            return mlp(x)
        return mlp.drop2(linear(mlp.fc2, mlp.norm(mlp.drop1(mlp.act(linear(mlp.fc1, x))))))

    def forward(self, x: Tensor) -> Tensor:
        if self.post_norm:
            x = self._add_scaled(x, self.norm1(self._sample(x)), self.gamma1)
            return self._add_scaled(x, self.norm2(self._mix_channels(x)), self.gamma2)
        if hasattr(self, "gamma1"):
            x = self._add_scaled(x, self._sample(_before_linear(self.norm1, x)), self.gamma1)
            return self._add_scaled(x, self._mix_channels(_before_linear(self.norm2, x)), self.gamma2)
        x = x + self.drop_path(self._sample(_before_linear(self.norm1, x)))
        return x + self.drop_path(self._mix_channels(_before_linear(self.norm2, x)))

    def _add_scaled(self, x: Tensor, y: Tensor, gamma: Tensor) -> Tensor:
        x, y = x.permute(0, 3, 1, 2), y.permute(0, 3, 1, 2)
        return norm_act(None, y, residual=x, drop_path=self.drop_path, layer_scale=gamma).permute(0, 2, 3, 1)


class Level(nn.Module):
    """A stage. It also holds `downsample`, which the network runs on the way into the next."""

    def __init__(self, blocks: Sequence[Block], channels: int, next_channels: int | None, **factory: Any) -> None:
        super().__init__()
        self.blocks = Blocks(*blocks)
        self.norm = nn.Identity() if blocks[0].post_norm else _norm(channels, **factory)
        self.output = nn.Identity()  # to torch.fx, a level's name stands for the last of its layers to run
        self.downsample: nn.Module = nn.Identity()
        if next_channels is not None:
            conv = nn.Conv2d(channels, next_channels, 3, 2, 1, bias=False, **factory)
            self.downsample = _named(conv=conv, norm=_norm_2d(next_channels, **factory))

    def forward(self, x: Tensor) -> Tensor:
        return self.output(self.norm(self.blocks(x.permute(0, 2, 3, 1))).permute(0, 3, 1, 2))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not hasattr(self, "output"):  # pickled by release 0.1.0
            self.output = nn.Identity()


class ConvHead(nn.Sequential, Mergeable):
    """Widens the last map before it is pooled."""

    def __init__(self, in_channels: int, out_channels: int, **factory: Any) -> None:
        conv = nn.Conv2d(in_channels, out_channels, 1, bias=False, **factory)
        super().__init__(conv, nn.Sequential(nn.BatchNorm2d(out_channels, **factory)), nn.GELU())

    def is_merged_in(self, keys: Container[str], prefix: str) -> bool:
        return f"{prefix}0.bias" in keys

    def reparameterize(self) -> None:
        self.set_submodule("1.0", fold_norm(self[0], self.get_submodule("1.0")))


class FlashInternImage(StagedClassifier):
    """Defaults give FlashInternImage-T. Any image size works.

    Args:
        widths: Channels of each level.
        depths: Blocks of each level.
        group_channels: Channels that share offsets and weights in DCNv4.
        offset_scale: Scales DCNv4's window and its offsets.
        dw_kernel_size: Predict offsets and weights through a depthwise convolution of this size.
        output_bias: Whether each residual branch ends with a bias.
        layer_scale: Put each norm after its branch, with this initial scale. `None` puts it before.
        output_stride: 8, 16 or 32. Later stages are dilated in place of halving the map.
        norm_layer: Takes the place of every norm. It gets (N, C, H, W) maps.
    """

    def __init__(
        self,
        widths: Sequence[int] = (64, 128, 256, 512),
        depths: Sequence[int] = (4, 4, 18, 4),
        group_channels: int = 16,
        offset_scale: float = 1.0,
        dw_kernel_size: int | None = None,
        output_bias: bool = False,
        layer_scale: float | None = None,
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
        check_stages(widths=widths, depths=depths)
        if min(depths) < 1:
            raise InputError(f"depths must be at least 1, got {depths}")
        if group_channels < 1 or any(width % group_channels for width in widths):
            raise InputError(f"group_channels must divide each of the widths {widths}, got {group_channels}")
        super().__init__(widths, in_chans, drop_rate)
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        for index, info in enumerate(self.feature_info):
            info["module"] = f"levels.{index}.output"

        def block(width: int, drop_path: float) -> Block:
            sampling: dict[str, Any] = {"offset_scale": offset_scale, "dw_kernel_size": dw_kernel_size}
            dcn = DCNv4(width, group=width // group_channels, output_bias=output_bias, **sampling, **factory)
            return Block(dcn, output_bias, layer_scale, drop_path, **factory)

        self.patch_embed = _named(
            conv1=nn.Conv2d(in_chans, widths[0] // 2, 3, 2, 1, **factory),
            norm1=_norm_2d(widths[0] // 2, **factory),
            act=nn.GELU(),
            conv2=nn.Conv2d(widths[0] // 2, widths[0], 3, 2, 1, **factory),
            norm2=_norm_2d(widths[0], **factory),
        )
        all_rates: Any = calculate_drop_path_rates(drop_path_rate, list(depths), stagewise=True)
        self.levels = nn.ModuleList(
            Level([block(width, rate) for rate in rates], width, next_width, **factory)
            for width, next_width, rates in zip(widths, [*widths[1:], None], all_rates, strict=True)
        )
        self.num_features = self.head_hidden_size = int(HEAD_RATIO * widths[-1])
        self.conv_head: nn.Module = ConvHead(widths[-1], self.num_features, **factory)
        self.reset_classifier(num_classes, global_pool)
        for name, layer in self.named_modules():
            if isinstance(layer, nn.Linear) and ".dcn." not in name:
                initialise(layer)
        self._limit_stride(output_stride)
        if norm_layer:
            self._use_norm_layer(norm_layer)

    def add_layer_scale(self) -> None:
        """Give each branch that has no scale one that starts at 1, as the authors' segmentation model has."""
        for block in self.modules():
            if isinstance(block, Block) and not hasattr(block, "gamma1"):
                like = block.dcn.offset_mask.weight
                block.add_layer_scale(block.dcn.channels, 1.0, device=like.device, dtype=like.dtype)

    def _use_norm_layer(self, norm_layer: NormLayer) -> None:
        for name, layer in list(self.named_modules()):
            if isinstance(layer, nn.Sequential) and type(layer[0]) is nn.LayerNorm:
                self.set_submodule(name, ChannelsLast(*layer))
        replace_norms(self, (nn.LayerNorm, nn.BatchNorm2d), norm_layer)

    @property
    def stages(self) -> nn.ModuleList:  # type: ignore[override]
        return self.levels

    def _run_stage(self, index: int, x: Tensor) -> Tensor:
        return self.levels[index](self._way_in(index)(x))

    def _way_in(self, index: int) -> Any:
        return self.levels[index - 1].downsample if index else self.patch_embed

    def _keep_stages(self, count: int) -> None:
        if count < len(self.levels):
            self.levels, self.conv_head = self.levels[:count], nn.Identity()
            self.levels[-1].downsample = nn.Identity()

    def _norm_features(self, x: Tensor) -> Tensor:
        return self.conv_head(x)

    def forward_intermediates(
        self,
        x: Tensor,
        indices: int | list[int] | None = None,
        norm: bool = False,
        stop_early: bool = False,
        output_fmt: str = "NCHW",
        intermediates_only: bool = False,
    ) -> list[Tensor] | tuple[Tensor, list[Tensor]]:
        """`norm` changes nothing: a level that has a norm includes it, and `conv_head` belongs to no level."""
        return super().forward_intermediates(x, indices, False, stop_early, output_fmt, intermediates_only)

    def prune_intermediate_layers(
        self, indices: int | list[int] = 1, prune_norm: bool = False, prune_head: bool = True
    ) -> list[int]:
        if prune_head:
            self.conv_head = nn.Identity()
        return super().prune_intermediate_layers(indices, prune_norm, prune_head)

    def group_matcher(self, coarse: bool = False) -> dict[str, Any]:
        # A level's closing layers come after any of its blocks.
        fine = [(r"^levels\.(\d+)\.blocks\.(\d+)", None), (r"^levels\.(\d+)\.", (99999,))]
        return {"stem": r"^patch_embed\.", "blocks": r"^levels\.(\d+)" if coarse else fine}


def _record(size: int, file: str | None = None) -> dict[str, Any]:
    fields = {"first_conv": "patch_embed.conv1", "paper_ids": "arXiv:2401.06197", "crop_mode": "center"}
    if file:
        fields |= {
            "hf_hub_id": "OpenGVLab/DCNv4",
            "hf_hub_filename": file,
            "origin_url": "https://github.com/OpenGVLab/DCNv4",
            "license": "mit",
        }
    return weight_record(size, crop_pct=1.0, **fields)


default_cfgs = generate_default_cfgs(
    {
        "flash_internimage_nano.untrained": _record(64),
        "flash_internimage_t.in1k": _record(224, "flash_intern_image_t_1k_224.pth"),
        "flash_internimage_s.in1k": _record(224, "flash_intern_image_s_1k_224.pth"),
        "flash_internimage_b.in1k": _record(224, "flash_intern_image_b_1k_224.pth"),
        "flash_internimage_l.in22k_ft_in1k_384": _record(384, "flash_internimage_l_22kto1k_384.pth"),
    }
)

_POST_NORM = {"depths": (4, 4, 21, 4), "dw_kernel_size": 3, "layer_scale": 1e-5}


def _create(variant: str, width: int, pretrained: bool, arguments: dict[str, Any]) -> FlashInternImage:
    widths = {"widths": (width, 2 * width, 4 * width, 8 * width)}
    return build_classifier(FlashInternImage, f"flash_internimage_{variant}", pretrained, **(widths | arguments))


@register_model
def flash_internimage_nano(pretrained: bool = False, **kwargs: Any) -> FlashInternImage:
    """Ours: a network of these blocks that trains on a CPU."""
    return _create("nano", 16, pretrained, {"depths": (1, 1, 1, 1), "group_channels": 8, "dw_kernel_size": 3} | kwargs)


@register_model
def flash_internimage_t(pretrained: bool = False, **kwargs: Any) -> FlashInternImage:
    return _create("t", 64, pretrained, kwargs)


@register_model
def flash_internimage_s(pretrained: bool = False, **kwargs: Any) -> FlashInternImage:
    return _create("s", 80, pretrained, _POST_NORM | kwargs)


@register_model
def flash_internimage_b(pretrained: bool = False, **kwargs: Any) -> FlashInternImage:
    return _create("b", 112, pretrained, _POST_NORM | {"offset_scale": 0.5} | kwargs)


@register_model
def flash_internimage_l(pretrained: bool = False, **kwargs: Any) -> FlashInternImage:
    shape = {"depths": (5, 5, 22, 5), "offset_scale": 2.0, "output_bias": True}
    return _create("l", 160, pretrained, _POST_NORM | shape | kwargs)
