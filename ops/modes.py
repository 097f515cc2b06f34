"""The modes of PyTorch that change how an operator must run: autocast, TF32, transforms, export, dispatch modes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from . import torch_internals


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
    enabled = device_type != "meta" and torch.is_autocast_enabled(device_type)
    return autocast(device_type, *tensors) if enabled else tensors


def autocast_dtype(input: Tensor) -> torch.dtype:
    """What a convolution or a linear layer would compute `input` in."""
    device_type = input.device.type
    is_cast = input.dtype != torch.float64 and device_type != "meta" and torch.is_autocast_enabled(device_type)
    return torch.get_autocast_dtype(device_type) if is_cast else input.dtype


def float32_under_autocast(input: Tensor) -> torch.dtype:
    """The dtype of PyTorch's LayerNorm and GroupNorm."""
    is_cast = input.is_cuda and input.dtype != torch.float64 and torch.is_autocast_enabled("cuda")
    return torch.float32 if is_cast else input.dtype


def register_autocast(library: torch.library.Library, operator: Any) -> None:
    """`torch.library.register_autocast` fixes one dtype, where a convolution follows the region's."""

    def register(device_type: str) -> None:
        def cast_and_run(*operands: Any) -> Tensor:
            with torch_internals.DisableAutocast():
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
    return torch_internals.are_functorch_transforms_active() or torch_internals.is_in_forward_ad()


def is_eager(*tensors: Any) -> bool:
    """Whether operators on these tensors simply run, with nothing that traces, transforms or records them."""
    if torch.compiler.is_compiling() or torch_internals.dispatch_mode_count():
        return False
    for tensor in tensors:
        if tensor is not None and type(tensor) is not Parameter and not _is_plain_memory(tensor):
            return False
    return not torch_internals.is_tracing() and not is_transformed()


def _is_plain_memory(tensor: Any) -> bool:
    return (
        type(tensor) is Tensor
        and torch_internals.has_storage(tensor)
        # Only the dispatcher gives these their values. Autograd passes such zeros, with no memory, back from `sgn`.
        and not torch_internals.is_zero_tensor(tensor)
        and not tensor.is_neg()
    )
