"""Checks a depthwise convolution's arguments and works out its geometry. Sizes may be symbolic."""

from typing import Any

from torch import Tensor

from ...errors import InputError
from ..checks import PerAxis, check_tensor, per_axis
from .geometry import Geometry, Sizes


def check_types(input: Any, weight: Any, bias: Any) -> None:
    check_tensor("input", input)
    check_tensor("weight", weight)
    if bias is not None:
        check_tensor("bias", bias)


def check_rank(input: Tensor, axes: int) -> None:
    if input.dim() not in (axes + 1, axes + 2):
        names = "H, W" if axes == 2 else "T, H, W"
        raise InputError(f"input must have shape (N, C, {names}) or (C, {names}), got {tuple(input.shape)}")


def check_options(axes: int, stride: Any, padding: Any, dilation: Any) -> tuple[Sizes, Sizes | None, Sizes]:
    """Stride, padding and dilation per axis. Padding "same" becomes `None`: it depends on the kernel."""
    stride = per_axis("stride", stride, axes, 1)
    dilation = per_axis("dilation", dilation, axes, 1)
    if not isinstance(padding, str):
        return stride, per_axis("padding", padding, axes, 0), dilation
    if padding == "valid":
        return stride, (0,) * axes, dilation
    if padding != "same":
        raise InputError(f"padding must be integers, 'same' or 'valid', got {padding!r}")
    if stride != (1,) * axes:
        raise InputError(f"padding 'same' needs stride 1, got stride {stride}")
    return stride, None, dilation


def check_shapes(input_shape: Sizes, weight_shape: Sizes, bias_shape: Sizes | None) -> None:
    if len(input_shape) not in (4, 5):
        raise InputError(f"input must have a batch, channels and 2 or 3 more axes, got shape {tuple(input_shape)}")
    for length in input_shape[1:]:
        if length == 0:
            raise InputError(f"input may be empty only in its batch, got shape {tuple(input_shape)}")
    channels = input_shape[1]
    if len(weight_shape) != len(input_shape) or weight_shape[1] != 1 or weight_shape[0] % channels != 0:
        kernel = "kH, kW" if len(input_shape) == 4 else "kT, kH, kW"
        raise InputError(
            f"weight must have shape (a multiple of input's {channels} channels, 1, {kernel}), "
            f"got {tuple(weight_shape)}"
        )
    for length in weight_shape:
        if length == 0:
            raise InputError(f"weight must not be empty, got shape {tuple(weight_shape)}")
    if bias_shape is not None and (len(bias_shape) != 1 or bias_shape[0] != weight_shape[0]):
        raise InputError(f"bias must have shape ({weight_shape[0]},) to match weight, got {tuple(bias_shape)}")


def output_size(size: Sizes, kernel: Sizes, stride: Sizes, padding: Sizes | None, dilation: Sizes) -> Sizes:
    if padding is None:
        return tuple(size)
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
    if before is None:
        # As in PyTorch, an odd zero goes after the input.
        before = tuple(step * (taps - 1) // 2 for step, taps in zip(dilation, kernel, strict=True))
    multiplier = weight_shape[0] // channels
    return Geometry(batch, channels, multiplier, size, out_size, kernel, stride, before, dilation, channels_last)
