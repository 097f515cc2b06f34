"""MONAI's MedNeXt as it ships, for `bench --models`: `monai_mednext_b_k5` is size B with 5x5x5 kernels."""

import importlib.util
import re

from torch import nn

from ...errors import InputError, UnavailableError

_NAME = re.compile(r"monai_mednext_([sbml])_k([357])")
_SIZE_MULTIPLE = 16  # four halvings

METHOD = "MedNeXt is MONAI's, with one input channel and two classes, and its cross-entropy is over every voxel."


def is_model(name: str) -> bool:
    return _NAME.fullmatch(name) is not None


def check(name: str, size: int | None) -> None:
    if importlib.util.find_spec("monai") is None:
        raise UnavailableError(f"{name} needs MONAI: pip install 'widekernel[medical]'")
    if size and (size % _SIZE_MULTIPLE or size == _SIZE_MULTIPLE):  # GroupNorm refuses a single voxel
        raise InputError(f"--image-size must be a multiple of {_SIZE_MULTIPLE} from 32 up for {name}, got {size}")


def default_size(on_gpu: bool) -> int:
    return 128 if on_gpu else 32


def create_model(name: str) -> nn.Module:
    from monai.networks.nets.mednext import create_mednext

    size, kernel = _NAME.findall(name)[0]
    return create_mednext(size, kernel_size=int(kernel))
