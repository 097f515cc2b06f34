"""Checks a depthwise convolution's arguments and works out its geometry. Sizes may be symbolic."""

from typing import Any

from torch import Tensor

from ...errors import InputError
from ..checks import PerAxis, check_tensor, per_axis
from .geometry import CAUSAL, SAME, Geometry, Sizes

_AXIS_NAMES = {1: "L", 2: "H, W", 3: "T, H, W"}
_KERNEL_NAMES = {1: "kL", 2: "kH, kW", 3: "kT, kH, kW"}


def check_types(input: Any, weight: Any, bias: Any) -> None:
    check_tensor("input", input)
    check_tensor("weight", weight)
    if bias is not None:
        check_tensor("bias", bias)


def check_rank(input: Tensor, axes: int) -> None:
    if input.dim() not in (axes + 1, axes + 2):
        names = _AXIS_NAMES[axes]
        raise InputError(f"input must have shape (N, C, {names}) or (C, {names}), got {tuple(input.shape)}")


def check_options(axes: int, stride: Any, padding: Any, dilation: Any) -> tuple[Sizes, Sizes | None, Sizes]:
    """Stride, padding and dilation per axis. Padding may also become `SAME` or, with one axis, `CAUSAL`."""
    stride = per_axis("stride", stride, axes, 1)
    dilation = per_axis("dilation", dilation, axes, 1)
    if not isinstance(padding, str):
        return stride, per_axis("padding", padding, axes, 0), dilation
    if padding == "valid":
        return stride, (0,) * axes, dilation
    if padding == "causal" and axes == 1:
        return stride, CAUSAL, dilation
    if padding != "same":
        allowed = "an integer, 'causal'" if axes == 1 else "integers"
        raise InputError(f"padding must be {allowed}, 'same' or 'valid', got {padding!r}")
    if stride != (1,) * axes:
        raise InputError(f"padding 'same' needs stride 1, got stride {stride}")
    return stride, SAME, dilation


def _check_transposed_options(
    axes: int, stride: Any, padding: Any, output_padding: Any, dilation: Any
) -> tuple[Sizes, Sizes, Sizes, Sizes]:
    stride, dilation = per_axis("stride", stride, axes, 1), per_axis("dilation", dilation, axes, 1)
    padding, output_padding = per_axis("padding", padding, axes, 0), per_axis("output_padding", output_padding, axes, 0)
    for extra, step, gap in zip(output_padding, stride, dilation, strict=True):
        if extra >= step and extra >= gap:
            raise InputError(
                f"output_padding must be smaller than stride {stride} or dilation {dilation}, got {output_padding}"
            )
    return stride, padding, output_padding, dilation


def check_window(axes: int, window: tuple) -> tuple:
    """A window is stride, padding and dilation. A transposed convolution's has its output padding before the last."""
    return _check_transposed_options(axes, *window) if is_transposed(window) else check_options(axes, *window)


def is_transposed(window: tuple) -> bool:
    return len(window) == 4


def as_argument(padding: Sizes | None) -> Sizes | str:
    """A checked padding, as the functions take it."""
    return "same" if padding is SAME else padding or "causal"


def check_shapes(input_shape: Sizes, weight_shape: Sizes, bias_shape: Sizes | None, transposed: bool = False) -> None:
    if len(input_shape) not in (3, 4, 5):
        raise InputError(f"input must have a batch, channels and 1 to 3 more axes, got shape {tuple(input_shape)}")
    for length in input_shape[1:]:
        if length == 0:
            raise InputError(f"input may be empty only in its batch, got shape {tuple(input_shape)}")
    channels = input_shape[1]
    if len(weight_shape) != len(input_shape) or (
        weight_shape[0] != channels if transposed else weight_shape[1] != 1 or weight_shape[0] % channels != 0
    ):
        own = f"input's {channels} channels"
        first = f"{own}, multiplier" if transposed else f"a multiple of {own}, 1"
        kernel = _KERNEL_NAMES[len(input_shape) - 2]
        raise InputError(f"weight must have shape ({first}, {kernel}), got {tuple(weight_shape)}")
    for length in weight_shape:
        if length == 0:
            raise InputError(f"weight must not be empty, got shape {tuple(weight_shape)}")
    out_channels = weight_shape[0] * weight_shape[1]
    if bias_shape is not None and (len(bias_shape) != 1 or bias_shape[0] != out_channels):
        raise InputError(f"bias must have shape ({out_channels},) to match weight, got {tuple(bias_shape)}")


def output_size(size: Sizes, kernel: Sizes, stride: Sizes, padding: Sizes | None, dilation: Sizes) -> Sizes:
    if padding is SAME:
        return tuple(size)
    if padding == CAUSAL:
        return ((size[0] - 1) // stride[0] + 1,)
    lengths = []
    for axis in range(len(size)):
        room = size[axis] + 2 * padding[axis] - dilation[axis] * (kernel[axis] - 1) - 1
        if room < 0:
            raise InputError(
                f"weight's kernel {tuple(kernel)} with dilation {dilation} is larger than "
                f"input's size {tuple(size)} with padding {padding}"
            )
        lengths.append(room // stride[axis] + 1)
    return tuple(lengths)


def checked_geometry(
    input_shape: Sizes,
    weight_shape: Sizes,
    bias_shape: Sizes | None,
    stride: PerAxis,
    padding: PerAxis | str,
    dilation: PerAxis,
    channels_last: bool,
) -> Geometry:
    check_shapes(input_shape, weight_shape, bias_shape)
    batch, channels = input_shape[:2]
    size, kernel = tuple(input_shape[2:]), tuple(weight_shape[2:])
    stride, before, dilation = check_options(len(size), stride, padding, dilation)
    out_size = output_size(size, kernel, stride, before, dilation)
    if before is SAME:
        # As in PyTorch, an odd zero goes after the input.
        before = tuple(step * (taps - 1) // 2 for step, taps in zip(dilation, kernel, strict=True))
    elif before == CAUSAL:
        before = (dilation[0] * (kernel[0] - 1),)
    multiplier = weight_shape[0] // channels
    return Geometry(batch, channels, multiplier, size, out_size, kernel, stride, before, dilation, channels_last)


def transposed_geometry(input_shape: Sizes, weight_shape: Sizes, window: tuple, channels_last: bool) -> Geometry:
    """Of the convolution that leads back from the output, given checked shapes and a checked window.

    Its `output_shape` is `input_shape`, unless there is a multiplier or an output padding of a whole stride.
    """
    stride, padding, output_padding, dilation = window
    kernel, size = tuple(weight_shape[2:]), []
    for axis, length in enumerate(input_shape[2:]):
        span = (length - 1) * stride[axis] + dilation[axis] * (kernel[axis] - 1) + 1 + output_padding[axis]
        if span <= 2 * padding[axis]:
            raise InputError(
                f"padding {padding} leaves no output of input's size {tuple(input_shape[2:])} "
                f"with weight's kernel {kernel}, stride {stride} and dilation {dilation}"
            )
        size.append(span - 2 * padding[axis])
    out_size = tuple([length + output_padding[axis] // stride[axis] for axis, length in enumerate(input_shape[2:])])
    channels = weight_shape[0] * weight_shape[1]
    return Geometry(
        input_shape[0], channels, 1, tuple(size), out_size, kernel, stride, padding, dilation, channels_last
    )
