"""The modes of PyTorch that change how an operator must run: autocast, TF32, transforms, export, dispatch modes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad


def autocast(device_type: str, *tensors: Any) -> list:
    """Casts as autocast does for PyTorch's convolutions. What is not a tensor passes through."""
    dtype = torch.get_autocast_dtype(device_type)
    return [
        tensor.to(dtype=dtype)
        if isinstance(tensor, Tensor) and tensor.dtype not in (dtype, torch.float64) and tensor.is_floating_point()
        else tensor
        for tensor in tensors
    ]


def autocast_if_enabled(*tensors: Tensor) -> Sequence[Tensor]:
    device_type = tensors[0].device.type
    enabled = torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)
    return autocast(device_type, *tensors) if enabled else tensors


def register_autocast(library: torch.library.Library, operator: Any) -> None:
    """`torch.library.register_autocast` fixes one dtype, where a convolution follows the region's."""

    def register(device_type: str) -> None:
        def cast_and_run(*operands: Any) -> Tensor:
            with torch._C._DisableAutocast():
                return operator(*autocast(device_type, *operands))

        library.impl(operator, cast_and_run, f"Autocast{device_type.upper()}")

    for device_type in ("cpu", "cuda", "mps", "xpu"):
        register(device_type)


@contextmanager
def cudnn_settings(*, tf32: bool, benchmark: bool | None = None) -> Iterator[None]:
    """Sets both of PyTorch's TF32 switches. Parts of it read the older, which raises while the two disagree."""
    cudnn: Any = torch.backends.cudnn
    wanted = (
        (cudnn, "benchmark", cudnn.benchmark if benchmark is None else benchmark),
        (cudnn, "allow_tf32", tf32),
        (cudnn.conv, "fp32_precision", "tf32" if tf32 else "ieee"),
    )
    changes = []
    for owner, name, value in wanted:
        with suppress(RuntimeError):
            changes.append((owner, name, value, getattr(owner, name)))
    try:
        for owner, name, value, _ in changes:
            setattr(owner, name, value)
        yield
    finally:
        for owner, name, _, previous in changes:
            setattr(owner, name, previous)


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation is active. Registered operators cannot serve those."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_exporting() -> bool:
    # In PyTorch 2.11, `torch.compiler.is_exporting()` is also true under `torch.compile`.
    return torch.compiler._is_exporting_flag


def is_unwatched(tensor: Any) -> bool:
    """Whether `tensor` is plain memory, with no subclass, transform or dispatch mode that must see its operators."""
    return (
        (type(tensor) is Tensor or type(tensor) is torch.nn.Parameter)
        and torch._C._has_storage(tensor)
        and not torch._C._len_torch_dispatch_stack()
        # Only the dispatcher gives these their values. Autograd passes such zeros, with no memory, back from `sgn`.
        and not tensor._is_zerotensor()
        and not tensor.is_neg()
    )


def is_eager(tensor: Any) -> bool:
    """Whether operators on `tensor` simply run, with nothing that traces, transforms or records them."""
    return (
        not torch.compiler.is_compiling()
        and is_unwatched(tensor)
        and not torch._C._is_tracing()
        and not is_transformed()
    )
