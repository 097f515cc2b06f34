"""Builds C++ sources with ninja and the host compiler, and loads them through ctypes."""

import ctypes
import os
import platform
import shlex
import tempfile
from pathlib import Path

from . import cache, toolchain
from .errors import KernelError
from .plan import Variant
from .sources import with_headers

INCLUDE = Path(__file__).parent / "host"
_FLAGS = ("-std=c++17", "-O2", "-ffp-contract=fast", "-fvisibility=hidden", "-fPIC", "-shared", "-pthread", "-I.")
_BUILD_SECONDS = 600


def load_library(variant: Variant) -> ctypes.CDLL:
    """Builds the variant unless the cache has it. Each call loads a new copy, so keep the result."""
    compiler = toolchain.find_compiler()
    files = with_headers(variant.source, (variant.source.parent, INCLUDE))
    command = [*compiler.command, *_FLAGS, *(f"-D{name}={value}" for name, value in variant.settings)]
    ingredients = (files, command, compiler, platform.libc_ver())
    name = variant.source.name
    return _load(name, cache.fetch(f"{variant.source.stem}-cpu", ingredients, lambda: _build(name, files, command)))


def _build(name: str, files: dict[str, bytes], command: list[str]) -> bytes:
    """Works on copies in a private folder: no other build interferes, and ninja meets no path it cannot spell."""
    ninja = toolchain.find_ninja()
    line = shlex.join([*command, name, "-o", "library.so"]).replace("$", "$$")
    recipe = os.fsencode(f"rule compile\n  command = {line}\nbuild library.so: compile\n")
    try:
        with _private_folder(None) as folder:
            for file, content in {**files, "build.ninja": recipe}.items():
                Path(folder, file).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, file).write_bytes(content)
            toolchain.run([ninja], _BUILD_SECONDS, folder)
            return Path(folder, "library.so").read_bytes()
    except (KernelError, OSError) as error:
        raise KernelError(f"building {name} with {command[0]} failed: {error}") from error


def _load(name: str, library: bytes) -> ctypes.CDLL:
    """Maps a private copy, which nothing that happens to the cache can damage."""
    reasons = []
    for parent in (None, cache.folder()):  # the temporary folder may be mounted `noexec`
        try:
            with _private_folder(parent) as folder:
                path = Path(folder, "library.so")
                path.write_bytes(library)
                return ctypes.CDLL(str(path.absolute()))
        except OSError as error:
            reasons.append(str(error))
    raise KernelError(f"cannot load the library built from {name}: {'; '.join(reasons)}")


def _private_folder(parent: Path | None) -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="widekernel-", dir=parent, ignore_cleanup_errors=True)
