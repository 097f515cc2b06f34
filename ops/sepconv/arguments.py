"""Checks the operands of separable convolution, and works out the shape of the one that a pass returns."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from ...errors import InputError
from .. import checks

# Each pass takes three of these, in this order, and returns the fourth or its gradient.
ROLES = ("output", "input", "vertical", "horizontal")
_AXES = {
    "output": "(N, C, H, W)",
    "input": "(N, C, H + vertical taps - 1, W + horizontal taps - 1)",
    "vertical": "(N, taps, H, W)",
    "horizontal": "(N, taps, H, W)",
}


def operand_roles(result: str) -> list[str]:
    return [role for role in ROLES if role != result]


def pass_name(result: str) -> str:
    return "forward" if result == "output" else f"{result}_gradient"


def check_ranks(operands: Mapping[str, Any]) -> None:
    for role, tensor in operands.items():
        checks.check_four_axes(role, tensor, _AXES[role])


def check_alike(operands: Mapping[str, Tensor]) -> None:
    first, *others = operands.items()
    for other in others:
        checks.check_alike(*first, *other)


def checked_shape(result: str, operands: Sequence[Tensor]) -> tuple[int, ...]:
    """Makes all checks of a pass's operands, and gives the shape of its `result`."""
    by_role = dict(zip(operand_roles(result), operands, strict=True))
    check_ranks(by_role)
    check_alike(by_role)
    return result_shape(by_role)


def result_shape(operands: Mapping[str, Tensor]) -> tuple[int, ...]:
    """The shape of the one role that `operands` lacks. Theirs must fit each other."""
    given = {role: tuple(tensor.shape) for role, tensor in operands.items()}
    batch, _, height, width = given["vertical"] if "vertical" in given else given["horizontal"]
    channels = (given["input"] if "input" in given else given["output"])[1]
    rows = given["vertical"][1] if "vertical" in given else given["input"][2] - height + 1
    columns = given["horizontal"][1] if "horizontal" in given else given["input"][3] - width + 1
    for role, taps in (("vertical", rows), ("horizontal", columns)):
        if taps < 1:
            raise InputError(f"{role} must have at least one tap, got {taps}")
    if height < 1 or width < 1:
        raise InputError(f"vertical and horizontal must cover at least one pixel, got {height}x{width}")

    wanted = {
        "horizontal": (batch, columns, height, width),
        "vertical": (batch, rows, height, width),
        "input": (batch, channels, height + rows - 1, width + columns - 1),
        "output": (batch, channels, height, width),
    }
    for role, shape in wanted.items():
        if role in given and given[role] != shape:
            raise InputError(_misfit(role, given[role], shape, rows, columns))
    return next(shape for role, shape in wanted.items() if role not in given)


def _misfit(role: str, shape: Sequence[int], wanted: Sequence[int], rows: int, columns: int) -> str:
    message = f"{role} must have shape {wanted} to fit the other operands, got {shape}"
    if role == "input" and shape[2:] != wanted[2:]:
        message += f"; it must be padded by {rows - 1} rows and {columns - 1} columns for filters of these lengths"
    return message
