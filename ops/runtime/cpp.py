"""Builds C++ sources with ninja and the host compiler, and loads them through ctypes."""

import ctypes
import functools
import os
import platform
import shlex
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import torch

from ... import moves
from . import cache, toolchain
from .errors import KernelError, KernelUnavailableError
from .plan import ELEMENTS, Variant
from .sources import with_headers

INCLUDE = Path(__file__).parent / "host"
_FLAGS = ("-std=c++17", "-O2", "-ffp-contract=fast", "-fvisibility=hidden", "-fPIC", "-shared", "-pthread", "-I.")
_BUILD_SECONDS = 600
_LIBRARY = "library.so"

Result = TypeVar("Result")


def load_library(variant: Variant) -> ctypes.CDLL:
    """Builds the variant unless the cache has it. Each call loads a new copy, so keep the result."""
    compiler = toolchain.find_compiler()
    files = with_headers(variant.source, (variant.source.parent, INCLUDE))
    command = [*compiler.command, *_FLAGS, *(f"-D{name}={value}" for name, value in variant.settings)]
    ingredients = (files, command, compiler, platform.libc_ver())
    name = variant.source.name
    return _load(name, cache.fetch(f"{variant.source.stem}-cpu", ingredients, lambda: _build(name, files, command)))


@functools.cache
def library_or_reason(source: Path, dtype: torch.dtype) -> ctypes.CDLL | str:
    """The kernels for one element type, or why there are none: a failed build is not tried again."""
    try:
        return load_library(Variant(source, (("ELEMENT", ELEMENTS[dtype]),)))
    except KernelError as error:
        return str(error)


def unsupported_reason(source: Path, dtype: torch.dtype) -> str | None:
    """Why the kernels cannot run. The first call for a dtype builds them."""
    library = library_or_reason(source, dtype)
    return library if isinstance(library, str) else None


def library_for(source: Path, dtype: torch.dtype) -> ctypes.CDLL:
    """Raises KernelError if there is an `unsupported_reason`."""
    library = library_or_reason(source, dtype)
    if isinstance(library, str):
        raise KernelUnavailableError(library)
    return library


def _build(name: str, files: dict[str, bytes], command: list[str]) -> bytes:
    """Works on copies in a private folder: no other build interferes, and ninja meets no path it cannot spell."""
    ninja = toolchain.find_ninja()
    line = shlex.join([*command, name, "-o", _LIBRARY]).replace("$", "$$")
    recipe = os.fsencode(f"rule compile\n  command = {line}\nbuild {_LIBRARY}: compile\n")

    def build(folder: Path) -> bytes:
        for file, content in {**files, "build.ninja": recipe}.items():
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (folder / file).write_bytes(content)
        toolchain.run([ninja], _BUILD_SECONDS, folder)
        return (folder / _LIBRARY).read_bytes()

    try:
        return _in_private_folder(build)
    except (KernelError, OSError) as error:
        raise KernelError(f"building {name} with {command[0]} failed: {error}") from error


def _load(name: str, library: bytes) -> ctypes.CDLL:
    """Maps a private copy, which nothing that happens to the cache can damage."""

    def load(folder: Path) -> ctypes.CDLL:
        (folder / _LIBRARY).write_bytes(library)
        return ctypes.CDLL(str(folder / _LIBRARY))

    try:
        return _in_private_folder(load)
    except OSError as error:
        raise KernelError(f"cannot load the library built from {name}: {error}") from error


def _in_private_folder(work: Callable[[Path], Result]) -> Result:
    """The system's temporary folder may be read-only, full or mounted `noexec`. Then the cache's has to do."""

    def attempt(parent: Path | None) -> Result:
        with tempfile.TemporaryDirectory(prefix="widekernel-", dir=parent, ignore_cleanup_errors=True) as folder:
            return work(Path(folder).absolute())

    try:
        return attempt(None)
    except OSError as first:
        try:
            cache.folder().mkdir(parents=True, exist_ok=True)
            return attempt(cache.folder())
        except OSError as second:
            raise OSError(f"{first}; {second}") from second


__getattr__ = moves.attributes_of(__name__)
