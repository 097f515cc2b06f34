"""Turns any timm model into the four maps that a segmentation head reads."""

from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from timm.layers import LayerNorm2d
from torch import Tensor, nn

from ...errors import InputError
from ..image.classifier import LAYER_NORM_EPS, ConvNeXtLayout, StagedClassifier
from ..image.flash_internimage import FlashInternImage

LEVELS = 4
COARSEST_STRIDE = 32


@dataclass(frozen=True)
class Pyramid:
    """Which of a backbone's maps are taken, and what is done to them."""

    indices: list[int]
    widths: list[int]
    norms: list[str]  # layers of the backbone that act only on these copies; one for each map, or none
    is_flat: bool  # all maps have one size, as in a vision transformer, so they are resized to strides 4 to 32
    size_multiple: int  # to which an image is padded first; several of timm's models take no other sizes

    def extract(self, backbone: Any, x: Tensor) -> list[Tensor]:
        if hasattr(backbone, "forward_intermediates"):
            maps = backbone.forward_intermediates(x, indices=self.indices, intermediates_only=True)
        else:
            every = backbone(x)
            maps = [every[index] for index in self.indices]
        if self.norms:
            maps = [backbone.get_submodule(norm)(map) for norm, map in zip(self.norms, maps, strict=True)]
        if self.is_flat:
            sizes = [[(side - 1) // (4 << level) + 1 for side in x.shape[2:]] for level in range(len(maps))]
            maps = [F.interpolate(map, size, mode="bilinear") for map, size in zip(maps, sizes, strict=True)]
        return maps


def make_pyramid(backbone: Any) -> Pyramid:
    """Changes `backbone`: it loses what follows its last map, and takes the form of its authors' segmentation model."""
    is_whole = hasattr(backbone, "forward_intermediates")
    stages = list(backbone.feature_info) if is_whole else backbone.feature_info.get_dicts()
    if len(stages) < 2:
        raise InputError(
            f"a segmentation head needs two maps or more, and {type(backbone).__name__} gives {len(stages)}"
        )
    is_ours = isinstance(backbone, StagedClassifier)
    is_flat = not is_ours and stages[0]["reduction"] == stages[-1]["reduction"]
    if is_flat:
        indices = sorted({max(len(stages) * (level + 1) // LEVELS - 1, 0) for level in range(LEVELS)})
    else:
        # A dilated stage has the stride of the one before it, and counts all the same.
        indices = list(range(len(stages)))[-LEVELS:]
    widths = [stages[index]["num_chs"] for index in indices]
    if is_whole:
        backbone.prune_intermediate_layers(indices, prune_norm=True, prune_head=True)
        if hasattr(backbone, "head"):
            backbone.head = nn.Identity()  # some releases of timm leave its norm, which would get no gradient
    norms = _add_authors_layers(backbone, indices, widths) if is_ours else []
    return Pyramid(indices, widths, norms, is_flat, 1 if is_ours or takes_one_size(backbone) else COARSEST_STRIDE)


def takes_one_size(backbone: Any) -> bool:
    is_freed = any(getattr(layer, "strict_img_size", True) is False for layer in backbone.modules())
    return bool(getattr(backbone, "pretrained_cfg", {}).get("fixed_input_size")) and not is_freed


def _add_authors_layers(backbone: Any, indices: list[int], widths: list[int]) -> list[str]:
    """Returns the names of the output norms."""
    like = next(backbone.parameters())
    factory: dict[str, Any] = {"device": like.device, "dtype": like.dtype}
    norms: dict[str, nn.Module] = {}
    for index, width in zip(indices, widths, strict=True):
        if isinstance(backbone, ConvNeXtLayout):
            norms[f"norm{index}"] = LayerNorm2d(width, LAYER_NORM_EPS, **factory)
        elif getattr(backbone, "pretrained_cfg", {}).get("architecture") == "replknet_xl":
            norms[f"stages.{index}.norm"] = nn.BatchNorm2d(width, **factory)
    for name, norm in norms.items():
        backbone.set_submodule(name, norm)
    if isinstance(backbone, FlashInternImage):
        backbone.add_layer_scale()
    return list(norms)
