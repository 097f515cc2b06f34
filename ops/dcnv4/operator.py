"""The two passes as `torch.library` operators. Their results are contiguous.

One operator gives both gradients, since they share the work of locating the points. One that is not asked for is
returned with no elements.
"""

from collections.abc import Sequence
from math import prod
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from ...errors import InputError, UnavailableError
from .. import backends, binding, modes
from ..checks import check_alike
from . import arguments
from .dispatch import Sampling
from .geometry import Geometry, point_count

_SETTINGS = (
    "int[2] kernel_size, int[2] stride, int[2] padding, int[2] dilation, int groups, float offset_scale, "
    "bool remove_center, str backend"
)
_library = torch.library.Library("widekernel", "FRAGMENT")
_library.define(f"dcnv4(Tensor value, Tensor offset_mask, {_SETTINGS}) -> Tensor", tags=(torch.Tag.pt2_compliant_tag,))
_library.define(
    f"dcnv4_backward(Tensor grad_output, Tensor value, Tensor offset_mask, bool[2] needed, {_SETTINGS})"
    " -> (Tensor, Tensor)",
    tags=(torch.Tag.pt2_compliant_tag,),
)
forward = torch.ops.widekernel.dcnv4.default
backward = torch.ops.widekernel.dcnv4_backward.default


def _geometry(value: Tensor, offset_mask: Tensor, settings: tuple) -> Geometry:
    arguments.check_tensors(value, offset_mask)
    check_alike("value", value, "offset_mask", offset_mask)
    return arguments.checked_geometry(value.shape, offset_mask.shape, arguments.checked_options(*settings[:-1]))


def _check_grad_output(grad_output: Tensor, value: Tensor, geometry: Geometry) -> None:
    check_alike("value", value, "grad_output", grad_output)
    if tuple(grad_output.shape) != geometry.output_shape:
        raise InputError(f"grad_output must have shape {geometry.output_shape}, got {tuple(grad_output.shape)}")


def _bind(operands: binding.Operands, settings: tuple) -> Sampling:
    value, offset_mask = operands
    return Sampling(
        _geometry(value, offset_mask, settings), value.dtype, value.device, backends.requested(settings[-1])
    )


bindings = binding.Bindings(_bind)


def _sampling(value: Tensor, offset_mask: Tensor, settings: tuple) -> Sampling:
    backends.hold_for_recomputation()  # for compiled code inside an eager checkpoint
    return bindings((value, offset_mask), (*map(tuple, settings[:4]), *settings[4:]))


def _run_forward(value: Tensor, offset_mask: Tensor, *settings: Any) -> Tensor:
    return _sampling(value, offset_mask, settings).forward(value, offset_mask)


def _fake_forward(value: Tensor, offset_mask: Tensor, *settings: Any) -> Tensor:
    return value.new_empty(_geometry(value, offset_mask, settings).output_shape)


def _run_backward(grad: Tensor, value: Tensor, offset_mask: Tensor, needed: Sequence[bool], *settings: Any) -> tuple:
    sampling = _sampling(value, offset_mask, settings)
    _check_grad_output(grad, value, sampling.geometry)
    gradients = sampling.backward(grad, value, offset_mask, needed)
    return tuple(value.new_empty(0) if gradient is None else gradient for gradient in gradients)


def _fake_backward(grad: Tensor, value: Tensor, offset_mask: Tensor, needed: Sequence[bool], *settings: Any) -> tuple:
    _check_grad_output(grad, value, _geometry(value, offset_mask, settings))
    return value.new_empty(value.shape if needed[0] else 0), value.new_empty(offset_mask.shape if needed[1] else 0)


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.settings = inputs[2:]


def gradients(grad: Tensor, value: Tensor, offset_mask: Tensor, needed: Sequence[bool], settings: tuple) -> tuple:
    grad_value, grad_offset_mask = backward(grad, value, offset_mask, needed, *settings)
    return grad_value if needed[0] else None, grad_offset_mask if needed[1] else None


def _differentiate(ctx: Any, grad: Tensor) -> tuple:
    value, offset_mask = ctx.saved_tensors
    return *gradients(grad, value, offset_mask, ctx.needs_input_grad[:2], ctx.settings), *(None for _ in ctx.settings)


def _refuse_second_derivative(ctx: Any, *grads: Tensor) -> NoReturn:
    raise UnavailableError("dcnv4 has no second derivative under autograd; torch.func differentiates it to any order")


def _pass_flops(output_shape: Sequence[int], settings: tuple) -> int:
    """A multiply-add for each of a point's four neighbours."""
    return 8 * prod(output_shape) * point_count(settings[0], settings[6])


def _forward_flops(value: Any, offset_mask: Any, *settings: Any, out_shape: Sequence[int], **_: Any) -> int:
    return _pass_flops(out_shape, settings)


def _backward_flops(grad: Any, value: Any, offset_mask: Any, needed: Sequence[bool], *settings: Any, **_: Any) -> int:
    return sum(needed) * _pass_flops(grad, settings)


_library.impl(forward, _run_forward, "CompositeExplicitAutograd")
_library.impl(backward, _run_backward, "CompositeExplicitAutograd")
torch.library.register_fake(forward, _fake_forward, lib=_library)
torch.library.register_fake(backward, _fake_backward, lib=_library)
torch.library.register_autograd(forward, _differentiate, setup_context=_save, lib=_library)
torch.library.register_autograd(backward, _refuse_second_derivative, lib=_library)
register_flop_formula(forward.overloadpacket)(_forward_flops)
register_flop_formula(backward.overloadpacket)(_backward_flops)
modes.register_autocast(_library, forward)
