"""Compiles CUDA sources with NVRTC, which needs neither a GPU nor a toolkit."""

import functools
import os
from pathlib import Path
from typing import Any

from . import cache
from .errors import KernelError, KernelUnavailableError
from .plan import Variant
from .sources import with_headers

INCLUDE = Path(__file__).parent / "include"

# These share no cubins with other GPUs. CUDA 13 renamed sm_101 to sm_110.
_TEGRA = (53, 62, 72, 87, 88, 101, 110)


def version() -> tuple[int, int]:
    """Raises KernelError where there is no NVRTC."""
    _, major, minor = _bindings().nvrtcVersion()
    return major, minor


def compile_cubin(variant: Variant, architecture: int) -> bytes:
    """An image that the driver can load on `architecture`: a cubin, or PTX for a GPU newer than NVRTC knows."""
    folders = (variant.source.parent, INCLUDE)
    files = with_headers(variant.source, folders)
    target = _target(architecture)
    definitions = [f"-D{name}={value if isinstance(value, str) else int(value)}" for name, value in variant.settings]
    options = [f"-arch={target}", "-std=c++17", "-default-device", *definitions]

    def build() -> bytes:
        includes = [f"-I{folder}" for folder in folders]
        return _compile(variant.source.name, files[variant.source.name], options + includes, target)

    return cache.fetch(f"{variant.source.stem}-{target}", (files, options, version()), build)


@functools.cache
def _bindings() -> Any:
    try:
        from cuda.bindings import nvrtc
    except ImportError as error:
        raise KernelUnavailableError(f"the cuda-bindings package cannot be imported ({error})") from error
    try:
        nvrtc.nvrtcVersion()  # the first call loads the library
    except (RuntimeError, OSError) as error:
        reason = str(error).partition("\n")[0]
        raise KernelUnavailableError(
            f"NVRTC, which comes with PyTorch's CUDA wheels, cannot be loaded ({reason})"
        ) from error
    return nvrtc


def _target(architecture: int) -> str:
    supported = _checked(_bindings().nvrtcGetSupportedArchs())
    if architecture in supported:
        return f"sm_{architecture}"
    older = [each for each in supported if each < architecture and each not in _TEGRA]
    if not older:
        raise KernelUnavailableError("NVRTC {}.{} cannot compile for sm_{}".format(*version(), architecture))
    # A cubin runs on later GPUs of its own major version only. For the rest, the driver compiles PTX.
    nearest = max(older)
    runs_cubin = nearest // 10 == architecture // 10 and architecture not in _TEGRA
    return f"sm_{nearest}" if runs_cubin else f"compute_{nearest}"


def _compile(name: str, text: bytes, options: list[str], target: str) -> bytes:
    nvrtc = _bindings()
    program = _checked(nvrtc.nvrtcCreateProgram(text, os.fsencode(name), 0, [], []))

    def output(size: Any, copy: Any) -> bytes:
        buffer = b" " * _checked(size(program))  # the bindings fill a bytes object in place
        if len(buffer) <= 1:
            return b""  # all one-byte objects are shared, so they must not be written to
        _checked(copy(program, buffer))
        return buffer

    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [os.fsencode(option) for option in options])
        if int(status):
            log = output(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode(errors="replace")
            raise KernelError(f"cannot compile {name} with {' '.join(options)}: {status.name}\n" + log.rstrip("\0\n"))
        if target.startswith("sm_"):
            return output(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
        return output(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if int(status):
        raise KernelError(f"NVRTC failed with {status.name}")
    return values[0] if values else None
