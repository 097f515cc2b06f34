"""Gives a file its name only once it is whole."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def check_output(path: Path, source: Path | None = None, overwrite: bool = False) -> None:
    if source is not None and path.exists() and source.exists() and path.samefile(source):
        raise ValueError(f"the output {path} is the input")
    if path.is_dir():
        raise IsADirectoryError(f"the output {path} is a folder")
    if os.path.lexists(path) and not overwrite:
        raise FileExistsError(f"the output {path} exists; choose another name or allow overwriting")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {path.parent}")
    if not os.access(path.parent, os.W_OK) or (path.exists() and not os.access(path, os.W_OK)):
        raise PermissionError(f"cannot write {path}: permission denied")


@contextmanager
def published(path: Path, source: Path | None = None, overwrite: bool = False) -> Iterator[Path]:
    """Yield a hidden file beside `path`, which becomes `path` if the block succeeds and is removed otherwise."""
    check_output(path, source, overwrite)
    partial = path.absolute().with_name(f".{path.name[:40]}.{secrets.token_hex(4)}.partial")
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
