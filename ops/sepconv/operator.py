"""The four passes as `torch.library` operators.

The sum of `grad_output * output` is linear in each of grad_output, input, vertical and horizontal, and each pass is its
derivative by one of them. The gradients of a pass are therefore the other three passes, so derivatives of any order
run on the same backend. `channels_last` is the layout of the result.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from .. import backends, layout, modes
from ..binding import Gradients, Operands
from . import arguments, dispatch

_library = torch.library.Library("widekernel", "FRAGMENT")


def is_channels_last(tensor: Tensor) -> bool:
    return layout.is_channels_last(tensor.shape, tensor.stride())


def for_backward(operands: Operands, needed: Sequence[bool]) -> Operands:
    """Each operand is needed only for the gradients of the others."""
    count = sum(needed)
    return [operand if count > own else None for operand, own in zip(operands, needed, strict=True)]


def _call_operator(role: str, operands: Operands, channels_last: bool, backend: str) -> Tensor:
    return _PASSES[role].operator(*operands, channels_last, backend)


def gradients(
    result: str,
    grad: Tensor,
    saved: Operands,
    needed: Sequence[bool],
    layouts: Sequence[bool],
    backend: str,
    run: Callable[[str, Operands, bool, str], Tensor] = _call_operator,
) -> Gradients:
    """Of the operands of the pass that returned `result`."""
    roles = _PASSES[result].roles
    known = dict(zip((result, *roles), (grad, *saved), strict=True))
    return [
        run(role, [known[other] for other in _PASSES[role].roles], channels_last, backend) if is_needed else None
        for role, channels_last, is_needed in zip(roles, layouts, needed, strict=True)
    ]


class _Pass:
    """Registers the operator that returns `result`, one of `arguments.ROLES`, from the other three."""

    def __init__(self, result: str) -> None:
        self.result = result
        self.roles = arguments.operand_roles(result)
        name = "sepconv" if result == "output" else f"sepconv_{result}_gradient"
        operands = ", ".join(f"Tensor {'grad_output' if role == 'output' else role}" for role in self.roles)
        schema = f"{name}({operands}, bool channels_last, str backend) -> Tensor"
        _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        self.operator = getattr(torch.ops.widekernel, name).default
        _library.impl(self.operator, self.run, "CompositeExplicitAutograd")
        torch.library.register_fake(self.operator, self.allocate, lib=_library)
        torch.library.register_autograd(self.operator, self.differentiate, setup_context=self.save, lib=_library)
        register_flop_formula(self.operator.overloadpacket)(self.flops)

    def allocate(self, first: Tensor, second: Tensor, third: Tensor, channels_last: bool, backend: str) -> Tensor:
        return layout.empty(first, arguments.checked_shape(self.result, (first, second, third)), channels_last)

    def run(self, first: Tensor, second: Tensor, third: Tensor, channels_last: bool, backend: str) -> Tensor:
        backends.hold_for_recomputation()  # for compiled code inside an eager checkpoint
        return dispatch.run(self.result, (first, second, third), channels_last, backend)

    def save(self, ctx: Any, inputs: tuple, output: Tensor) -> None:
        *operands, _, ctx.backend = inputs
        ctx.layouts = [is_channels_last(operand) for operand in operands]
        ctx.save_for_backward(*for_backward(operands, [operand.requires_grad for operand in operands]))

    def differentiate(self, ctx: Any, grad: Tensor) -> tuple:
        needed = ctx.needs_input_grad[:3]
        return *gradients(self.result, grad, ctx.saved_tensors, needed, ctx.layouts, ctx.backend), None, None

    def flops(self, *inputs: Any, out_shape: torch.Size, **_: Any) -> int:
        """A multiply-add per element of each window, and one per tap of the filter that is applied second."""
        shapes = {self.result: out_shape, **dict(zip(self.roles, inputs[:3], strict=True))}
        rows, columns = shapes["vertical"][1], shapes["horizontal"][1]
        return 2 * prod(shapes["output"]) * (rows * columns + (columns if self.result == "horizontal" else rows))


_PASSES = {role: _Pass(role) for role in arguments.ROLES}
forward = _PASSES["output"].operator
modes.register_autocast(_library, forward)
