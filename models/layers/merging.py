"""Layers that take a cheaper, equivalent form for inference: branches merged and BatchNorm folded."""

from abc import ABC, abstractmethod
from collections.abc import Container, Sequence
from typing import Any

import torch
from timm.layers import Conv2dSame, to_2tuple
from torch import Tensor, nn

from ...errors import InputError
from ...ops import DepthwiseConv2d
from ...ops.norm import library_layers
from ...ops.norm.fusion import can_enter, norm_act, sum_branches
from .matrix_product import convolve, convolve_relu

library_layers.find_classes()  # also for models that are unpickled, or built without `accelerate`


class Mergeable(nn.Module, ABC):
    """A layer with a training form and a merged form, which differ in their state dict keys."""

    @abstractmethod
    def reparameterize(self) -> None:
        """Take the merged form, or stay in it. `timm.utils.reparameterize_model` calls this by name."""

    @abstractmethod
    def is_merged_in(self, keys: Container[str], prefix: str) -> bool:
        """Whether a state dict with these keys holds this layer, under `prefix`, in the merged form."""

    def side_branches(self) -> list[nn.Module]:
        """The convolutions that merging adds into a larger one."""
        return []

    def norms_to_fold(self) -> list[nn.Module]:
        """The norms that merging removes, if a user's `norm_layer` can have made them."""
        return []


def match_merged_form(state_dict: dict[str, Tensor], model: nn.Module) -> dict[str, Tensor]:
    """Merge the layers that `state_dict` holds merged, so that it loads."""
    for name, layer in list(model.named_modules()):
        if isinstance(layer, Mergeable) and layer.is_merged_in(state_dict, f"{name}."):
            layer.reparameterize()
    return state_dict


def is_plain_convolution(layer: nn.Module) -> bool:
    """Whether `layer` convolves with its weight as it stands, unlike one that standardises or masks it first."""
    if not isinstance(layer, (nn.Conv1d, nn.Conv2d, nn.Conv3d)) or _recomputes_parameters(layer):
        return False
    return isinstance(layer, Conv2dSame) or type(layer).forward.__module__ == nn.Conv2d.__module__


def _recomputes_parameters(layer: nn.Module) -> bool:
    """Pruning, parametrizations and `weight_norm` all take a parameter's name for a tensor made on every call."""
    return not {"weight", "bias"} <= layer._parameters.keys()


def check_can_absorb(layer: nn.Module) -> None:
    """Merging changes weights in place, which any other layer would lose without a sign."""
    if not (is_plain_convolution(layer) or (type(layer) is nn.Linear and not _recomputes_parameters(layer))):
        raise InputError(
            f"cannot merge into a {type(layer).__name__} that is pruned, parametrized or wrapped; make its weight "
            "permanent first, as torch.nn.utils.prune.remove and parametrize.remove_parametrizations do"
        )


def check_can_fold(norm: nn.Module) -> None:
    """In eval mode the norm must be a fixed scale and shift, and no more. timm's may end with an activation."""
    is_fixed = getattr(norm, "running_var", None) is not None and hasattr(norm, "eps")
    is_all = all(isinstance(part, nn.Identity) for part in norm.children())
    if not (isinstance(norm, nn.Identity) or (is_fixed and is_all)):
        raise InputError(
            f"cannot fold a {type(norm).__name__}: merging needs norms with running statistics and no activation"
        )


def fold_norm(layer: Any, bn: Any) -> nn.Identity:
    """Fold the BatchNorm that follows a convolution or linear layer into it, and return the norm's replacement."""
    check_can_fold(bn)
    fold_statistics(layer, bn)
    return nn.Identity()


@torch.no_grad()
def fold_statistics(layer: Any, bn: Any) -> None:
    """Only the scale and shift of `bn`. The caller keeps whatever else it does."""
    check_can_absorb(layer)
    if not isinstance(bn, nn.Identity):
        scale, shift = _scale_and_shift(bn)
        weight = layer.weight
        bias = shift if layer.bias is None else shift + layer.bias * scale
        layer.bias = nn.Parameter(bias.to(weight.dtype), weight.requires_grad)
        weight.mul_(scale.reshape(-1, *[1] * (weight.ndim - 1)))


def _scale_and_shift(bn: Any) -> tuple[Tensor, Tensor]:
    scale = torch.rsqrt(bn.running_var + bn.eps) * (1 if bn.weight is None else bn.weight)
    return scale, (0 if bn.bias is None else bn.bias) - bn.running_mean * scale


@torch.no_grad()
def add_branch(main: Any, branch: Any) -> None:
    """Add a parallel convolution, which may be dilated, around the centre of `main`. Both need a bias."""
    taps = []
    for axis, (room, size) in enumerate(zip(main.kernel_size, branch.kernel_size, strict=True)):
        step = branch.dilation[axis] // main.dilation[axis] if size > 1 else 1
        start = room // 2 - step * (size // 2)
        taps.append(slice(start, room - start, step))
    main.weight[:, :, *taps] += branch.weight
    main.bias += branch.bias


class ConvBn(Mergeable):
    """A bias-free convolution that keeps the map's size (up to its stride), BatchNorm, and optionally ReLU."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | tuple[int, int] = 1,
        stride: int = 1,
        *,
        depthwise: bool = False,
        relu: bool = False,
        **factory: Any,
    ) -> None:
        super().__init__()
        conv = DepthwiseConv2d if depthwise else nn.Conv2d
        height, width = to_2tuple(kernel_size)
        padding = (height // 2, width // 2)
        self.conv = conv(in_channels, out_channels, kernel_size, stride, padding, bias=False, **factory)
        # Any: SyncBatchNorm, a frozen BatchNorm or, once folded, Identity may take its place.
        self.bn: Any = nn.BatchNorm2d(out_channels, **factory)
        self.act = nn.ReLU(inplace=True) if relu else None

    def forward(self, x: Tensor) -> Tensor:
        if self.act is not None and can_enter(self.bn, nn.Identity, x):
            return convolve_relu(self.conv, self.act, x)
        return norm_act(self.bn, convolve(self.conv, x), self.act)

    def is_merged_in(self, keys: Container[str], prefix: str) -> bool:
        return f"{prefix}conv.bias" in keys

    def norms_to_fold(self) -> list[nn.Module]:
        return [self.bn]

    def reparameterize(self) -> None:
        self.bn = fold_norm(self.conv, self.bn)

    @torch.no_grad()
    def absorb_input_norm(self, bn: Any) -> nn.Identity:
        """Fold in the BatchNorm that feeds this 1x1 layer, and return its replacement.

        Exact only without padding, whose zeros the norm would not have shifted.
        """
        check_can_fold(bn)
        self.reparameterize()
        if not isinstance(bn, nn.Identity):
            scale, shift = _scale_and_shift(bn)
            weight, bias = self.conv.weight, self.conv.bias
            assert bias is not None
            # Not a matrix product, which autocast or TF32 would round.
            self.conv.bias = nn.Parameter(bias + (weight.flatten(1) * shift).sum(1), weight.requires_grad)
            weight.mul_(scale.reshape(-1, *[1] * (weight.ndim - 2)))
        return nn.Identity()


def conv_norm_act(layer: Any, x: Tensor, act: nn.Module | None = None, **epilogue: Any) -> Tensor:
    """`norm_act(None, layer(x), act, **epilogue)`, fused into the BatchNorm of a `ConvBn` that has no activation."""
    if can_enter(layer, ConvBn, x) and layer.act is None:
        return norm_act(layer.bn, convolve(layer.conv, x), act, **epilogue)
    return norm_act(None, layer(x), act, **epilogue)


def sum_layers(layers: Sequence[Any], x: Tensor, act: nn.Module | None = None, **layout: Any) -> Tensor:
    """`act` of the sum of the layers' outputs. Depthwise `ConvBn` layers run as one operator."""
    if all(can_enter(layer, ConvBn, x) and layer.act is None for layer in layers):
        return sum_branches([(layer.conv, layer.bn) for layer in layers], x, act, **layout)
    total = layers[0](x)
    for layer in layers[1:]:
        total = total + layer(x)
    return total if act is None else act(total)
