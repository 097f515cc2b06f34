"""Separable convolution on ordinary tensors, as a `binding.Call`."""

from collections.abc import Sequence

from torch import Tensor

from .. import binding, modes
from ..binding import Gradients, Operands
from . import dispatch, operator


class _Call:
    def __init__(self, operands: Operands, options: tuple[str]) -> None:
        (backend,) = options
        self._layouts, self._backend = [operator.is_channels_last(operand) for operand in operands], backend
        self._forward = dispatch.Pass(operands, ("output", self._layouts[0], backend))

    def forward(self, operands: Operands, needed: Sequence[bool] | None) -> tuple[Tensor, Operands]:
        return self._forward(operands), () if needed is None else operator.for_backward(operands, needed)

    def backward(self, grad_output: Tensor, saved: Operands, needed: Sequence[bool]) -> Gradients:
        # The kernels take any strides, so these passes are bound to those of `grad_output` too.
        return operator.gradients("output", grad_output, saved, needed, self._layouts, self._backend, dispatch.run)

    def traced_backward(self, grad_output: Tensor, saved: Operands, needed: Sequence[bool]) -> Gradients:
        return operator.gradients("output", grad_output, saved, needed, self._layouts, self._backend)


bindings = binding.Bindings(_Call)


def sepconv(input: Tensor, vertical: Tensor, horizontal: Tensor, backend: str) -> Tensor:
    operands = modes.autocast_if_enabled(input, vertical, horizontal)
    return binding.run(bindings(operands, (backend,)), operands)
