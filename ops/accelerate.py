"""Converts the depthwise layers of any model in place.

Only a layer's class changes, so its parameters, buffers, hooks and attributes stay the same objects.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode

from .depthwise.functional import depthwise_conv2d, depthwise_conv3d
from .depthwise.module import DepthwiseConv2d, DepthwiseConv3d

Model = TypeVar("Model", bound=nn.Module)


def accelerate(model: Model) -> Model:
    """Makes every depthwise `nn.Conv2d` and `nn.Conv3d` of `model` run on our operators, and returns `model`."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    for layer in model.modules():
        if not isinstance(layer, (nn.Conv2d, nn.Conv3d)) or isinstance(layer, (DepthwiseConv2d, DepthwiseConv3d)):
            continue
        # A layer with one input channel is a dense convolution to PyTorch, and fast as such.
        if not layer.groups == layer.in_channels > 1:
            continue
        original: Any = type(layer)
        if parametrize.is_parametrized(layer):
            # PyTorch has made a class for this one layer, and goes back to its base when the parametrizations go.
            base = _accelerated_class(parametrize.type_before_parametrizations(layer))
            layer.__class__ = type(f"Parametrized{base.__name__}", (base,), dict(vars(original)))
        else:
            layer.__class__ = _accelerated_class(original)
    return model


def _convolve(
    function: Callable,
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    axes, ours = (2, depthwise_conv2d) if function is torch.conv2d else (3, depthwise_conv3d)
    if isinstance(input, Tensor) and input.dim() > axes and groups == input.shape[-axes - 1] > 1:
        return ours(input, weight, bias, stride, padding, dilation)
    return function(input, weight, bias, stride, padding, dilation, groups)


class _RedirectDepthwise(TorchFunctionMode):
    """Hands depthwise calls of `F.conv2d` and `F.conv3d` to our operators."""

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func is torch.conv2d or func is torch.conv3d:
            return _convolve(func, *args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


@cache
def _accelerated_class(original: Any) -> Any:
    plain, ours = (nn.Conv2d, DepthwiseConv2d) if issubclass(original, nn.Conv2d) else (nn.Conv3d, DepthwiseConv3d)
    if original is plain:
        return ours

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        with _RedirectDepthwise():
            return original.forward(self, *args, **kwargs)

    def reduce(self: nn.Module, protocol: int) -> tuple:
        # Pickle cannot find a class that was made here by its name.
        return _new_accelerated, (original,), self.__getstate__()

    members: dict[str, Any] = {"__reduce_ex__": reduce, "__module__": __name__}
    # The subclass's own code still runs, and whatever it does to input and weight, it ends in a call of PyTorch's.
    if original.forward is not plain.forward or original._conv_forward is not plain._conv_forward:
        members["forward"] = forward
    return type(f"Depthwise{original.__name__}", (original, ours), members)


def _new_accelerated(original: type) -> nn.Module:
    return object.__new__(_accelerated_class(original))
