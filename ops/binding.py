"""The short way from a call on ordinary tensors to the kernels, which every operator takes.

A training step makes hundreds of calls and is close to being bound by the host. So when nothing watches the dispatcher,
a call goes around the registered operators. Its checks, plans and launches are worked out once for each signature.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, Protocol, TypeVar

import torch
from torch import Tensor

from . import modes, torch_internals

Operands = Sequence[Any]  # tensors, with `None` for those left out
Gradients = Sequence[Tensor | None]  # one for each operand

_MOST_SIGNATURES = 4096


class Call(Protocol):
    """An operator, bound to the shapes, strides, dtypes and device of its operands and to its options."""

    def forward(self, operands: Operands, needed: Sequence[bool] | None) -> tuple[Tensor, Operands]:
        """The output, and what to save for the gradients that are `needed`, if any."""

    def backward(self, grad_output: Tensor, saved: Operands, needed: Sequence[bool]) -> Gradients: ...

    def traced_backward(self, grad_output: Tensor, saved: Operands, needed: Sequence[bool]) -> Gradients:
        """The same through operators that autograd and tracers can follow."""


Bound = TypeVar("Bound")


class Bindings(Generic[Bound]):
    """Remembers `bind(operands, options)`, which must not depend on the operands' values or addresses."""

    def __init__(self, bind: Callable[[Operands, Any], Bound]) -> None:
        self._bind = bind
        self._bound: dict[Hashable, Bound] = {}

    def __call__(self, operands: Operands, options: tuple) -> Bound:
        key = (
            options,
            *[each if each is None else (each.shape, each.stride(), each.dtype, each.device) for each in operands],
        )
        try:
            return self._bound[key]
        except KeyError:
            pass  # outside the handler, so that an error in the arguments is not reported as caused by this one
        if len(self._bound) >= _MOST_SIGNATURES:
            self.clear()
        self._bound[key] = bound = self._bind(operands, options)
        return bound

    def clear(self) -> None:
        self._bound.clear()


def run(call: Call, operands: Operands) -> Tensor:
    """For operands that are `modes.is_eager`."""
    if torch.is_grad_enabled():
        for operand in operands:
            if operand is not None and operand.requires_grad:
                # `Function.apply` first prepares for `torch.func`, which takes as long as the call itself.
                return torch_internals.FunctionBase.__dict__["apply"](WidekernelFunction, call, *operands)
    return call.forward(operands, None)[0]


class WidekernelFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, *operands: Any) -> Tensor:
        ctx.call = call
        output, saved = call.forward(operands, ctx.needs_input_grad[1:])
        ctx.save_for_backward(*saved)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple:
        simply_runs = not torch.is_grad_enabled() and modes.is_eager(grad_output)
        backward = ctx.call.backward if simply_runs else ctx.call.traced_backward
        return None, *backward(grad_output, ctx.saved_tensors, ctx.needs_input_grad[1:])
