"""Finds the host's C++ compiler and ninja."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from .errors import KernelError, KernelUnavailableError

_PROBE_SECONDS = 60
# Compilers disagree on how to ask for this CPU's instruction set, and some cannot be asked.
_NATIVE_FLAGS: tuple[tuple[str, ...], ...] = (("-march=native",), ("-mcpu=native",), ())


class Compiler(NamedTuple):
    command: tuple[str, ...]  # with the flag that targets this CPU
    version: str
    macros: tuple[str, ...]  # what it predefines, which spells out the instruction set


def find_compiler() -> Compiler:
    """`CXX` if it is set, else the first usual name on PATH that works."""
    if sys.platform == "win32":
        raise KernelUnavailableError("the CPU kernels are not built on Windows")
    if chosen := os.environ.get("CXX", "").strip():
        try:
            return _probe([chosen] if shutil.which(chosen) else shlex.split(chosen))
        except (KernelError, ValueError) as error:
            raise KernelUnavailableError(f"CXX={chosen} is not a working C++ compiler: {error}") from error
    reason = "none of c++, g++ and clang++ is on PATH"
    for path in filter(None, map(shutil.which, ("c++", "g++", "clang++"))):
        try:
            return _probe([path])
        except KernelError as error:
            reason = f"{path}: {error}"
    raise KernelUnavailableError(f"no C++ compiler ({reason}); install one or set CXX")


def find_ninja() -> str:
    """The ninja package's program comes first, since PATH lacks it unless its environment is activated."""
    try:
        from ninja import BIN_DIR as folder
    except ImportError:
        folder = ""
    path = shutil.which("ninja", path=folder) or shutil.which("ninja")
    if path is None:
        raise KernelUnavailableError("ninja is not installed; run `pip install ninja`")
    return os.path.abspath(path)


def run(command: list[str], seconds: int, folder: Path | None = None) -> str:
    """What the command printed. A failure or a timeout is a KernelError that carries it."""
    try:
        result = subprocess.run(
            command, cwd=folder, timeout=seconds, stdin=subprocess.DEVNULL, capture_output=True, errors="replace"
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise KernelError(str(error)) from error
    if result.returncode:
        raise KernelError(f"exit status {result.returncode}\n{result.stdout}{result.stderr}".strip())
    return result.stdout


def _probe(words: list[str]) -> Compiler:
    program = shutil.which(words[0])
    if program is None:
        raise KernelError(f"{words[0]} is not a program")
    command = [os.path.abspath(program), *words[1:]]  # builds run in another folder
    version = run([*command, "--version"], _PROBE_SECONDS).partition("\n")[0]
    reason = "it does not preprocess C++"
    for native in _NATIVE_FLAGS:
        try:
            macros = run([*command, *native, "-dM", "-E", "-x", "c++", os.devnull], _PROBE_SECONDS)
        except KernelError as error:
            reason = str(error)
            continue
        if "__cplusplus" in macros:
            return Compiler((*command, *native), version, tuple(sorted(macros.splitlines())))
    raise KernelError(reason)
