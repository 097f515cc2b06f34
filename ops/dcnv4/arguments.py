"""Checks a DCNv4 call's arguments and works out its geometry. Sizes may be symbolic."""

from numbers import Integral, Real
from typing import Any

import torch

from ...errors import InputError
from ..checks import check_four_axes, per_axis
from .geometry import Geometry, Options, Sizes, padded_columns, point_count

_LARGEST_SCALE = 1e30  # finite in float32
_LARGEST_STEP = 2**30


def check_tensors(value: Any, offset_mask: Any) -> None:
    check_four_axes("value", value, "(N, H, W, C)")
    check_four_axes("offset_mask", offset_mask, "(N, output H, output W, 3 * points * groups)")


def positive_count(name: str, count: Any) -> Any:
    if not isinstance(count, (int, torch.SymInt)):
        if not isinstance(count, Integral):
            raise TypeError(f"{name} must be an integer, got {count!r}")
        count = int(count)
    if count < 1:
        raise InputError(f"{name} must be at least 1, got {count}")
    return count


def _pair(name: str, value: Any, least: int) -> Sizes:
    pair = per_axis(name, value, 2, least)
    if pair[0] > _LARGEST_STEP or pair[1] > _LARGEST_STEP:
        raise InputError(f"{name} must be at most {_LARGEST_STEP:,}, got {value!r}")
    return pair


def checked_options(
    kernel_size: Any, stride: Any, padding: Any, dilation: Any, groups: Any, offset_scale: Any, remove_center: Any
) -> Options:
    kernel = _pair("kernel_size", kernel_size, 1)
    if not isinstance(offset_scale, (float, int)) and not isinstance(offset_scale, Real):
        raise TypeError(f"offset_scale must be a number, got {offset_scale!r}")
    if not -_LARGEST_SCALE < float(offset_scale) < _LARGEST_SCALE:
        raise InputError(f"offset_scale must be finite, got {offset_scale}")
    if remove_center not in (False, True):
        raise TypeError(f"remove_center must be True or False, got {remove_center!r}")
    if point_count(kernel, remove_center) == 0:
        raise InputError("remove_center leaves no point of a kernel_size of 1")
    return Options(
        kernel,
        _pair("stride", stride, 1),
        _pair("padding", padding, 0),
        _pair("dilation", dilation, 1),
        positive_count("groups", groups),
        float(offset_scale),
        bool(remove_center),
    )


def output_size(size: Sizes, options: Options) -> Sizes:
    lengths = []
    for axis in range(2):
        room = size[axis] + 2 * options.padding[axis] - options.dilation[axis] * (options.kernel[axis] - 1) - 1
        if room < 0:
            raise InputError(
                f"kernel_size {options.kernel} with dilation {options.dilation} is larger than "
                f"the map of {tuple(size)} with padding {options.padding}"
            )
        lengths.append(room // options.stride[axis] + 1)
    return tuple(lengths)


def checked_geometry(value_shape: Sizes, offset_mask_shape: Sizes, options: Options) -> Geometry:
    batch, height, width, channels = value_shape
    if height == 0 or width == 0 or channels == 0:
        raise InputError(f"value may be empty only in its batch, got shape {tuple(value_shape)}")
    groups = options.groups
    if channels % groups != 0:
        raise InputError(f"groups must divide the {channels} channels in the last axis of value, got {groups}")
    out_size = output_size((height, width), options)
    points = point_count(options.kernel, options.remove_center)
    used, padded, columns = 3 * points * groups, padded_columns(groups, points), offset_mask_shape[3]
    if tuple(offset_mask_shape[:3]) != (batch, *out_size) or (columns != used and columns != padded):
        padding = "" if used == padded else f", or that padded to {padded} columns,"
        raise InputError(
            f"offset_mask must have shape {(batch, *out_size, used)}{padding} for {groups} groups of {points} points "
            f"on value of shape {tuple(value_shape)}, got {tuple(offset_mask_shape)}"
        )
    return Geometry(batch, (height, width), out_size, channels // groups, columns, *options)
