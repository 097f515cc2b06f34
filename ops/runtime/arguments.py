"""Kernel arguments in the form that the CUDA driver reads: an array with the address of each."""

import ctypes
import struct
import threading

_MOST_WORDS = 512  # the 4 KB that a kernel's parameters may take


class _Staging:
    """Pointers take one word each and the struct of sizes comes last, so argument `i` always starts at word `i`."""

    def __init__(self) -> None:
        self.words = (ctypes.c_uint64 * _MOST_WORDS)()
        start = ctypes.addressof(self.words)
        self.addresses = (ctypes.c_void_p * _MOST_WORDS)(*range(start, start + 8 * _MOST_WORDS, 8))
        self.address = ctypes.addressof(self.addresses)


class _PerThread(threading.local):
    """The driver reads the arguments with the GIL released, so threads cannot share their staging."""

    def __init__(self) -> None:
        self.staging = _Staging()


_thread = _PerThread()


class Arguments:
    """`pointer_count` pointers that change with each launch, then a fixed struct of 32-bit sizes."""

    def __init__(self, pointer_count: int, sizes: tuple[int, ...]) -> None:
        self._sizes = struct.pack(f"={len(sizes)}i", *sizes)
        self._pack_into = struct.Struct(f"={pointer_count}Q{len(self._sizes)}s").pack_into

    def stage(self, pointers: list[int]) -> int:
        """The address of the array, valid until this thread stages again."""
        staging = _thread.staging
        self._pack_into(staging.words, 0, *pointers, self._sizes)
        return staging.address
