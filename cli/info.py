"""`widekernel info`: versions, devices, compilers, the kernel cache, and what `auto` would run."""

import argparse
import platform

import torch

from ..ops.dcnv4.arguments import checked_geometry, checked_options
from ..ops.dcnv4.dispatch import decide as decide_dcnv4
from ..ops.depthwise import arguments, dispatch
from ..ops.runtime import gpu, status
from ..ops.sepconv.dispatch import decide as decide_sepconv
from .benchmarks.environment import installed_version

_PACKAGES = ("widekernel", "torch", "torchvision", "timm", "lightning", "hydra-core", "cuda-bindings")

# `auto` decides by shape, so depthwise convolution is shown on typical layers: input shape, kernel size.
_EXAMPLES = (
    ("depthwise_conv2d", (64, 128, 56, 56), (31, 31)),
    ("depthwise_conv2d", (64, 128, 56, 56), (3, 3)),
    ("depthwise_conv3d", (16, 54, 16, 56, 56), (3, 3, 3)),
)


def _versions() -> dict[str, str]:
    return {
        "Python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        **{package: installed_version(package) or "not installed" for package in _PACKAGES},
        "CUDA": torch.version.cuda or "none in this PyTorch",
        "cuDNN": str(torch.backends.cudnn.version() or "none in this PyTorch"),
    }


def _devices() -> dict[str, str]:
    devices = {"cpu": f"{torch.backends.cpu.get_cpu_capability()}, threads: {torch.get_num_threads()}"}
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        found = torch.cuda.get_device_properties(index)
        devices[f"cuda:{index}"] = f"{found.name}, sm_{found.major}{found.minor}, {found.total_memory / 2**30:.0f} GiB"
    if torch.backends.mps.is_available():
        devices["mps"] = "Apple GPU"
    return devices


def _choices(device: torch.device, dtype: torch.dtype) -> dict[str, str]:
    choices = {}
    for name, shape, kernel in _EXAMPLES:
        geometry = arguments.checked_geometry(shape, (shape[1], 1, *kernel), None, 1, "same", 1, channels_last=False)
        decision = dispatch.decide("auto", geometry, dtype, device)
        layer = f"{name} {'x'.join(map(str, kernel))} on {'x'.join(map(str, shape))}"
        choices[layer] = f"{decision.backend}: {decision.reason}"
    sampling = checked_geometry((64, 56, 56, 64), (64, 56, 56, 112), checked_options(3, 1, 1, 1, 4, 1.0, False))
    decision = decide_dcnv4("auto", sampling, dtype, device)
    choices["dcnv4"] = f"{decision.backend}: {decision.reason}"
    decision = decide_sepconv("auto", (1, 3, 1130, 1970), dtype, device)
    choices["sepconv"] = f"{decision.backend}: {decision.reason}"
    return choices


def _print_section(title: str, rows: dict[str, str]) -> None:
    width = max(map(len, rows))
    print(title, *(f"  {name:<{width}}  {value}" for name, value in rows.items()), "", sep="\n", flush=True)


def main(argv: list[str]) -> int:
    argparse.ArgumentParser(
        prog="widekernel info",
        description="Show versions, devices, compilers, the kernel cache, and the backend that `auto` would take.",
    ).parse_args(argv)
    devices = _devices()
    _print_section("Versions", _versions())
    _print_section("Devices", devices)
    _print_section("Compilers and cache", status.report())
    for device in map(torch.device, devices):
        dtype = gpu.default_dtype(device)
        _print_section(f"Backend `auto` on {device}, {str(dtype).removeprefix('torch.')}", _choices(device, dtype))
    return 0
