"""Atomic writes: an output is written under a hidden name, and renamed once it is complete."""

import errno
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from ...errors import InputError

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def check_output(path: Path, source: Path | None = None, overwrite: bool = False) -> None:
    check_not_an_input(path, [] if source is None else [source])
    if path.is_dir():
        raise IsADirectoryError(f"the output {path} is a folder")
    if os.path.lexists(path) and not (overwrite or path.is_fifo() or path.is_char_device()):
        raise FileExistsError(f"the output {path} exists; choose another name, or overwrite it with --overwrite")
    if not _is_stream(path):
        _check_writable(_link_target(path))
    elif not os.access(path, os.W_OK):
        raise PermissionError(f"cannot write {path}: permission denied")


def check_not_an_input(path: Path, inputs: Iterable[str | os.PathLike[str]]) -> None:
    """Under any name or link. `inputs` is not read unless the output exists."""
    if not path.exists():
        return
    output = path.stat()
    for source in inputs:
        try:
            same = os.path.samestat(output, os.stat(os.path.expanduser(source)))
        except OSError:  # whatever reads that input reports it
            continue
        if same:
            raise InputError(f"the output {path} is the input" + ("" if Path(source) == path else f" {source}"))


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
    """Yield a hidden file, which becomes `path` if the block succeeds and is removed otherwise.

    A link's target is replaced, not the link. A pipe or a device stays, and is sent the finished content.
    """
    check_output(path, source, overwrite)
    streams = _is_stream(path)
    target = path if streams else _link_target(path)
    partial = _partial_name(Path(tempfile.gettempdir(), path.name) if streams else target)
    with naming_failures(path):
        partial.touch(0o600 if streams else 0o666, exist_ok=False)
    try:
        with naming_failures(path, only=_NO_ROOM):  # other errors in the block may be about an input
            yield partial
        check_output(path, source, overwrite)  # the name may have been taken meanwhile
        with naming_failures(path):
            if _is_stream(path):
                with partial.open("rb") as content, path.open("wb") as stream:
                    shutil.copyfileobj(content, stream)
            else:
                _sync(partial)
                with suppress(OSError):  # there is no old file, or the file system has no permissions
                    shutil.copymode(target, partial)
                partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def published_folder(path: Path) -> Iterator[Path]:
    """As `published`, for a folder that is new or empty."""
    check_output_folder(path)
    target = path.resolve()
    partial = _partial_name(target)
    with naming_failures(path):
        partial.mkdir()
    try:
        yield partial
        check_output_folder(path)
        with naming_failures(path):
            if target.exists():  # it may be a mount point, or a shell's working folder
                _move_all(list(partial.iterdir()), target)
            else:
                partial.rename(target)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


@contextmanager
def naming_failures(path: Path, only: tuple[int, ...] | None = None) -> Iterator[None]:
    """Put the file's name into the system's errors, or into those with one of the numbers `only`."""
    try:
        yield
    except OSError as error:
        if error.errno is None or (only is not None and error.errno not in only):
            raise
        raise type(error)(f"cannot write {path}: {error.strerror}") from error


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """For a file that a run keeps replacing. A full disk or a kill leaves the old one intact.

    Unlike with `published`, the next write reuses the hidden file of a killed one.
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


def _is_stream(path: Path) -> bool:
    """A pipe or a device, or an open file without a name, as /dev/stdout can be."""
    return path.exists() and not _link_target(path).is_file()


def _link_target(path: Path) -> Path:
    return Path(os.path.realpath(path)) if path.is_symlink() else path


def _sync(path: Path) -> None:
    """A network file system reports a full disk only now."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def _move_all(files: list[Path], folder: Path) -> None:
    """All or none. Between file systems a move is a copy, which a full disk cuts short."""
    try:
        for file in files:
            shutil.move(file, folder)
    except BaseException:
        for file in files:
            (folder / file.name).unlink(missing_ok=True)
        raise
