"""UPerNet: "Unified Perceptual Parsing for Scene Understanding" (Xiao et al., ECCV 2018, arXiv:1807.10221).

Layers carry the names of MMSegmentation's checkpoints, so the backbones' ADE20K models load with no renaming.
"""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
import torch.nn.functional as F
from timm.models import group_parameters
from torch import Tensor, nn

from ...errors import InputError
from ...ops import torch_internals
from ..layers.merging import ConvBn
from .padding import crop, pad_to_multiple
from .pyramid import make_pyramid

POOL_SIZES = (1, 2, 3, 6)


def resize(x: Tensor, size: Sequence[int]) -> Tensor:
    """In the input's dtype. A GPU's autocast resizes in fp32, which would widen all that follows."""
    if x.is_cuda and x.requires_grad and not torch_internals.is_exporting():
        return resize_by_products(x, size)
    return F.interpolate(x, tuple(size), mode="bilinear").to(x.dtype)


def resize_by_products(x: Tensor, size: Sequence[int]) -> Tensor:
    """Bilinear, as a matrix product for each axis. PyTorch's gradient uses atomics, and takes a third of a step."""
    with torch.autocast(x.device.type, enabled=False):
        exact = torch.promote_types(x.dtype, torch.float32)
        rows, columns = (
            F.interpolate(torch.eye(old, dtype=exact, device=x.device)[None], new, mode="linear").mT.to(x.dtype)
            for old, new in zip(x.shape[2:], size, strict=True)
        )
        if not x.is_contiguous(memory_format=torch.channels_last):
            return rows[0] @ (x @ columns[0].T)
        batch, channels, height, width = x.shape
        wide = columns.expand(batch * height, -1, -1).bmm(x.permute(0, 2, 3, 1).reshape(-1, width, channels))
        tall = rows.expand(batch, -1, -1).bmm(wide.view(batch, height, size[1] * channels))
        return tall.view(batch, *size, channels).permute(0, 3, 1, 2)


class CellAverage(nn.AdaptiveAvgPool2d):
    """PyTorch's layer has no deterministic gradient on a GPU, and no ONNX form for a free size. Two products do."""

    def forward(self, input: Tensor) -> Tensor:
        if not (torch_internals.is_exporting() or torch.are_deterministic_algorithms_enabled()):
            return super().forward(input)
        rows, columns = (self._shares(length, input) for length in input.shape[2:])
        return rows @ input @ columns.T

    def _shares(self, length: int, like: Tensor) -> Tensor:
        """(cells, length). A pixel counts in each cell that it overlaps."""
        count: Any = self.output_size
        cells, pixels = torch.arange(count, device=like.device)[:, None], torch.arange(length, device=like.device)
        inside = (((pixels + 1) * count > cells * length) & (pixels * count < (cells + 1) * length)).to(like.dtype)
        return inside / inside.sum(1, keepdim=True)


class PooledContext(nn.Sequential):
    """The map averaged over a grid of cells, narrowed, and brought back to its size."""

    def __init__(self, cells: int, in_channels: int, channels: int, **factory: Any) -> None:
        super().__init__(CellAverage(cells), ConvBn(in_channels, channels, relu=True, **factory))

    def forward(self: Any, x: Tensor) -> Tensor:
        pool, unit = self
        pooled = pool(x)
        is_own_batch = unit.bn.training and isinstance(unit.bn, nn.BatchNorm2d)
        if is_own_batch and pool.output_size == 1 and len(x) == 1:  # one value has no variance
            bn = unit.bn
            y = F.batch_norm(unit.conv(pooled), bn.running_mean, bn.running_var, bn.weight, bn.bias, eps=bn.eps).relu()
        else:
            y = unit(pooled)
        return resize(y, x.shape[2:])


class PixelClassifier(nn.Module):
    """What both heads end with."""

    def __init__(self, channels: int, num_classes: int, drop_rate: float, **factory: Any) -> None:
        super().__init__()
        self.dropout = nn.Dropout2d(drop_rate)
        self.conv_seg = nn.Conv2d(channels, num_classes, 1, **factory)
        nn.init.normal_(self.conv_seg.weight, std=0.01)
        nn.init.zeros_(self.conv_seg.bias)  # type: ignore[arg-type]

    def classify(self, x: Tensor) -> Tensor:
        return self.conv_seg(self.dropout(x))


class DecodeHead(PixelClassifier):
    """Pyramid pooling on the coarsest map, a top-down path through the others, and a fusion at the finest."""

    def __init__(
        self, widths: Sequence[int], channels: int, num_classes: int, drop_rate: float, **factory: Any
    ) -> None:
        super().__init__(channels, num_classes, drop_rate, **factory)

        def unit(in_channels: int, kernel_size: int) -> ConvBn:
            return ConvBn(in_channels, channels, kernel_size, relu=True, **factory)

        *finer, coarsest = widths
        self.psp_modules = nn.ModuleList(PooledContext(cells, coarsest, channels, **factory) for cells in POOL_SIZES)
        self.bottleneck = unit(coarsest + len(POOL_SIZES) * channels, 3)
        self.lateral_convs = nn.ModuleList(unit(width, 1) for width in finer)
        self.fpn_convs = nn.ModuleList(unit(channels, 3) for _ in finer)
        self.fpn_bottleneck = unit(len(widths) * channels, 3)

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        *finer, coarsest = maps
        contexts = [context(coarsest) for context in self.psp_modules]
        top_down = self.bottleneck(torch.cat([coarsest.to(contexts[0].dtype), *contexts], 1))
        levels = [top_down]
        for index in reversed(range(len(finer))):
            top_down = self.lateral_convs[index](finer[index]) + resize(top_down, finer[index].shape[2:])
            levels.insert(0, self.fpn_convs[index](top_down))
        finest, *others = levels
        fused = torch.cat([finest, *(resize(level, finest.shape[2:]) for level in others)], 1)
        return self.classify(self.fpn_bottleneck(fused))


class AuxiliaryHead(PixelClassifier):
    """Classifies the last map but one, which eases training."""

    def __init__(self, width: int, channels: int, num_classes: int, drop_rate: float, **factory: Any) -> None:
        super().__init__(channels, num_classes, drop_rate, **factory)
        self.convs = nn.Sequential(ConvBn(width, channels, 3, relu=True, **factory))

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        return self.classify(self.convs(maps[-2]))


class UPerNet(nn.Module):
    """Gives logits at the input's size. In train mode it gives those of the auxiliary head too, as a pair.

    Args:
        backbone: A timm classifier, which loses its head, or a `features_only` model.
        head_channels: The width of the main head. The auxiliary one has half of it. "auto" suits it to the backbone.
        auxiliary: Whether there is an auxiliary head.
        drop_rate: The share of channels that training drops before each classifier.
    """

    gains_from_channels_last = True  # the heads are dense convolutions, which cuDNN runs in that format

    def __init__(
        self,
        backbone: nn.Module,
        num_classes: int = 150,
        head_channels: int | Literal["auto"] = 512,
        auxiliary: bool = True,
        drop_rate: float = 0.1,
    ) -> None:
        super().__init__()
        if num_classes < 1 or not (head_channels == "auto" or (isinstance(head_channels, int) and head_channels >= 2)):
            raise InputError(
                f"num_classes and head_channels must be at least 1 and 2, got {num_classes}, {head_channels}"
            )
        like = next(backbone.parameters())
        factory: dict[str, Any] = {"device": like.device, "dtype": like.dtype}
        self.num_classes = num_classes
        self.backbone: Any = backbone
        self.pyramid = make_pyramid(backbone)
        widths = self.pyramid.widths
        if head_channels == "auto":  # the power of two from four times the finest map's width, up to the authors'
            head_channels = min(1 << (4 * widths[0] - 1).bit_length(), 512)
        self.decode_head = DecodeHead(widths, head_channels, num_classes, drop_rate, **factory)
        self.auxiliary_head = (
            AuxiliaryHead(widths[-2], head_channels // 2, num_classes, drop_rate, **factory) if auxiliary else None
        )

    def forward_features(self, x: Tensor) -> list[Tensor]:
        """The backbone's maps, from the finest to the coarsest."""
        return self.pyramid.extract(self.backbone, x)

    def forward(self, x: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        if x.dim() != 4:
            raise InputError(f"UPerNet takes (batch, channels, height, width), got shape {tuple(x.shape)}")
        padded = pad_to_multiple(x, self.pyramid.size_multiple)
        maps = self.forward_features(padded)

        def at_input_size(head: nn.Module) -> Tensor:
            logits = head(maps)
            is_widened = logits.is_cuda and torch.is_autocast_enabled("cuda")  # as autocast itself resizes
            logits = resize(logits.float().contiguous() if is_widened else logits, padded.shape[2:])
            return logits if padded is x else crop(logits, x.shape[2:])

        if not self.training or self.auxiliary_head is None:
            return at_input_size(self.decode_head)
        return at_input_size(self.decode_head), at_input_size(self.auxiliary_head)

    def get_classifier(self) -> nn.Module:
        return self.decode_head.conv_seg

    def heads(self) -> list[nn.Module]:
        """All that a backbone's weights leave untrained."""
        norms = map(self.backbone.get_submodule, self.pyramid.norms)
        return [self.decode_head, *([self.auxiliary_head] if self.auxiliary_head else []), *norms]

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        self.backbone.set_grad_checkpointing(enable)

    def no_weight_decay(self) -> set[str]:
        return {f"backbone.{name}" for name in getattr(self.backbone, "no_weight_decay", set)()}

    def group_matcher(self, coarse: bool = False) -> Callable[[str], int]:
        """For timm's layer-wise decay: the backbone's groups, and then the heads with the output norms."""
        matcher = self.backbone.group_matcher(coarse) if hasattr(self.backbone, "group_matcher") else {"all": ""}
        groups = group_parameters(self.backbone, matcher, reverse=True)
        norms = tuple(f"{name}." for name in self.pyramid.norms)
        groups = {f"backbone.{key}": group for key, group in groups.items() if not key.startswith(norms)}
        last = max(groups.values()) + 1
        return lambda key: groups.get(key, last)
