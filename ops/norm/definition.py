"""The normalisations in plain PyTorch: the specification, the backend `torch`, and the source of higher derivatives.

Like the kernels, each works in at least fp32 and rounds once.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "relu": F.relu,
    "relu6": F.relu6,
    "gelu": F.gelu,
    "silu": F.silu,
    "hardswish": F.hardswish,
}


def batch_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running: Sequence[Any],
    training: bool,
    momentum: float | None,
    eps: float,
) -> Tensor:
    """Not rounded yet. `running` is the mean, the variance and the batch count, any of which may be `None`."""
    mean, variance, batches = running
    if training and batches is not None:
        batches.add_(1)
    x = _wide(input)
    if not training and mean is None:
        return _affine(x, weight, bias)
    if momentum is None:
        momentum = 1 / int(batches) if training and batches is not None else 0.0
    weight, bias, *wide = (None if each is None else each.to(x.dtype) for each in (weight, bias, mean, variance))
    output = F.batch_norm(x, wide[0], wide[1], weight, bias, training, momentum, eps)
    if training and mean is not None and mean.dtype != x.dtype:
        mean.copy_(wide[0])
        variance.copy_(wide[1])
    return output


def epilogue(
    x: Tensor, activation: str, residual: Tensor | None, keep: Tensor | None, layer_scale: Tensor | None
) -> Tensor:
    x = _affine(x, layer_scale, None)
    x = x if keep is None else x * keep.detach().view(-1, *[1] * (x.dim() - 1))
    return ACTIVATIONS[activation](x if residual is None else x + residual)


def layer_norm(input: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    x = _wide(input)
    return F.layer_norm(x, x.shape[-1:], *_like(x, weight, bias), eps)


def group_norm(input: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    x = _wide(input)
    return torch.group_norm(x, groups, *_like(x, weight, bias), eps)


def global_response_norm(input: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    x = _wide(input)
    strength = torch.linalg.vector_norm(x, dim=tuple(range(2, x.dim())), keepdim=True)
    return x + _affine(x * (strength / (strength.mean(1, keepdim=True) + eps)), weight, bias)


def squeeze_excite(
    input: Tensor, down_weight: Tensor, down_bias: Tensor | None, up_weight: Tensor, up_bias: Tensor | None
) -> Tensor:
    x = _wide(input)
    hidden = F.linear(x.flatten(2).mean(2), *_like(x, down_weight.flatten(1), down_bias)).relu()
    gate = F.linear(hidden, *_like(x, up_weight.flatten(1), up_bias)).sigmoid()
    return x * gate.view(*gate.shape, *[1] * (x.dim() - 2))


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _like(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> tuple[Any, Any]:
    return None if weight is None else weight.to(x.dtype), None if bias is None else bias.to(x.dtype)


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    per_channel = (-1, *[1] * (x.dim() - 2))
    x = x if weight is None else x * weight.reshape(per_channel)
    return x if bias is None else x + bias.reshape(per_channel)
