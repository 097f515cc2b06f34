"""Layers that take a cheaper, equivalent form for inference: branches merged and BatchNorm folded."""

from abc import ABC, abstractmethod
from collections.abc import Container
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_weights

from ..ops import DepthwiseConv2d


class Mergeable(nn.Module, ABC):
    """A layer with a training form and a merged form, which differ in their state dict keys."""

    @abstractmethod
    def reparameterize(self) -> None:
        """Take the merged form, or stay in it. `timm.utils.reparameterize_model` calls this by name."""

    @abstractmethod
    def is_merged_in(self, keys: Container[str], prefix: str) -> bool:
        """Whether a state dict with these keys holds this layer, under `prefix`, in the merged form."""


def match_merged_form(state_dict: dict[str, Tensor], model: nn.Module) -> dict[str, Tensor]:
    """Merge the layers that `state_dict` holds merged, so that it loads. Has the signature of a timm filter."""
    for name, layer in list(model.named_modules()):
        if isinstance(layer, Mergeable) and layer.is_merged_in(state_dict, f"{name}."):
            layer.reparameterize()
    return state_dict


class ConvBn(Mergeable):
    """A bias-free convolution that keeps the map's size (up to its stride), BatchNorm, and optionally ReLU."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int = 1,
        stride: int = 1,
        *,
        depthwise: bool = False,
        relu: bool = False,
        **factory: Any,
    ) -> None:
        super().__init__()
        conv = DepthwiseConv2d if depthwise else nn.Conv2d
        self.conv = conv(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False, **factory)
        # Any: SyncBatchNorm, a frozen BatchNorm or, once folded, Identity may take its place.
        self.bn: Any = nn.BatchNorm2d(out_channels, **factory)
        self.act = nn.ReLU(inplace=True) if relu else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.act(self.bn(self.conv(x)))

    def is_merged_in(self, keys: Container[str], prefix: str) -> bool:
        return f"{prefix}conv.bias" in keys

    @torch.no_grad()
    def reparameterize(self) -> None:
        bn = self.bn
        if isinstance(bn, nn.Identity):
            return
        self.conv.weight, self.conv.bias = fuse_conv_bn_weights(
            self.conv.weight, None, bn.running_mean, bn.running_var, bn.eps, bn.weight, bn.bias
        )
        self.bn = nn.Identity()

    @torch.no_grad()
    def absorb_input_norm(self, bn: Any) -> nn.Identity:
        """Fold in the BatchNorm that feeds this 1x1 layer, and return its replacement.

        Exact only without padding, whose zeros the norm would not have shifted.
        """
        self.reparameterize()
        if not isinstance(bn, nn.Identity):
            scale = bn.weight * torch.rsqrt(bn.running_var + bn.eps)
            shift = bn.bias - bn.running_mean * scale
            weight = self.conv.weight
            # Not a matrix product, which autocast or TF32 would round.
            self.conv.bias = nn.Parameter(self.conv.bias + (weight.flatten(1) * shift).sum(1), weight.requires_grad)
            weight.mul_(scale[:, None, None])
        return nn.Identity()
