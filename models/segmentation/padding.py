"""Lets a network that halves its maps take inputs of any size."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from ...ops import torch_internals


def pad_to_multiple(x: Tensor, multiple: int) -> Tensor:
    """With zeros at the far end of each side. `x` itself if it needs none."""
    spare = [(side + multiple - 1) // multiple * multiple - side for side in x.shape[2:]]
    # An exported graph must not keep the choice that its example led to.
    if multiple == 1 or not (torch_internals.is_exporting() or any(spare)):
        return x
    return F.pad(x, [amount for each in reversed(spare) for amount in (0, each)])


def crop(x: Tensor, size: Sequence[int]) -> Tensor:
    """The way back."""
    return F.pad(
        x, [amount for now, side in zip(x.shape[:1:-1], size[::-1], strict=True) for amount in (0, side - now)]
    )
