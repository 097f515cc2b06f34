"""What the frame interpolators share: the check of their two frames, and padding and filtering a frame."""

import torch.nn.functional as F
from torch import Tensor

from ...errors import InputError
from ...ops import sepconv

TAPS = 51
REACH = TAPS // 2


def check_frames(first: Tensor, second: Tensor) -> None:
    for name, frame in (("first", first), ("second", second)):
        if not isinstance(frame, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(frame).__name__}")
        if frame.dim() != 4 or frame.shape[1] != 3 or frame.shape[2] == 0 or frame.shape[3] == 0:
            raise InputError(f"{name} must be RGB frames of shape (N, 3, H, W), got {tuple(frame.shape)}")
        if not frame.is_floating_point():
            raise TypeError(f"{name} must hold floating-point values in [0, 1], got {frame.dtype}")
    if first.shape != second.shape:
        raise InputError(f"first and second must have one shape, got {tuple(first.shape)} and {tuple(second.shape)}")
    if first.dtype != second.dtype:
        raise TypeError(f"first and second must have one dtype, got {first.dtype} and {second.dtype}")
    if first.device != second.device:
        raise InputError(f"first and second must be on one device, got {first.device} and {second.device}")


def pad_to_multiple(frames: Tensor, multiple: int, margin: int = 0) -> Tensor:
    """Repeats the edges: by `margin` on every side, then right and bottom up to a multiple."""
    bottom, right = (-(size + 2 * margin) % multiple for size in frames.shape[2:])
    if not (margin or bottom or right):
        return frames
    return F.pad(frames, (margin, margin + right, margin, margin + bottom), mode="replicate")


def apply_filters(frame: Tensor, vertical: Tensor, horizontal: Tensor, margin: int = 0) -> Tensor:
    """Filters a frame with what a network made of its `pad_to_multiple`. Filters on the padding are never applied."""
    height, width = frame.shape[2:]
    inside = (..., slice(margin, margin + height), slice(margin, margin + width))
    return sepconv(F.pad(frame, (REACH,) * 4, mode="replicate"), vertical[inside], horizontal[inside])
