"""The most memory that one job takes, also where a process runs several jobs in turn."""

import gc
import re
from contextlib import suppress
from pathlib import Path

import torch


def reset_peak() -> None:
    if torch.cuda.is_initialized():
        gc.collect()  # an earlier job's model is in a cycle with its trainer
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")  # Linux's code for resetting the peak


def peak_bytes(device: torch.device) -> int | None:
    """What PyTorch reserved on a GPU, CUDA graphs included, or the process's resident memory on Linux."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    with suppress(OSError):
        if device.type == "cpu" and (found := re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())):
            return 1024 * int(found[1])
    return None
