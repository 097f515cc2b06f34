"""What our image classifiers share: timm's interface over a list of stages, and the body of their entry points."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from timm.layers import create_classifier, trunc_normal_
from timm.models import build_model_with_cfg, checkpoint_seq, resolve_pretrained_cfg
from timm.models._features import feature_take_indices
from torch import Tensor, nn

from ...errors import InputError
from ...ops import accelerate
from ...ops.modes import autocast_dtype, is_transformed
from ...ops.norm.fusion import uses_kernels
from ...ops.norm.operator import is_channels_last
from ..checkpoints.download import check_downloadable, fetch_weights
from ..checkpoints.loading import load_weights, try_layouts
from ..checkpoints.records import layer_names
from ..layers.dilation import dilate
from ..layers.merging import Mergeable, check_can_absorb, check_can_fold
from .features import extract_features

LAYER_NORM_EPS = 1e-6
OUTPUT_STRIDES = (8, 16, 32)


class Blocks(nn.Sequential):
    """A run of blocks, which can recompute each one during backward in place of keeping its activations."""

    grad_checkpointing = False

    def forward(self, x: Tensor) -> Tensor:
        return checkpoint_seq(self, x) if self.grad_checkpointing else super().forward(x)


class StagedClassifier(nn.Module, ABC):
    """Stages that each work at half the size of the one before, then a pooled linear head.

    A subclass fills `stages`, and ends its constructor with `reset_classifier`.
    """

    stages: nn.ModuleList
    norm: nn.Module
    global_pool: nn.Module
    head: nn.Module
    gains_from_channels_last = False  # on our GPU kernels in 16 bits, where the stages then run in that format

    def __init__(self, widths: Sequence[int], in_chans: int, drop_rate: float, stem_stride: int = 4) -> None:
        super().__init__()
        self.in_chans = in_chans
        self.num_features = self.head_hidden_size = widths[-1]
        self.feature_info: list[dict[str, Any]] = [
            {"num_chs": width, "reduction": stem_stride << index, "module": f"stages.{index}"}
            for index, width in enumerate(widths)
        ]
        self.head_drop = nn.Dropout(drop_rate)

    @abstractmethod
    def _run_stage(self, index: int, x: Tensor) -> Tensor:
        """From the image, or the output of the stage before, to this stage's output."""

    @abstractmethod
    def _keep_stages(self, count: int) -> None:
        """Drop the later stages and the layers that lead into them."""

    def _way_in(self, index: int) -> nn.Module:
        """The layers that halve the map before this stage, which is not the first. `_limit_stride` needs them."""
        raise NotImplementedError

    def _limit_stride(self, output_stride: int | None) -> None:
        """Dilate the stages whose maps would be coarser than `output_stride`."""
        if output_stride is None:
            return
        if output_stride not in OUTPUT_STRIDES:
            raise InputError(f"output_stride must be 8, 16 or 32, got {output_stride!r}")
        coarser = [index for index, info in enumerate(self.feature_info) if info["reduction"] > output_stride]
        dilate(part for index in coarser for part in (self._way_in(index), self.stages[index]))
        for index in coarser:
            self.feature_info[index]["reduction"] = output_stride

    def _norm_features(self, x: Tensor) -> Tensor:
        """What follows the last stage, before pooling."""
        return x

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        for blocks in self.modules():
            if isinstance(blocks, Blocks):
                blocks.grad_checkpointing = enable

    def get_classifier(self) -> nn.Module:
        return self.head

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
        like = next(self.parameters())
        self.num_classes = num_classes
        pool_type: Any = self.global_pool.pool_type if global_pool is None else global_pool
        self.global_pool, head = create_classifier(
            self.head_hidden_size, num_classes, pool_type, device=like.device, dtype=like.dtype
        )
        self._set_head(head)

    def _set_head(self, head: nn.Module) -> None:
        self.head = head

    def reparameterize(self) -> None:
        """Merge every branch and fold BatchNorm, in place. Outputs in eval mode stay the same."""
        mergeable = [layer for layer in self.modules() if isinstance(layer, Mergeable)]
        for part in nn.ModuleList(mergeable).modules():  # refuse before anything has changed
            if isinstance(part, (nn.Conv2d, nn.Conv3d, nn.Linear)):
                check_can_absorb(part)
        for layer in mergeable:
            for norm in layer.norms_to_fold():
                check_can_fold(norm)
        for layer in mergeable:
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
        """The outputs of the chosen stages, as timm defines it. At most the last stage has a norm."""
        if output_fmt != "NCHW":
            raise InputError(f"output_fmt must be 'NCHW', got {output_fmt!r}")
        taken, last_taken = feature_take_indices(len(self.stages), indices)
        intermediates = []
        x, restore = self._in_fastest_layout(x)
        for index in range(last_taken + 1 if stop_early else len(self.stages)):
            x = features = self._run_stage(index, x)
            if index == len(self.feature_info) - 1 and (norm or not intermediates_only):
                x = self._norm_features(x)
            if index in taken:
                intermediates.append(restore(x if norm else features))
        return intermediates if intermediates_only else (restore(x), intermediates)

    def prune_intermediate_layers(
        self, indices: int | list[int] = 1, prune_norm: bool = False, prune_head: bool = True
    ) -> list[int]:
        """Drop the layers that the chosen stages do not need."""
        taken, last_taken = feature_take_indices(len(self.stages), indices)
        self._keep_stages(last_taken + 1)
        if prune_norm or last_taken < len(self.feature_info) - 1:
            self.norm = nn.Identity()
        if prune_head:
            self.reset_classifier(0, "")
        return taken

    def forward_features(self, x: Tensor) -> Tensor:
        x, restore = self._in_fastest_layout(x)
        for index in range(len(self.stages)):
            x = self._run_stage(index, x)
        return restore(self._norm_features(x))

    def _in_fastest_layout(self, x: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """Also gives what puts a map back into the layout that the caller expects."""
        gains = self.gains_from_channels_last and uses_kernels(x) and autocast_dtype(x).itemsize == 2
        if not gains or x.dim() != 4 or is_channels_last(x) or is_transformed():
            return x, lambda features: features
        return x.clone(memory_format=torch.channels_last), lambda features: features.contiguous()

    def forward_head(self, x: Tensor, pre_logits: bool = False) -> Tensor:
        x = self.head_drop(self._pool(x))
        return x if pre_logits else self.head(x)

    def _pool(self, x: Tensor) -> Tensor:
        return self.global_pool(x)

    def forward(self, x: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(x))


class ConvNeXtLayout(StagedClassifier):
    """ConvNeXt's plan and layer names: a downsampling layer before each stage, and LayerNorm after the pooling."""

    def __init__(
        self,
        widths: Sequence[int],
        downsample_layers: Iterable[nn.Module],
        stages: Iterable[Iterable[nn.Module]],
        num_classes: int,
        in_chans: int,
        global_pool: str,
        drop_rate: float,
        **factory: Any,
    ) -> None:
        super().__init__(widths, in_chans, drop_rate)
        self.downsample_layers = nn.ModuleList(downsample_layers)
        self.stages = nn.ModuleList(Blocks(*blocks) for blocks in stages)
        self.norm = nn.LayerNorm(self.num_features, LAYER_NORM_EPS, **factory)
        self.reset_classifier(num_classes, global_pool)
        for layer in self.modules():
            if isinstance(layer, (nn.Conv2d, nn.Linear)):
                initialise(layer)

    def _run_stage(self, index: int, x: Tensor) -> Tensor:
        return self.stages[index](self.downsample_layers[index](x))

    def _way_in(self, index: int) -> nn.Module:
        return self.downsample_layers[index]

    def _keep_stages(self, count: int) -> None:
        self.downsample_layers, self.stages = self.downsample_layers[:count], self.stages[:count]

    def _pool(self, x: Tensor) -> Tensor:
        # Moving the channels last also serves global_pool="", which keeps the map.
        return self.norm(self.global_pool(x).movedim(1, -1)).movedim(-1, 1)

    def prune_intermediate_layers(
        self, indices: int | list[int] = 1, prune_norm: bool = False, prune_head: bool = True
    ) -> list[int]:
        # The norm is part of the head. Left behind, it would get no gradient, which DistributedDataParallel refuses.
        return super().prune_intermediate_layers(indices, prune_norm or prune_head, prune_head)

    def group_matcher(self, coarse: bool = False) -> dict[str, Any]:
        if coarse:
            blocks: Any = r"^(?:downsample_layers|stages)\.(\d+)"
        else:
            blocks = [(r"^downsample_layers\.(\d+)", (0,)), (r"^stages\.(\d+)\.(\d+)", None)]
        return {"stem": r"^downsample_layers\.0\.", "blocks": blocks}


def initialise(layer: nn.Conv2d | nn.Linear) -> None:
    """ConvNeXt's initial weights."""
    if not layer.weight.is_meta:
        trunc_normal_(layer.weight, std=0.02)
        if layer.bias is not None:
            nn.init.zeros_(layer.bias)


def classifier_heads(model: Any) -> tuple[nn.Module, ...]:
    """Of any timm model. A distilled one has two. A plain module has those that its record names."""
    if not hasattr(model, "get_classifier"):
        return tuple(map(model.get_submodule, layer_names(getattr(model, "pretrained_cfg", {}).get("classifier"))))
    heads = model.get_classifier()
    return heads if isinstance(heads, tuple) else (heads,)


def check_stages(**per_stage: Sequence[Any]) -> None:
    if len({len(values) for values in per_stage.values()}) != 1 or not all(per_stage.values()):
        raise InputError(
            f"{', '.join(per_stage)} need one entry per stage, got {', '.join(map(str, per_stage.values()))}"
        )


Network = TypeVar("Network", bound=StagedClassifier)


def build_classifier(network: type[Network], variant: str, pretrained: bool, **kwargs: Any) -> Network:
    """The body of a timm entry point. Our reader takes the weights, unless a `pretrained_filter_fn` is given."""
    record = resolve_pretrained_cfg(variant, kwargs.get("pretrained_cfg"), kwargs.get("pretrained_cfg_overlay"))
    if pretrained:
        check_downloadable(record)
    by_timm = pretrained and "pretrained_filter_fn" in kwargs
    weights = fetch_weights(record, kwargs.get("cache_dir")) if pretrained and not by_timm else None
    feature_cls = kwargs.pop("feature_cls", "getter")

    def load(model: Any) -> Any:
        if weights:
            try_layouts(weights, layer_names(record.first_conv), partial(load_weights, model))
        return model

    def extract(model: Any, out_indices: Any) -> nn.Module:
        return extract_features(load(model), out_indices, feature_cls)

    feature_cfg = {"feature_cls": extract, "out_indices": None}
    model = build_model_with_cfg(network, variant, by_timm, feature_cfg=feature_cfg, **kwargs)
    return accelerate(model if kwargs.get("features_only") else load(model))
