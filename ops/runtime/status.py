"""What `widekernel info` says about compilers and the cache."""

from collections.abc import Callable

from . import cache, nvrtc, toolchain
from .errors import KernelError


def report() -> dict[str, str]:
    """Compiles nothing and does not start CUDA."""
    sizes = cache.entry_sizes()
    unwritable = cache.unwritable_reason()
    return {
        "NVRTC": _or_reason(lambda: "{}.{}".format(*nvrtc.version())),
        "C++ compiler": _or_reason(_compiler),
        "ninja": _or_reason(_ninja),
        "cache folder": str(cache.folder()),
        "cache size": f"{len(sizes)} {'kernel' if len(sizes) == 1 else 'kernels'}, {sum(sizes) / 1e6:.1f} MB",
        "cache writable": f"no ({unwritable})" if unwritable else "yes",
    }


def _compiler() -> str:
    compiler = toolchain.find_compiler()
    return f"{compiler.version} ({compiler.command[0]})"


def _ninja() -> str:
    path = toolchain.find_ninja()
    return f"{toolchain.run([path, '--version'], seconds=60).strip()} ({path})"


def _or_reason(describe: Callable[[], str]) -> str:
    try:
        return describe()
    except KernelError as error:
        return "unavailable: " + " ".join(str(error).split())
