"""What every plan needs to name a kernel."""

from pathlib import Path

import torch

from ...runtime.plan import ELEMENTS, Launch, Variant, ceil_div

_KERNELS = Path(__file__).parents[1] / "kernels"

MOST_SPLITS = 65535  # gridDim.y
LONGEST_SUM = 4096  # MMAs into one accumulator of a 16-bit pass; each truncates about 1.5e-8 of it


def variant(name: str, dtype: torch.dtype, **settings: int) -> Variant:
    numbers = ((key.upper(), int(value)) for key, value in settings.items())
    return Variant(_KERNELS / f"{name}.cu", (("ELEMENT", ELEMENTS[dtype]), *numbers))


def with_weights_in(dtype: torch.dtype, launch: Launch) -> Launch:
    kernel = launch.variant
    if ("ELEMENT", ELEMENTS[dtype]) in kernel.settings:
        return launch
    return launch._replace(variant=Variant(kernel.source, (*kernel.settings, ("WEIGHT", ELEMENTS[dtype]))))


def even_piece(size: int, most: int) -> int:
    return ceil_div(size, ceil_div(size, most))


def sum_type(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)
