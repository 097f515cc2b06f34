"""Stands in for a full disk."""

import resource
from contextlib import contextmanager


@contextmanager
def room_for(size):
    """No file can grow past `size` bytes. As on a full disk, a write is cut short and the next one fails."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
