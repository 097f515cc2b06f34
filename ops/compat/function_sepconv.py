"""The function that code written for SepConv's CuPy kernel calls."""

from torch import Tensor

from ..sepconv.functional import sepconv


class FunctionSepconv:
    """Serves `FunctionSepconv()(input, vertical, horizontal)` and `FunctionSepconv.apply(...)`.

    It is no `autograd.Function`, because PyTorch refuses to call an instance of one.
    """

    @staticmethod
    def apply(input: Tensor, vertical: Tensor, horizontal: Tensor) -> Tensor:
        return sepconv(input, vertical, horizontal)

    def __call__(self, input: Tensor, vertical: Tensor, horizontal: Tensor) -> Tensor:
        return sepconv(input, vertical, horizontal)
