"""Where a trained model runs."""

from contextlib import AbstractContextManager

import torch

from ..errors import InputError
from ..ops.modes import cudnn_settings


def usable_device(device: torch.device | str | None) -> torch.device:
    """The device that was asked for, or by default a CUDA GPU if there is one."""
    if device is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        chosen = torch.device(device)
    except RuntimeError:
        raise InputError(f"device must be cpu, cuda, cuda:N or mps, not {device!r}") from None
    present = {"cpu": 1, "cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available())}
    if (chosen.index or 0) >= present.get(chosen.type, 0):
        raise InputError(f"there is no device {device} on this machine")
    return chosen


def true_float32() -> AbstractContextManager[None]:
    """By default cuDNN rounds fp32 operands to ten bits, so that a GPU and a CPU can rank close classes differently."""
    return cudnn_settings(tf32=False)
