"""Atomic writes: an output is written under a hidden name, and renamed once it is complete."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from ...errors import InputError


def check_output(path: Path, source: Path | None = None, overwrite: bool = False) -> None:
    if source is not None and path.exists() and source.exists() and path.samefile(source):
        raise InputError(f"the output {path} is the input")
    if path.is_dir():
        raise IsADirectoryError(f"the output {path} is a folder")
    if os.path.lexists(path) and not overwrite:
        raise FileExistsError(f"the output {path} exists; choose another name, or overwrite it with --overwrite")
    _check_writable(path)


def check_output_folder(path: Path) -> None:
    """A folder that holds anything is never replaced: old frames would mix with new ones, or files be lost."""
    if os.path.lexists(path) and (not path.is_dir() or any(path.iterdir())):
        raise FileExistsError(f"the output {path} exists and is not an empty folder; choose another name")
    _check_writable(path)


def _check_writable(path: Path) -> None:
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {path.parent}")
    if not os.access(path.parent, os.W_OK) or (path.exists() and not os.access(path, os.W_OK)):
        raise PermissionError(f"cannot write {path}: permission denied")


@contextmanager
def published(path: Path, source: Path | None = None, overwrite: bool = False) -> Iterator[Path]:
    """Yield a hidden file beside `path`, which becomes `path` if the block succeeds and is removed otherwise."""
    check_output(path, source, overwrite)
    partial = _partial_name(path)
    try:
        partial.touch(exist_ok=False)
    except OSError as error:
        raise type(error)(f"cannot write {path}: {error.strerror}") from error
    try:
        yield partial
        check_output(path, source, overwrite)  # the name may have been taken meanwhile
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def published_folder(path: Path) -> Iterator[Path]:
    """As `published`, for a folder that is new or empty."""
    check_output_folder(path)
    target = path.resolve()
    partial = _partial_name(target)
    try:
        partial.mkdir()
    except OSError as error:
        raise type(error)(f"cannot write {path}: {error.strerror}") from error
    try:
        yield partial
        check_output_folder(path)
        if target.exists():  # it may be a mount point, or a shell's working folder
            for file in list(partial.iterdir()):
                shutil.move(file, target)
        else:
            partial.rename(target)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """For a file that a run keeps replacing. A full disk or a kill leaves the old one intact.

    Unlike with `published`, the content is synced first, and the next write reuses the hidden file of a killed one.
    """
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(exist_ok=True)
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except (OSError, RuntimeError) as error:
        # torch.save hides a failed write behind a RuntimeError about file positions.
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise OSError(f"cannot write {path}: {getattr(cause, 'strerror', None) or cause}") from error


def _partial_name(path: Path) -> Path:
    return path.absolute().with_name(f".{path.name[:40]}.{secrets.token_hex(4)}.partial")
