"""The names that code written for SepConv's CuPy kernel calls, through the years."""

from typing import Any

from torch import Tensor, nn

from ..sepconv.functional import sepconv

_SPELLINGS = {
    "input": ("tenInput", "tensorInput", "tenIn"),
    "vertical": ("tenVertical", "tensorVertical", "tenVer"),
    "horizontal": ("tenHorizontal", "tensorHorizontal", "tenHor"),
}
_NAMES = {spelling: name for name, spellings in _SPELLINGS.items() for spelling in spellings}


def _sepconv(*tensors: Tensor, **named: Tensor) -> Tensor:
    renamed: dict[str, Any] = {_NAMES.get(spelling, spelling): tensor for spelling, tensor in named.items()}
    if len(renamed) != len(named):
        raise TypeError(f"one argument is given under two names, among {', '.join(named)}")
    return sepconv(*tensors, **renamed)


class FunctionSepconv:
    """Serves `FunctionSepconv(input, vertical, horizontal)`, `FunctionSepconv()(...)` and `FunctionSepconv.apply(...)`.

    It is no `autograd.Function`, because PyTorch refuses to call an instance of one.
    """

    def __new__(cls, *tensors: Tensor, **named: Tensor) -> Any:
        return _sepconv(*tensors, **named) if tensors or named else super().__new__(cls)

    @staticmethod
    def apply(input: Tensor, vertical: Tensor, horizontal: Tensor) -> Tensor:
        return sepconv(input, vertical, horizontal)

    def __call__(self, input: Tensor, vertical: Tensor, horizontal: Tensor) -> Tensor:
        return sepconv(input, vertical, horizontal)


sepconv_func = FunctionSepconv


class ModuleSepconv(nn.Module):
    """`FunctionSepconv` as a layer."""

    def forward(self, *tensors: Tensor, **named: Tensor) -> Tensor:
        return _sepconv(*tensors, **named)
