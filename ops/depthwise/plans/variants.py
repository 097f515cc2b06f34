"""What every plan needs to name a kernel."""

from pathlib import Path

import torch

from ...runtime.plan import ELEMENTS, Launch, Variant

_KERNELS = Path(__file__).parents[1] / "kernels"

MOST_SPLITS = 65535  # gridDim.y


def variant(name: str, dtype: torch.dtype, **settings: int) -> Variant:
    numbers = ((key.upper(), int(value)) for key, value in settings.items())
    return Variant(_KERNELS / f"{name}.cu", (("ELEMENT", ELEMENTS[dtype]), *numbers))


def with_weights_in(dtype: torch.dtype, launch: Launch) -> Launch:
    kernel = launch.variant
    if ("ELEMENT", ELEMENTS[dtype]) in kernel.settings:
        return launch
    return launch._replace(variant=Variant(kernel.source, (*kernel.settings, ("WEIGHT", ELEMENTS[dtype]))))


def sum_type(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)
