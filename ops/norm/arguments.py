"""The checks that the normalisations share. Each gives what is wrong, or `None`. Sizes may be symbolic."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from ..layout import Sizes
from .operator import DTYPES
from .plans import ACTIVATIONS, MOST_ROWS


def input_mismatch(input: Tensor, fewest_axes: int, eps: float, activation: str = "none") -> str | None:
    if input.dim() < fewest_axes:
        return f"input must have at least {fewest_axes} axes, got shape {tuple(input.shape)}"
    if not input.is_floating_point():
        return f"input must hold floating-point values, got {input.dtype}"
    if activation not in ACTIVATIONS:
        return f"activation must be one of {', '.join(ACTIVATIONS)}, got {activation!r}"
    return None if eps >= 0 else f"eps must not be negative, got {eps}"


def operand_mismatch(input: Tensor, shape: Sizes, operands: Sequence[tuple[str, Any]]) -> str | None:
    for name, operand in operands:
        if operand is None:
            continue
        if operand.shape != shape:
            return f"{name} must have shape {tuple(shape)}, got {tuple(operand.shape)}"
        if operand.device != input.device:
            return f"{name} is on {operand.device} but input is on {input.device}"
        if not operand.is_floating_point():
            return f"{name} must hold floating-point values, got {operand.dtype}"
    return None


def parameter_dtype(vectors: Sequence[Any]) -> torch.dtype:
    for vector in vectors:
        if vector is not None:
            return vector.dtype
    return torch.float32


def types_unsupported_reason(input: Tensor, output_dtype: torch.dtype, vectors: Sequence[Any]) -> str | None:
    dtype = parameter_dtype(vectors)
    if input.dtype not in DTYPES or output_dtype not in DTYPES or dtype not in (input.dtype, torch.float32):
        return "the kernels take float32, float16 and bfloat16, with parameters in float32 or the input's dtype"
    for vector in vectors:
        if vector is not None and (vector.dtype != dtype or not vector.is_contiguous()):
            return "parameters and statistics must be contiguous and of one dtype"
    return None


def maps_unsupported_reason(input: Tensor, output_dtype: torch.dtype, vectors: Sequence[Any]) -> str | None:
    if input.shape[0] * prod(input.shape[2:]) > MOST_ROWS or input.shape[0] * input.shape[1] > MOST_ROWS:
        return f"a batch may have at most {MOST_ROWS:,} pixels, and as many maps"
    return types_unsupported_reason(input, output_dtype, vectors)
