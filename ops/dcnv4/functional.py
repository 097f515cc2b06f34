"""DCNv4 as a function, which takes the eager way or one that tracers can follow."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_variadic

from .. import backends, layout
from ..checks import PerAxis, check_alike
from ..modes import autocast_if_enabled, is_eager, is_transformed
from ..torch_internals import is_exporting
from . import arguments, definition, eager, onnx_form, operator
from .geometry import Options


def dcnv4(
    value: Tensor,
    offset_mask: Tensor,
    kernel_size: PerAxis = 3,
    stride: PerAxis = 1,
    padding: PerAxis = 1,
    dilation: PerAxis = 1,
    *,
    groups: int,
    offset_scale: float = 1.0,
    remove_center: bool = False,
    backend: str | None = None,
) -> Tensor:
    """Sums `value` at the K points of a window, which each output pixel and group moves and weights for itself.

    `value` is (N, H, W, C), and the output (N, Ho, Wo, C), with the Ho and Wo of a convolution. `offset_mask` is
    (N, Ho, Wo, 3 * K * groups), or that padded to a multiple of 8 columns. It holds for each group K offsets (x, y) in
    pixels and then K weights, with the points listed column by column. `offset_scale` scales the window about its
    centre, offsets included. `backend=None` follows `use_backend`.
    """
    is_compiling = torch.compiler.is_compiling()
    if not is_compiling and has_torch_function_variadic(value, offset_mask):
        tensors = (value, offset_mask)
        keywords: dict[str, Any] = {"groups": groups, "offset_scale": offset_scale, "remove_center": remove_center}
        keywords["backend"] = backend
        return handle_torch_function(dcnv4, tensors, *tensors, kernel_size, stride, padding, dilation, **keywords)
    backend = backends.requested(backend)
    arguments.check_tensors(value, offset_mask)
    given = (kernel_size, stride, padding, dilation, groups, offset_scale, remove_center)
    if is_eager(value, offset_mask) and not value.is_meta:
        output = eager.dcnv4(value, offset_mask, given, backend)
    else:
        options = arguments.checked_options(*given)
        if torch.jit.is_tracing():
            return _by_definition(value, offset_mask, options, backend, "torch.jit.trace")
        if is_transformed():
            return _by_definition(value, offset_mask, options, backend, "torch.func or forward-mode differentiation")
        if is_exporting() and backend != "custom" and not onnx_form.export.keeps_operator:
            return _by_definition(value, offset_mask, options, backend, "torch.export")
        if backends.compiles_definition(backend, "dcnv4"):
            output = _by_definition(value, offset_mask, options, backend, "torch.compile")
        else:
            output = operator.forward(value, offset_mask, *options, backend)
    return output if value.stride(3) <= 1 else _in_format_of(value, output)


def _in_format_of(value: Tensor, output: Tensor) -> Tensor:
    """For a `value` whose channels may not be innermost, such as a permuted (N, C, H, W) tensor."""
    if layout.is_channels_last(value.shape, value.stride()):  # PyTorch's format, which takes axis 1 for the channels
        return output.contiguous(memory_format=torch.channels_last)
    planes = value.permute(0, 3, 1, 2)
    if layout.is_channels_last(planes.shape, planes.stride()):
        return output
    return output.permute(0, 3, 1, 2).contiguous().permute(0, 2, 3, 1)


def _by_definition(value: Tensor, offset_mask: Tensor, options: Options, backend: str, circumstance: str) -> Tensor:
    """For graphs that should load without us, and for transforms, which registered operators cannot serve."""
    backends.take_definition(backend, circumstance)
    value, offset_mask = autocast_if_enabled(value, offset_mask)
    check_alike("value", value, "offset_mask", offset_mask)
    geometry = arguments.checked_geometry(value.shape, offset_mask.shape, options)
    return definition.dcnv4(geometry, value, offset_mask)
