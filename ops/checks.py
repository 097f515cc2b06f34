"""The checks of arguments that all operators share. Sizes may be symbolic."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError
from .layout import Sizes

PerAxis = int | Sequence[int]

_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


def check_tensor(name: str, value: Any) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.layout != torch.strided:
        raise TypeError(f"{name} must be a strided tensor, got {value.layout}")


def check_four_axes(name: str, value: Any, axes: str) -> None:
    check_tensor(name, value)
    if value.dim() != 4:
        raise InputError(f"{name} must have the 4 axes {axes}, got shape {tuple(value.shape)}")


def check_alike(first_name: str, first: Tensor, name: str, other: Tensor | None) -> None:
    """All operands have one device and one floating-point dtype."""
    if first.dtype not in _DTYPES:
        raise TypeError(f"{first_name} must be float32, float16, bfloat16 or float64, got {first.dtype}")
    if other is None:
        return
    if other.device != first.device:
        raise InputError(f"{name} is on {other.device} but {first_name} is on {first.device}")
    if other.dtype != first.dtype:
        raise TypeError(f"{name} is {other.dtype} but {first_name} is {first.dtype}")


def per_axis(name: str, value: Any, axes: int, least: int) -> Sizes:
    values = tuple(value) if isinstance(value, (tuple, list)) else (value,)
    if len(values) == 1:
        values = values * axes
    if len(values) != axes:
        raise InputError(f"{name} must be one integer or {axes}, got {value!r}")
    checked: list[Any] = []
    for item in values:
        if not isinstance(item, (int, torch.SymInt)):
            if not isinstance(item, Integral):
                raise TypeError(f"{name} must be one integer or {axes}, got {value!r}")
            item = int(item)
        if item < least:
            raise InputError(f"{name} must be at least {least}, got {value!r}")
        checked.append(item)
    return tuple(checked)
