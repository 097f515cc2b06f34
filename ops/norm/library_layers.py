"""timm's and torchvision's norm layers on our kernels, and timm's ConvNeXt and MONAI's MedNeXt blocks.

Their classes are looked up only in modules that are already imported, so the operators depend on none of the libraries.
"""

import sys
from typing import Any

import torch
from torch import Tensor, nn

from .. import dense, modes
from ..subclassing import Mixin, subclass
from . import fusion, module, per_sample
from .operator import is_channels_last

_MEDNEXT = "monai.networks.blocks.mednext_block"
_MLPS: set[type] = set()


class FusedLayer(module.FusedLayer):
    def forward(self, x: Tensor) -> Tensor:  # timm's name for the argument
        return super().forward(x)


class FusedBatchNormAct(FusedLayer):
    def attempt(self: Any, input: Tensor) -> Tensor | None:
        self._check_input_dim(input)
        return _with_activation(self, lambda activation: fusion.attempt_batch_norm(self, input, activation))


class FusedGroupNorm(FusedLayer, module.FusedGroupNorm):
    pass


class FusedGroupNormAct(FusedGroupNorm):
    def attempt(self: Any, input: Tensor, activation: str = "none") -> Tensor | None:
        return _with_activation(self, lambda activation: module.FusedGroupNorm.attempt(self, input, activation))


class FusedLayerNorm(FusedLayer, module.FusedLayerNorm):
    pass


class FusedLayerNorm2d(FusedLayer):
    def attempt(self, input: Tensor) -> Tensor | None:
        output = fusion.attempt_layer_norm(self, input.permute(0, 2, 3, 1), modes.float32_under_autocast(input))
        return None if output is None else output.permute(0, 3, 1, 2)


class FusedResponseNorm(FusedLayer):
    def attempt(self: Any, input: Tensor) -> Tensor | None:
        if input.dim() != 4:
            return None
        dtype = torch.promote_types(input.dtype, self.weight.dtype)
        output = fusion.attempt_response_norm(
            input.movedim(self.channel_dim, 1), self.weight, self.bias, self.eps, dtype
        )
        return None if output is None else output.movedim(1, self.channel_dim)


class FusedConvNeXtBlock(Mixin):
    """Its norm rounds for the layer that follows, and its scale, drop path and sum are one pass."""

    # What the `forward` that this one restates refers to. A timm whose block does more keeps its own.
    KNOWN_NAMES = frozenset(
        ("conv_dw", "use_conv_mlp", "norm", "mlp", "permute", "gamma", "mul", "reshape", "drop_path", "shortcut")
    )

    def __setstate__(self, state: Any) -> None:
        find_classes()  # this process may never call `accelerate`
        super().__setstate__(state)  # type: ignore[misc]

    def forward(self: Any, x: Tensor) -> Tensor:
        if self.use_conv_mlp or not fusion.uses_kernels(x) or not _starts_with_linear(self.mlp):
            return super().forward(x)  # type: ignore[misc]
        y = self.mlp(fusion.norm_for_linear(self.norm, self.conv_dw(x).permute(0, 2, 3, 1))).permute(0, 3, 1, 2)
        if self.gamma is None:
            return self.drop_path(y) + self.shortcut(x)
        return fusion.norm_act(None, y, residual=self.shortcut(x), drop_path=self.drop_path, layer_scale=self.gamma)


class FusedMedNeXtBlock(Mixin):
    """Its norm feeds the 1x1 layers in channels-last and 16 bits, and its sum goes back to the input's layout."""

    _restates = "MedNeXtBlock"
    KNOWN_NAMES = frozenset(("conv1", "norm", "conv2", "act", "conv3", "do_res", "dim", "torch", "mean")) | {
        f"global_resp_{name}" for name in ("norm", "gamma", "beta")
    }

    def forward(self: Any, x: Tensor) -> Tensor:
        norm, widen, narrow = self.norm, self.conv2, self.conv3
        is_plain = (
            fusion.can_enter(norm, module.GroupNorm, x) and fusion.is_pointwise(widen) and fusion.is_pointwise(narrow)
        )
        if (
            not is_plain
            or self.global_resp_norm
            or x.dim() != widen.weight.dim()
            or modes.autocast_dtype(x).itemsize != 2
        ):
            return super().forward(x)  # type: ignore[misc]
        y, residual = self.conv1(x), x if self.do_res else None
        channels_last = is_channels_last(y if residual is None else residual)
        options = per_sample.Options(norm.num_groups, norm.eps, "none", y.dtype, channels_last=True)
        normalised = per_sample.GROUP_NORM.attempt((y, norm.weight, norm.bias), options)
        y = dense.pointwise(narrow, self.act(dense.pointwise(widen, norm(y) if normalised is None else normalised)))
        if channels_last:
            return y if residual is None else residual + y
        output = fusion.attempt_batch_norm(None, y, "none", residual, channels_last=False)
        return (y.contiguous() if residual is None else residual + y) if output is None else output


def _starts_with_linear(mlp: Any) -> bool:
    return type(mlp) in _MLPS and type(mlp.fc1) is nn.Linear


def _with_activation(layer: Any, attempt: Any) -> Tensor | None:
    """These layers end with `drop` and `act`."""
    drop, act = layer.drop, layer.act
    if fusion.activation_name(drop) == "none" and (activation := fusion.activation_name(act)):
        return attempt(activation)
    output = attempt("none")
    return None if output is None else act(drop(output))


_MIXINS = {
    "timm.layers.BatchNormAct2d": FusedBatchNormAct,
    "timm.layers.SyncBatchNormAct": FusedBatchNormAct,
    "timm.layers.GroupNorm": FusedGroupNorm,
    "timm.layers.GroupNorm1": FusedGroupNorm,
    "timm.layers.GroupNormAct": FusedGroupNormAct,
    "timm.layers.LayerNorm": FusedLayerNorm,
    "timm.layers.LayerNorm2d": FusedLayerNorm2d,
    "timm.layers.grn.GlobalResponseNorm": FusedResponseNorm,
    "torchvision.models.convnext.LayerNorm2d": FusedLayerNorm2d,
}


def find_classes() -> dict[type, type]:
    """The mixin for each class that has one. It also makes timm's simpler layers known to `fusion`."""
    mixins: dict[type, type] = {found: mixin for path, mixin in _MIXINS.items() if (found := _imported(path))}
    block = _imported("timm.models.convnext.ConvNeXtBlock")
    if block and FusedConvNeXtBlock.KNOWN_NAMES.issuperset(block.forward.__code__.co_names):
        mixins[block] = FusedConvNeXtBlock
    block = _imported(f"{_MEDNEXT}.MedNeXtBlock")
    if block and FusedMedNeXtBlock.KNOWN_NAMES.issuperset(block.forward.__code__.co_names):
        blocks = (_imported(f"{_MEDNEXT}.MedNeXt{kind}Block") for kind in ("", "Down", "Up"))
        mixins |= dict.fromkeys(filter(None, blocks), FusedMedNeXtBlock)
    if layers := _imported("timm.layers"):
        fusion.ACTIVATIONS[layers.activations.GELU] = "gelu"
        fusion.DROP_PATHS.add(layers.DropPath)
        fusion.LAYER_NORMS.update((layers.LayerNorm, subclass(FusedLayerNorm, layers.LayerNorm)))
        _MLPS.update((layers.Mlp, layers.GlobalResponseNormMlp))
    return mixins


def _imported(path: str) -> Any:
    module_name, _, name = path.rpartition(".")
    return getattr(sys.modules.get(module_name), name, None)
