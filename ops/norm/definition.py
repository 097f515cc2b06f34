"""The fused normalisation in plain PyTorch: the specification, and the source of higher derivatives."""

from collections.abc import Callable
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"none": lambda x: x, "relu": F.relu, "gelu": F.gelu}


class Operands(NamedTuple):
    input: Tensor
    residual: Tensor | None  # like `input`
    keep: Tensor | None  # stochastic depth's factors, (N, 1, 1, 1), which get no gradient
    weight: Tensor
    bias: Tensor


def batch_norm(operands: Operands, activation: str, eps: float) -> Tensor:
    """With the batch's own statistics."""
    input, residual, keep, weight, bias = operands
    output = F.batch_norm(input, None, None, weight, bias, training=True, eps=eps)
    output = output if keep is None else output * keep
    return _ACTIVATIONS[activation](output if residual is None else output + residual)
