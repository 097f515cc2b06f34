"""RepLKNet for video, which is ours: its large kernels are three frames deep, and all other layers see one frame.

The layers keep their 2-D names, so a RepLKNet checkpoint loads by inflation.
"""

from typing import Any

import torch
from timm.models import generate_default_cfgs
from torch import Tensor, nn

from ...ops import DepthwiseConv3d
from ..image.classifier import build_classifier
from ..image.replknet import LargeKernelBlock, RepLKNet
from ..image.replknet import default_cfgs as image_records
from ..layers.norm_layer import NormLayer, replace_norms
from ..registry import register_model
from .clips import check_clips, clip_record, pool_clips

LARGE_KERNEL_FRAMES = 3
_SMALL_KERNEL_GAIN = 0.1


def _for_clips(layer: nn.Module, frames: int) -> nn.Module | None:
    """A fresh 3-D layer for the place of a 2-D one. None for a layer that serves as it is."""
    if isinstance(layer, nn.MaxPool2d):
        side: Any = layer.kernel_size
        return nn.MaxPool3d((1, side, side), ceil_mode=layer.ceil_mode)
    if not isinstance(layer, (nn.Conv2d, nn.BatchNorm2d)):
        return None
    factory: dict[str, Any] = {"device": layer.weight.device, "dtype": layer.weight.dtype}
    if isinstance(layer, nn.BatchNorm2d):
        norm = nn.BatchNorm3d(layer.num_features, **factory)
        norm.weight = layer.weight  # some start below one
        return norm
    conv: Any = DepthwiseConv3d if layer.groups > 1 else nn.Conv3d
    shape = (frames, *layer.kernel_size), (1, *layer.stride), (frames // 2, *layer.padding)
    return conv(layer.in_channels, layer.out_channels, *shape, (1, *layer.dilation), bias=False, **factory)


@torch.no_grad()
def _start_on_motion(model: nn.Module) -> None:
    """Only the large kernels compare frames. Drawn at random, their thousands of taps bury a small movement."""
    for name, layer in model.named_modules():
        if name.startswith("stem.") and isinstance(layer, DepthwiseConv3d):
            layer.weight.abs_()  # a blur: without it, the stem's stride aliases movements of a pixel or two
        elif isinstance(layer, LargeKernelBlock):
            kernels: Any = layer.large_kernel
            weight = kernels.lkb_origin.conv.weight
            near = slice(max(weight.shape[-1] // 2 - 1, 0), weight.shape[-1] // 2 + 2)
            centre = weight.zero_()[..., near, near]
            centre.uniform_(-1, 1).div_(centre.shape[2:].numel() ** 0.5)
            centre.sub_(centre.mean(2, keepdim=True))  # so what stands still gives no response
            if kernels.small_conv is not None:
                nn.init.constant_(kernels.small_conv.bn.weight, _SMALL_KERNEL_GAIN)
            nn.init.ones_(layer.pw2.bn.weight)


class RepLKNet3d(RepLKNet):
    """Takes the arguments of `RepLKNet`. Every stage keeps every frame.

    Args:
        start_on_motion: For short runs from scratch: the large kernels start as local differences between frames.
    """

    gains_from_channels_last = False

    def __init__(
        self,
        *,
        num_classes: int = 400,
        start_on_motion: bool = False,
        norm_layer: NormLayer | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(num_classes=num_classes, **kwargs)
        for name, layer in list(self.named_modules()):
            frames = LARGE_KERNEL_FRAMES if name.endswith("lkb_origin.conv") else 1
            if (replacement := _for_clips(layer, frames)) is not None:
                self.set_submodule(name, replacement)
        if start_on_motion:
            _start_on_motion(self)
        if norm_layer:
            replace_norms(self, nn.BatchNorm3d, norm_layer, axes=3)

    def _run_stage(self, index: int, x: Tensor) -> Tensor:
        return super()._run_stage(index, check_clips(x))

    def _pool(self, x: Tensor) -> Tensor:
        return pool_clips(self.global_pool, x)


_FIELDS: dict[str, Any] = {"first_conv": "stem.0.conv", "classifier": "head"}
_IN1K = image_records["replknet_31b"].default

default_cfgs = generate_default_cfgs(
    {
        "replknet3d_nano.untrained": clip_record(64, **_FIELDS),
        "replknet3d_31b.from_in1k": clip_record(
            224, url=_IN1K.url, origin_url=_IN1K.origin_url, license="mit", **_FIELDS
        ),
    }
)


@register_model
def replknet3d_nano(pretrained: bool = False, **kwargs: Any) -> RepLKNet3d:
    shape = {"widths": (16, 32, 64, 128), "depths": (1, 1, 1, 1), "start_on_motion": True}
    return build_classifier(RepLKNet3d, "replknet3d_nano", pretrained, **(shape | kwargs))


@register_model
def replknet3d_31b(pretrained: bool = False, **kwargs: Any) -> RepLKNet3d:
    return build_classifier(RepLKNet3d, "replknet3d_31b", pretrained, **({"widths": (128, 256, 512, 1024)} | kwargs))
