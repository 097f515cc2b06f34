"""Converts the depthwise layers and the norms of any model in place.

Only a layer's class changes, so its parameters, buffers, hooks and attributes stay the same objects.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .depthwise import functional
from .depthwise import module as depthwise
from .norm import library_layers
from .norm import module as norms
from .runtime.graphs import replay_calls
from .subclassing import Mixin, class_of, set_class, subclass

Model = TypeVar("Model", bound=nn.Module)

_LAYERS: dict[Any, Any] = {
    nn.Conv1d: depthwise.DepthwiseConv1d,
    nn.Conv2d: depthwise.DepthwiseConv2d,
    nn.Conv3d: depthwise.DepthwiseConv3d,
    nn.ConvTranspose1d: depthwise.DepthwiseConvTranspose1d,
    nn.ConvTranspose2d: depthwise.DepthwiseConvTranspose2d,
    nn.ConvTranspose3d: depthwise.DepthwiseConvTranspose3d,
}
# With the number of their axes.
_CONVOLUTIONS: dict[Callable, tuple[Callable, int]] = {
    torch.conv1d: (functional.depthwise_conv1d, 1),
    torch.conv2d: (functional.depthwise_conv2d, 2),
    torch.conv3d: (functional.depthwise_conv3d, 3),
}
_TRANSPOSED_CONVOLUTIONS: dict[Callable, tuple[Callable, int]] = {
    torch.conv_transpose1d: (functional.depthwise_conv_transpose1d, 1),
    torch.conv_transpose2d: (functional.depthwise_conv_transpose2d, 2),
    torch.conv_transpose3d: (functional.depthwise_conv_transpose3d, 3),
}


def accelerate(model: Model, graph: bool = False) -> Model:
    """Makes the depthwise convolutions and the norms of `model` run on our operators, and returns `model`.

    With `graph`, calls on a GPU that repeat are replayed as CUDA graphs, forward and backward. A replay skips the
    model's Python, so leave it off for a model that counts its calls or decides anything there by its own state.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    mixins = library_layers.find_classes()
    for layer in model.modules():
        if converted := _converted_class(layer, mixins):
            set_class(layer, converted)
    if graph:
        replay_calls(model)
    return model


def _converted_class(layer: Any, mixins: dict[type, type]) -> Any:
    original = class_of(layer)
    if issubclass(original, tuple(_LAYERS)):
        # A layer with one input channel is a dense convolution to PyTorch, and fast as such.
        is_new = layer.groups == layer.in_channels > 1 and not isinstance(layer, tuple(_LAYERS.values()))
        return _depthwise_class(original) if is_new else None
    if original in mixins:
        return subclass(mixins[original], original)
    # PyTorch's own subclasses of Sequential are for quantisation, which looks them up by exact class.
    is_sequential = issubclass(original, nn.Sequential) and original.forward is nn.Sequential.forward
    if is_sequential and not original.__module__.startswith("torch.ao."):
        layers = list(layer)
        fuses = any(norms.is_norm_before_activation(layers, index) for index in range(len(layers)))
        return subclass(norms.FusedSequential, original) if fuses else None
    return norms.IN_PLACE_OF.get(original)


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
    ours, axes = _CONVOLUTIONS[function]
    if _is_depthwise(input, axes, groups):
        return ours(input, weight, bias, stride, padding, dilation)
    return function(input, weight, bias, stride, padding, dilation, groups)


def _convolve_transposed(
    function: Callable,
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Tensor:
    ours, axes = _TRANSPOSED_CONVOLUTIONS[function]
    if _is_depthwise(input, axes, groups):
        return ours(input, weight, bias, stride, padding, output_padding, dilation)
    return function(input, weight, bias, stride, padding, output_padding, groups, dilation)


def _is_depthwise(input: Any, axes: int, groups: int) -> bool:
    is_real = isinstance(input, Tensor) and input.is_floating_point()
    return is_real and input.dim() > axes and groups == input.shape[-axes - 1] > 1


class _RedirectDepthwise(TorchFunctionMode):
    """Hands depthwise calls of PyTorch's convolution functions to our operators."""

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func in _CONVOLUTIONS:
            return _convolve(func, *args, **(kwargs or {}))
        if func in _TRANSPOSED_CONVOLUTIONS:
            return _convolve_transposed(func, *args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


@cache
def _depthwise_class(original: Any) -> Any:
    plain, ours = next(pair for pair in _LAYERS.items() if issubclass(original, pair[0]))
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
    return type(f"Depthwise{original.__name__}", (Mixin, original, ours), members)


def _new_accelerated(original: type) -> nn.Module:
    return object.__new__(_depthwise_class(original))
