"""The disk cache of compiled kernels.

There are no locks, so nothing can wait on a dead process: everyone who misses an entry builds it and publishes it
by rename. An entry starts with the checksum of the rest, and one that fails the check counts as missing.
"""

import contextlib
import hashlib
import os
import sys
import threading
import time
import uuid
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

from ... import moves

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_ABANDONED_AFTER_SECONDS = 3600
_warning_given = threading.Lock()  # taken once and never waited for


def folder() -> Path:
    if chosen := os.environ.get("WIDEKERNEL_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    variable, default = {
        "win32": ("LOCALAPPDATA", "~/AppData/Local"),
        "darwin": ("XDG_CACHE_HOME", "~/Library/Caches"),
    }.get(sys.platform, ("XDG_CACHE_HOME", "~/.cache"))
    return Path(os.path.expanduser(os.environ.get(variable) or default), "widekernel")


def fetch(name: str, ingredients: object, build: Callable[[], bytes]) -> bytes:
    """The result of `build`, which must depend only on what `repr(ingredients)` shows."""
    path = _path(name, ingredients)
    content = _read(path)
    if content is None:
        content = build()
        _publish(path, content)
    return content


def find(name: str, ingredients: object) -> bytes | None:
    """What `keep` last stored."""
    return _read(_path(name, ingredients))


def keep(name: str, ingredients: object, content: bytes) -> None:
    _publish(_path(name, ingredients), content)


def entry_sizes() -> list[int]:
    sizes = []
    with contextlib.suppress(OSError):
        for path in folder().glob("*.kernel"):
            sizes.append(path.stat().st_size)
    return sizes


def unwritable_reason() -> str | None:
    """Why new entries cannot be stored. Tries it, since permission bits say nothing of quotas and mounts."""
    try:
        with _partial_file(folder()) as partial:
            partial.write_bytes(b"\0")
    except OSError as error:
        return error.strerror or str(error)
    return None


def _path(name: str, ingredients: object) -> Path:
    key = hashlib.sha256(repr(ingredients).encode()).hexdigest()[:32]
    return folder() / f"{name}-{key}.kernel"


def _checksum(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(os.fsencode(path.name) + content).digest()


def _read(path: Path) -> bytes | None:
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    content = entry[_CHECKSUM_BYTES:]
    return content if entry[:_CHECKSUM_BYTES] == _checksum(path, content) else None


def _publish(path: Path, content: bytes) -> None:
    try:
        with _partial_file(path.parent) as partial:
            partial.write_bytes(_checksum(path, content) + content)
            partial.replace(path)
    except OSError as error:
        if _warning_given.acquire(blocking=False):
            warnings.warn(
                f"cannot write to the kernel cache {path.parent} ({error.strerror}), so each run compiles its kernels "
                "again; set WIDEKERNEL_CACHE_DIR to a writable folder",
                stacklevel=1,
            )
    else:
        _remove_abandoned_files(path.parent)


@contextlib.contextmanager
def _partial_file(parent: Path) -> Iterator[Path]:
    parent.mkdir(parents=True, exist_ok=True)
    partial = parent / f"{uuid.uuid4().hex}.kernel-partial"
    try:
        yield partial
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def _remove_abandoned_files(parent: Path) -> None:
    for partial in parent.glob("*.kernel-partial"):
        with contextlib.suppress(OSError):
            if time.time() - partial.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                partial.unlink()


__getattr__ = moves.attributes_of(__name__)
