"""DCNv4 on ordinary tensors, as a `binding.Call`."""

from collections.abc import Sequence

from torch import Tensor

from .. import binding, modes
from ..binding import Gradients, Operands
from . import arguments, operator


class _Call:
    def __init__(self, operands: Operands, options: tuple) -> None:
        given, backend, *_ = options
        self._settings = (*arguments.checked_options(*given), backend)
        self._sampling = operator.bindings(operands, self._settings)

    def forward(self, operands: Operands, needed: Sequence[bool] | None) -> tuple[Tensor, Operands]:
        return self._sampling.forward(*operands), operands

    def backward(self, grad_output: Tensor, saved: Operands, needed: Sequence[bool]) -> Gradients:
        return self._sampling.backward(grad_output, saved[0], saved[1], needed)

    def traced_backward(self, grad_output: Tensor, saved: Operands, needed: Sequence[bool]) -> Gradients:
        return operator.gradients(grad_output, saved[0], saved[1], needed, self._settings)


bindings = binding.Bindings(_Call)


def unbind() -> None:
    """Makes later calls choose their backends and tilings anew."""
    bindings.clear()
    operator.bindings.clear()


def dcnv4(value: Tensor, offset_mask: Tensor, given: tuple, backend: str) -> Tensor:
    """`given` holds the options as the caller wrote them."""
    operands = modes.autocast_if_enabled(value, offset_mask)
    try:
        hash(given)
    except TypeError:  # a list cannot be a key
        given = arguments.checked_options(*given)
    # The types, since 1.0 is an error although it equals 1.
    return binding.run(bindings(operands, (given, backend, *map(type, given))), operands)
