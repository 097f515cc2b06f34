"""Lets research code import our operators under the names of the packages that it was written for."""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from typing import Any

from ..dcnv4.module import DCNv4
from .dcn_functions import DCNv3Function, DCNv4Function, dcnv3_backward
from .depthwise_conv2d_implicit_gemm import DepthWiseConv2dImplicitGEMM
from .depthwise_conv3d import DepthwiseConv3d, depthwise_conv3d
from .function_sepconv import FunctionSepconv, ModuleSepconv, sepconv_func

_SEPCONV = {"FunctionSepconv": FunctionSepconv, "ModuleSepconv": ModuleSepconv, "sepconv_func": sepconv_func}
# A package comes before its modules.
_MODULES: dict[str, dict[str, Any]] = {
    "depthwise_conv2d_implicit_gemm": {"DepthWiseConv2dImplicitGEMM": DepthWiseConv2dImplicitGEMM},
    "depthwise_conv3d": {"DepthwiseConv3d": DepthwiseConv3d, "depthwise_conv3d": depthwise_conv3d},
    "DCNv3": {"dcnv3_forward": DCNv3Function.apply, "dcnv3_backward": dcnv3_backward},
    "DCNv4": {"DCNv4": DCNv4, "DCNv4Function": DCNv4Function},
    "DCNv4.functions": {"DCNv4Function": DCNv4Function},
    "DCNv4.functions.dcnv4_func": {"DCNv4Function": DCNv4Function},
    "DCNv4.modules": {"DCNv4": DCNv4},
    "DCNv4.modules.dcnv4": {"DCNv4": DCNv4},
    "sepconv": _SEPCONV,
    "sepconv.sepconv": _SEPCONV,
}
# Repositories carry copies of these wrappers, which are of no use without what they wrap.
_WRAPPED = {
    "depthwise_conv2d_implicit_gemm": "_depthwise_conv2d_implicit_gemm_C",
    "depthwise_conv3d": "DWCONV_CUDA",
    "sepconv": "cupy",
}


def install() -> list[str]:
    """Serves each package that is not installed, and returns their names. Call it before their imports."""
    served = []
    for package in (name for name in _MODULES if "." not in name):
        if package not in sys.modules:
            found = find_spec(package)
            if found is None or not _is_usable(found):
                # The other files of a plain folder of this name stay importable.
                _serve(package, list((found and found.submodule_search_locations) or ()))
        if getattr(sys.modules.get(package), "__served_by__", None) == __name__:
            served.append(package)
    return served


def _is_usable(found: ModuleSpec) -> bool:
    if found.origin is None:  # only a folder, such as a clone of the repository
        return False
    wrapped, source = _WRAPPED.get(found.name), Path(found.origin)
    if wrapped and source.suffix == ".py" and source.is_file() and wrapped.encode() in source.read_bytes():
        return wrapped in sys.modules or find_spec(wrapped) is not None
    return True


def _serve(package: str, folders: list[str]) -> None:
    for name, members in _MODULES.items():
        if name.partition(".")[0] == package:
            spec = ModuleSpec(name, None, origin="widekernel")
            spec.submodule_search_locations = folders if name == package else []
            sys.modules[name] = module = module_from_spec(spec)
            vars(module).update(members, __served_by__=__name__)
            parent, _, last = name.rpartition(".")
            if parent:
                setattr(sys.modules[parent], last, module)
