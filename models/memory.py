"""How much memory a device has left, and whether an error says that it ran out."""

import os
import re
from contextlib import suppress
from pathlib import Path

import torch

_UNKNOWN = 4 * 2**30
# A container's limit and the memory that counts against it, for cgroups 2 and 1. Cached files give way, and do not.
_CGROUPS = (
    ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory.stat", r"^anon (\d+)"),
    ("/sys/fs/cgroup/memory/memory.limit_in_bytes", "/sys/fs/cgroup/memory/memory.stat", r"^total_rss (\d+)"),
)


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    free = _UNKNOWN
    with suppress(AttributeError, ValueError, OSError):
        free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    with suppress(ValueError, OSError):
        free = 1024 * _number_in("/proc/meminfo", r"^MemAvailable:\s*(\d+)")
    for limit, usage, entry in _CGROUPS:
        with suppress(ValueError, OSError):
            free = min(free, _number_in(limit, r"^(\d+)") - _number_in(usage, entry))
    return max(free, 0)


def is_out_of_memory(error: BaseException) -> bool:
    signs = "out of memory|can't allocate memory|not enough memory|bad_alloc|ALLOC_FAILED|could not create a primitive$"
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or bool(re.search(signs, str(error)))


def _number_in(file: str, pattern: str) -> int:
    found = re.search(pattern, Path(file).read_text(), re.MULTILINE)
    if found is None:
        raise ValueError(f"{file} lacks {pattern}")
    return int(found[1])
