"""Compiles the emulator's runtime and the kernels with the host compiler, into a cache keyed on content."""

import functools
import hashlib
import os
import subprocess
import tempfile
from pathlib import Path

import torch
from widekernel.ops.runtime import plan, sources

HERE = Path(__file__).resolve().parent
CACHE = HERE.parents[1] / "build" / "emulator"
COMPILER = os.environ.get("CXX", "g++")

VECTOR_FLAGS = ["-mavx2", "-mfma"] if torch.backends.cpu.get_cpu_capability().startswith("AVX") else []
COMMON_FLAGS = [
    "-std=c++20",
    "-fPIC",
    "-fvisibility=hidden",
    "-fno-strict-aliasing",
    "-fno-exceptions",
    # Hardening that some distributions turn on takes a change of stack for an attack.
    "-fno-stack-protector",
    "-fcf-protection=none",
    "-U_FORTIFY_SOURCE",
    *VECTOR_FLAGS,
]
RUNTIME_FLAGS = [*COMMON_FLAGS, "-O2", "-Wno-psabi", f"-I{HERE / 'include'}"]
KERNEL_FLAGS = [
    *COMMON_FLAGS,
    "-Og",  # compiling costs more than running
    "-gdwarf-4",  # addr2line 2.40 names the wrong file with version 5
    "-g1",  # line numbers for failed checks
    "-fno-threadsafe-statics",
    "-Werror=return-type",
    "-fsanitize=alignment,bounds,shift-exponent",
    "-fno-sanitize-recover=all",  # checks that never return compile faster
]


class EmulatorError(Exception):
    """A kernel did not compile, or did something that would be a fault on a GPU."""


@functools.cache
def runtime_library() -> Path:
    text = "".join(f'#include "{source}"\n' for source in sorted((HERE / "runtime").glob("*.cpp")))
    files = [path.read_bytes() for folder in ("include", "runtime") for path in sorted((HERE / folder).iterdir())]
    return _build("runtime", text, files, RUNTIME_FLAGS, [])


@functools.cache
def kernel_library(variant: plan.Variant) -> Path:
    source = variant.source.resolve()
    lines = [
        "#include <cuda_builtins.h>",
        "#include <signature.h>",
        *(f"#define {name} {value}" for name, value in variant.settings),
        f'#include "{source}"',
        f"EMULATOR_EXPORT_KERNEL({source.stem})",
    ]
    # Our folder comes first, so that our ptx.cuh shadows the real one.
    folders = [HERE / "include", source.parent, Path(plan.__file__).resolve().parent / "include"]
    flags = [*KERNEL_FLAGS, *(f"-I{folder}" for folder in folders)]
    roots = source, HERE / "include" / "cuda_builtins.h", HERE / "include" / "signature.h"
    files = [content for root in roots for content in sources.with_headers(root, folders).values()]
    # The runtime has the sanitizer's handlers, so the compiler's own library stays out.
    return _build(source.stem, "\n".join(lines), files, flags, ["-nostdlib", str(runtime_library()), "-lgcc"])


def _build(name: str, text: str, files: list[bytes], flags: list[str], libraries: list[str]) -> Path:
    """`files` holds the contents of all that `text` includes, other than the compiler's own headers."""
    key = hashlib.sha256(repr((_compiler_version(), text, files, flags, libraries)).encode()).hexdigest()
    library = CACHE / f"{name}-{key[:20]}.so"
    if not library.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            source, output = Path(folder, f"{name}.cpp"), Path(folder, library.name)
            source.write_text(text)
            _run_compiler([*flags, "-pipe", "-shared", str(source), *libraries, "-o", str(output)])
            output.replace(library)
    return library


@functools.cache
def _compiler_version() -> str:
    return _run_compiler(["--version"])


def _run_compiler(arguments: list[str]) -> str:
    try:
        result = subprocess.run([COMPILER, *arguments], capture_output=True, text=True)
    except FileNotFoundError:
        raise EmulatorError(f"the emulator needs a C++ compiler, and {COMPILER} was not found") from None
    if result.returncode:
        raise EmulatorError(f"{COMPILER} failed:\n{result.stderr[:8000]}")
    return result.stdout
