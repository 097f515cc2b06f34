"""RepLKNet: "Scaling Up Your Kernels to 31x31" (Ding et al., CVPR 2022, https://arxiv.org/abs/2203.06717).

Layers carry the names of the authors' checkpoints, so those load with no renaming.
"""

from collections.abc import Container, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import DropPath, create_classifier
from timm.models import (
    build_model_with_cfg,
    checkpoint_seq,
    generate_default_cfgs,
    register_model,
    resolve_pretrained_cfg,
)
from timm.models._features import feature_take_indices
from torch import Tensor, nn

from .merging import ConvBn, Mergeable, match_merged_form

FFN_RATIO = 4
# Residual branches start weak. At full strength, early training amplifies bf16 rounding about five times more.
BRANCH_GAIN = 0.1


class LargeKernel(Mergeable):
    """A large depthwise kernel and a small one beside it that eases training. They merge into `lkb_reparam`."""

    def __init__(self, channels: int, kernel_size: int, small_kernel: int | None, **factory: Any) -> None:
        super().__init__()
        if kernel_size % 2 == 0 or (small_kernel and (small_kernel % 2 == 0 or small_kernel > kernel_size)):
            raise ValueError(
                "kernel_sizes and small_kernel must be odd, and small_kernel no larger than any of kernel_sizes; "
                f"got {kernel_size} and {small_kernel}"
            )

        def branch(size: int) -> ConvBn:
            return ConvBn(channels, channels, size, depthwise=True, **factory)

        self.lkb_origin: ConvBn | None = branch(kernel_size)
        self.small_conv = branch(small_kernel) if small_kernel else None
        self.lkb_reparam: nn.Conv2d | None = None

    def forward(self, x: Tensor) -> Tensor:
        if self.lkb_reparam is not None:
            return self.lkb_reparam(x)
        assert self.lkb_origin is not None
        y = self.lkb_origin(x)
        return y if self.small_conv is None else y + self.small_conv(x)

    def is_merged_in(self, keys: Container[str], prefix: str) -> bool:
        return f"{prefix}lkb_reparam.weight" in keys

    @torch.no_grad()
    def reparameterize(self) -> None:
        if self.lkb_origin is None:
            return
        self.lkb_origin.reparameterize()
        large = self.lkb_origin.conv
        if self.small_conv is not None:
            self.small_conv.reparameterize()
            small = self.small_conv.conv
            assert large.bias is not None and small.bias is not None
            large.weight.add_(F.pad(small.weight, [(large.kernel_size[0] - small.kernel_size[0]) // 2] * 4))
            large.bias.add_(small.bias)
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
        return x + self.drop_path(self.pw2(self.act(self.large_kernel(self.pw1(self.prelkb_bn(x))))))

    def is_merged_in(self, keys: Container[str], prefix: str) -> bool:
        return f"{prefix}pw1.conv.bias" in keys and f"{prefix}prelkb_bn.weight" not in keys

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
        return x + self.drop_path(self.pw2(self.act(self.pw1(self.preffn_bn(x)))))

    def is_merged_in(self, keys: Container[str], prefix: str) -> bool:
        return f"{prefix}pw1.conv.bias" in keys and f"{prefix}preffn_bn.weight" not in keys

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
        self.grad_checkpointing = False
        self.blocks = nn.Sequential()
        for drop_path in drop_paths:
            self.blocks.append(LargeKernelBlock(channels, inner, kernel_size, small_kernel, drop_path, **factory))
            self.blocks.append(FeedForwardBlock(channels, drop_path, **factory))

    def forward(self, x: Tensor) -> Tensor:
        return checkpoint_seq(self.blocks, x) if self.grad_checkpointing else self.blocks(x)


class RepLKNet(nn.Module):
    """A stem that reduces by four, then stages with a halving transition between them. Defaults give RepLKNet-31B.

    Args:
        widths: Channels of each stage.
        depths: Block pairs of each stage.
        kernel_sizes: The large kernel of each stage.
        small_kernel: The kernel beside each large one; 0 or None for none.
        depthwise_ratio: Channels of the large kernels over those of their stage.
    """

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
    ) -> None:
        super().__init__()
        if not len(widths) == len(depths) == len(kernel_sizes) > 0:
            raise ValueError(
                f"widths, depths and kernel_sizes need one entry per stage, got {widths}, {depths} and {kernel_sizes}"
            )
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        self.in_chans = in_chans
        self.num_features = self.head_hidden_size = widths[-1]

        self.stem = nn.Sequential(
            ConvBn(in_chans, widths[0], 3, 2, relu=True, **factory),
            ConvBn(widths[0], widths[0], 3, depthwise=True, relu=True, **factory),
            ConvBn(widths[0], widths[0], relu=True, **factory),
            ConvBn(widths[0], widths[0], 3, 2, depthwise=True, relu=True, **factory),
        )
        self.stages = nn.ModuleList()
        self.transitions = nn.ModuleList()
        self.feature_info = []
        drop_paths = [drop_path_rate * pair / max(sum(depths) - 1, 1) for pair in range(sum(depths))]
        for index, (width, depth, kernel_size) in enumerate(zip(widths, depths, kernel_sizes, strict=True)):
            if index > 0:
                widen = ConvBn(widths[index - 1], width, relu=True, **factory)
                halve = ConvBn(width, width, 3, 2, depthwise=True, relu=True, **factory)
                self.transitions.append(nn.Sequential(widen, halve))
            rates, drop_paths = drop_paths[:depth], drop_paths[depth:]
            self.stages.append(Stage(width, int(width * depthwise_ratio), kernel_size, small_kernel, rates, **factory))
            self.feature_info.append({"num_chs": width, "reduction": 4 << index, "module": f"stages.{index}"})

        self.norm: nn.Module = nn.BatchNorm2d(self.num_features, **factory)
        self.head_drop = nn.Dropout(drop_rate)
        self.reset_classifier(num_classes, global_pool)

    def group_matcher(self, coarse: bool = False) -> dict[str, Any]:
        with_previous = (99999,)  # timm's mark for layers that join the group before them
        blocks = r"^stages\.(\d+)" if coarse else r"^stages\.(\d+)\.blocks\.(\d+)"
        return {
            "stem": r"^stem",
            "blocks": [(blocks, None), (r"^transitions\.(\d+)", with_previous), (r"^norm", with_previous)],
        }

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        for stage in self.modules():
            if isinstance(stage, Stage):
                stage.grad_checkpointing = enable

    def get_classifier(self) -> nn.Module:
        return self.head

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
        like = next(self.parameters())
        self.num_classes = num_classes
        self.global_pool: nn.Module
        self.head: nn.Module
        pool_type: Any = self.global_pool.pool_type if global_pool is None else global_pool
        self.global_pool, self.head = create_classifier(
            self.num_features, num_classes, pool_type, device=like.device, dtype=like.dtype
        )

    def reparameterize(self) -> None:
        """Merge every branch and fold every BatchNorm but the last, in place. Outputs in eval mode stay the same."""
        for layer in list(self.modules()):
            if isinstance(layer, Mergeable):
                layer.reparameterize()

    def forward_intermediates(
        self,
        x: Tensor,
        indices: int | list[int] | None = None,
        norm: bool = False,
        stop_early: bool = False,
        output_fmt: str = "NCHW",
        intermediates_only: bool = False,
    ) -> list[Tensor] | tuple[Tensor, list[Tensor]]:
        """The outputs of the chosen stages, as timm defines it. Only the last stage has a norm."""
        if output_fmt != "NCHW":
            raise ValueError(f"output_fmt must be 'NCHW', got {output_fmt!r}")
        taken, last_taken = feature_take_indices(len(self.stages), indices)
        intermediates = []
        x = self.stem(x)
        for index, stage in enumerate(self.stages[: last_taken + 1] if stop_early else self.stages):
            x = features = stage(self.transitions[index - 1](x) if index > 0 else x)
            if index == len(self.feature_info) - 1 and (norm or not intermediates_only):
                x = self.norm(x)
            if index in taken:
                intermediates.append(x if norm else features)
        return intermediates if intermediates_only else (x, intermediates)

    def prune_intermediate_layers(
        self, indices: int | list[int] = 1, prune_norm: bool = False, prune_head: bool = True
    ) -> list[int]:
        """Drop the layers that the chosen stages do not need."""
        taken, last_taken = feature_take_indices(len(self.stages), indices)
        self.stages = self.stages[: last_taken + 1]
        self.transitions = self.transitions[:last_taken]
        if prune_norm or last_taken < len(self.feature_info) - 1:
            self.norm = nn.Identity()
        if prune_head:
            self.reset_classifier(0, "")
        return taken

    def forward_features(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        for index, stage in enumerate(self.stages):
            x = stage(self.transitions[index - 1](x) if index > 0 else x)
        return self.norm(x)

    def forward_head(self, x: Tensor, pre_logits: bool = False) -> Tensor:
        x = self.head_drop(self.global_pool(x))
        return x if pre_logits else self.head(x)

    def forward(self, x: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(x))


def _record(size: int, drive_id: str | None = None, **fields: Any) -> dict[str, Any]:
    """Preprocessing and origin of one set of weights. From 384 pixels up the authors resize without cropping."""
    if drive_id:
        fields |= {"origin_url": f"https://drive.google.com/file/d/{drive_id}/view", "license": "mit"}
    if size >= 384:
        fields |= {"crop_pct": 1.0, "crop_mode": "squash"}
    return {
        "input_size": (3, size, size),
        "pool_size": (size // 32, size // 32),
        "first_conv": "stem.0.conv",
        "classifier": "head",
        "paper_ids": "arXiv:2203.06717",
        **fields,
    }


_HALVES = {"mean": (0.5, 0.5, 0.5), "std": (0.5, 0.5, 0.5)}

default_cfgs = generate_default_cfgs(
    {
        "replknet_nano.untrained": _record(64),
        "replknet_31b.in1k": _record(224, "1azQUiCxK9feYVkkrPqwVPBtNsTzDrX7S"),
        "replknet_31b.in1k_384": _record(384, "1vo-P3XB6mRLUeDzmgv90dOu73uCeLfZN"),
        "replknet_31b.in22k_ft_in1k": _record(224, "1DslZ2voXZQR1QoFY9KnbsHAeF84hzS0s"),
        "replknet_31b.in22k_ft_in1k_384": _record(384, "1Sc46BWdXXm2fVP-K_hKKU_W8vAB-0duX"),
        "replknet_31b.in22k": _record(224, "1PYJiMszZYNrkZOeYwjccvxX8UHMALB7z", num_classes=21841),
        "replknet_31l.in22k_ft_in1k_384": _record(384, "1JYXoNHuRvC33QV1pmpzMTKEni1hpWfBl"),
        "replknet_31l.in22k": _record(224, "16jcPsPwo5rko7ojWS9k_W-svHX-iFknY", num_classes=21841),
        "replknet_xl.meg73m_ft_in1k_320": _record(320, "1tPC60El34GntXByIRHb-z-Apm4Y5LX1T", **_HALVES),
        "replknet_xl.meg73m": _record(224, "1CBHAEUlCzoHfiAQmMIjZhDMAIyHUmAAj", **_HALVES),
    }
)


def _create_replknet(variant: str, pretrained: bool, **kwargs: Any) -> RepLKNet:
    if pretrained:
        record = resolve_pretrained_cfg(variant, kwargs.get("pretrained_cfg"), kwargs.get("pretrained_cfg_overlay"))
        if not (record.has_weights or record.state_dict):
            if not record.origin_url:
                raise RuntimeError(f"{variant} has no pretrained weights; train it, or pass a checkpoint")
            name = f"{variant}.{record.tag}"
            raise RuntimeError(
                f"the weights of {name} are on Google Drive only. Download {record.origin_url} and pass the file: "
                f"create_model({name!r}, checkpoint=FILE), or model.name={name} model.checkpoint=FILE"
            )
    stages = tuple(range(len(kwargs["widths"])))
    return build_model_with_cfg(
        RepLKNet,
        variant,
        pretrained,
        pretrained_filter_fn=match_merged_form,
        feature_cfg={"feature_cls": "getter", "out_indices": stages},
        **kwargs,
    )


@register_model
def replknet_nano(pretrained: bool = False, **kwargs: Any) -> RepLKNet:
    """Ours: the kernels of RepLKNet-31B in a network that trains on a CPU."""
    shape = {"widths": (16, 32, 64, 128), "depths": (1, 1, 1, 1)}
    return _create_replknet("replknet_nano", pretrained, **(shape | kwargs))


@register_model
def replknet_31b(pretrained: bool = False, **kwargs: Any) -> RepLKNet:
    return _create_replknet("replknet_31b", pretrained, **({"widths": (128, 256, 512, 1024)} | kwargs))


@register_model
def replknet_31l(pretrained: bool = False, **kwargs: Any) -> RepLKNet:
    return _create_replknet("replknet_31l", pretrained, **({"widths": (192, 384, 768, 1536)} | kwargs))


@register_model
def replknet_xl(pretrained: bool = False, **kwargs: Any) -> RepLKNet:
    shape = {
        "widths": (256, 512, 1024, 2048),
        "kernel_sizes": (27, 27, 27, 13),
        "small_kernel": None,
        "depthwise_ratio": 1.5,
    }
    return _create_replknet("replknet_xl", pretrained, **(shape | kwargs))
