"""Runs neighbouring layers as fewer, faster kernels on channels-last GPU tensors, where nobody could tell.

A layer is passed over only in eager mode, and only if it is of the exact type and has no hooks. So tracers, feature
hooks, FLOP counters, SyncBatchNorm and frozen norms all meet the plain layers.
"""

from typing import Any, NamedTuple

import torch
from timm.layers import DropPath
from torch import Tensor, nn

from ...ops.modes import is_eager
from ...ops.norm import eager as fused
from . import matrix_product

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


def convolve(conv: Any, norm: Any, x: Tensor, tail: Tail) -> Tensor:
    """`tail.apply(norm(conv(x)))`."""
    if not (is_eager(x) and matrix_product.can_run(conv, x) and _is_unobserved(conv)):
        return run_with_tail(norm, conv(x), tail)
    folded = type(norm) is nn.Identity and _is_unobserved(norm) and conv.bias is not None
    only_relu = tail.residual is None and tail.drop_path is None and _fusable_activation(tail) == "relu"
    if folded and only_relu and not torch.is_grad_enabled():
        return matrix_product.convolve(conv, x, relu=True)
    return run_with_tail(norm, matrix_product.convolve(conv, x), tail)


def feed_forward(first: Any, act: Any, second: Any, x: Tensor) -> Tensor:
    """`second(act(first(x)))`."""
    unobserved = is_eager(x) and _is_unobserved(first) and _is_unobserved(second)
    if unobserved and matrix_product.gains_from_aligning(first, second, x) and _fusable_activation(Tail(act)):
        return matrix_product.aligned_feed_forward(first, act, second, x)
    return second(act(first(x)))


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
