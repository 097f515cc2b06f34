"""Collects a source file and the headers it includes, which together decide what a compiler makes of it."""

import re
from collections.abc import Sequence
from pathlib import Path

from .errors import KernelError

_INCLUDE = re.compile(rb'^[ \t]*#[ \t]*include[ \t]*[<"]([^>"\n]+)[>"]', re.MULTILINE)


def with_headers(source: Path, folders: Sequence[Path]) -> dict[str, bytes]:
    """File contents by the name they are included under. Headers outside `folders` belong to the compiler."""
    files: dict[str, bytes] = {}

    def visit(name: str, path: Path) -> None:
        try:
            files[name] = path.read_bytes()
        except OSError as error:
            raise KernelError(f"cannot read the kernel source {path}: {error.strerror}") from error
        for header in map(bytes.decode, _INCLUDE.findall(files[name])):
            found = next((folder / header for folder in folders if (folder / header).is_file()), None)
            if found and header not in files:
                visit(header, found)

    visit(source.name, source)
    return files
