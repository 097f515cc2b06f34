"""Converts the depthwise layers of any model in place."""

from typing import TypeVar

from torch import nn

from .depthwise.module import DepthwiseConv2d

Model = TypeVar("Model", bound=nn.Module)


def accelerate(model: Model) -> Model:
    """Makes every depthwise `nn.Conv2d` of `model` a `DepthwiseConv2d`, and returns `model`."""
    for layer in model.modules():
        if type(layer) is nn.Conv2d and layer.groups == layer.in_channels > 1:
            layer.__class__ = DepthwiseConv2d
    return model
