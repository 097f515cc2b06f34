"""Runs neighbouring layers as fewer, faster kernels on channels-last GPU tensors, where nobody could tell.

A layer is passed over only in eager mode, and only if it is of the exact type and has no hooks. So tracers, feature
hooks, FLOP counters, SyncBatchNorm and frozen norms all meet the plain layers.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from timm.layers import DropPath
from torch import Tensor, nn

from ..ops import layout
from ..ops.modes import is_eager
from ..ops.norm import eager as fused

_ACTIVATIONS: dict[type, str] = {type(None): "none", nn.Identity: "none", nn.ReLU: "relu", nn.GELU: "gelu"}


class Tail(NamedTuple):
    """What follows a layer: `act(residual + drop_path(y))`, with any part left out."""

    act: nn.Module | None = None
    residual: Tensor | None = None
    drop_path: nn.Module | None = None

    def apply(self, y: Tensor) -> Tensor:
        y = y if self.drop_path is None else self.drop_path(y)
        y = y if self.residual is None else self.residual + y
        return y if self.act is None else self.act(y)


NO_TAIL = Tail()


class TakesTail(nn.Module):
    """A layer with a `_run(x, tail)` that can fuse the tail into its last step."""

    def forward(self, x: Tensor) -> Tensor:
        return self._run(x, NO_TAIL)

    def _run(self, x: Tensor, tail: Tail) -> Tensor:
        raise NotImplementedError


def run_with_tail(layer: Any, x: Tensor, tail: Tail) -> Tensor:
    """`tail.apply(layer(x))`."""
    if is_eager(x) and _is_unobserved(layer):
        if type(layer).forward is TakesTail.forward:
            return layer._run(x, tail)
        if (activation := _fusable_activation(tail)) and fused.can_run(layer, x, tail.residual):
            return fused.batch_norm(layer, x, activation, tail.residual, _kept_samples(tail.drop_path, x))
    return tail.apply(layer(x))


def convolve(conv: Any, x: Tensor) -> Tensor:
    """`conv(x)`. As a matrix product, a 1x1 layer adds its bias without another pass over the output."""
    if is_eager(x) and _is_pointwise(conv) and _suits_matrix_product(x) and x.shape[1] == conv.in_channels:
        return F.linear(x.permute(0, 2, 3, 1), conv.weight.flatten(1), conv.bias).permute(0, 3, 1, 2)
    return conv(x)


def _is_unobserved(layer: Any) -> bool:
    hooks = (layer._forward_hooks, layer._forward_pre_hooks, layer._backward_hooks, layer._backward_pre_hooks)
    replaced = "forward" in vars(layer) or layer._compiled_call_impl is not None
    return not (any(hooks) or replaced or nn.modules.module._has_any_global_hook())


def _fusable_activation(tail: Tail) -> str | None:
    if tail.drop_path is not None and not (type(tail.drop_path) is DropPath and _is_unobserved(tail.drop_path)):
        return None
    if tail.act is not None and (not _is_unobserved(tail.act) or getattr(tail.act, "approximate", "none") != "none"):
        return None
    return _ACTIVATIONS.get(type(tail.act))


def _kept_samples(drop_path: Any, x: Tensor) -> Tensor | None:
    """The factors by which `drop_path` would multiply, from the same random numbers."""
    drops = drop_path is not None and drop_path.training and drop_path.drop_prob
    return drop_path(x.new_ones((len(x), 1, 1, 1))) if drops else None


def _is_pointwise(conv: Any) -> bool:
    return (
        type(conv) is nn.Conv2d
        and (conv.kernel_size, conv.stride, conv.padding, conv.groups) == ((1, 1), (1, 1), (0, 0), 1)
        and _is_unobserved(conv)
    )


def _suits_matrix_product(x: Tensor) -> bool:
    """Not in fp32, where PyTorch lets convolutions use tensor cores but not products."""
    sixteen_bits = x.is_cuda and (x.itemsize == 2 or torch.is_autocast_enabled("cuda"))
    return sixteen_bits and x.dim() == 4 and layout.is_channels_last(x.shape, x.stride())
