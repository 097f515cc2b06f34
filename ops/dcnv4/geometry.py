"""The sizes and settings of one DCNv4 call. Pairs are (vertical, horizontal)."""

from typing import NamedTuple

Sizes = tuple[int, ...]


class Options(NamedTuple):
    """What a call takes beside its tensors, in the order of the registered operators."""

    kernel: Sizes
    stride: Sizes
    padding: Sizes
    dilation: Sizes
    groups: int
    offset_scale: float
    remove_center: bool


def point_count(kernel: Sizes, remove_center: bool) -> int:
    return kernel[0] * kernel[1] - (1 if remove_center else 0)


def padded_columns(groups: int, points: int) -> int:
    """The width of `offset_mask` in the official layout."""
    return (3 * points * groups + 7) // 8 * 8


class Geometry(NamedTuple):
    """Per axis, output position `o` reads its point with tap `t` at the input coordinate

        o * stride - padding + center + offset_scale * (t * dilation - center + offset)

    Group `g` owns `3 * points` columns of `offset_mask` from `3 * points * g`: the (x, y) offsets, then the weights.
    """

    batch: int
    size: Sizes
    out_size: Sizes
    group_channels: int
    columns: int  # of `offset_mask`, padding included
    kernel: Sizes
    stride: Sizes
    padding: Sizes
    dilation: Sizes
    groups: int
    offset_scale: float
    remove_center: bool

    @property
    def channels(self) -> int:
        return self.groups * self.group_channels

    @property
    def points(self) -> int:
        return point_count(self.kernel, self.remove_center)

    @property
    def center(self) -> Sizes:
        return (self.dilation[0] * (self.kernel[0] - 1) // 2, self.dilation[1] * (self.kernel[1] - 1) // 2)

    @property
    def value_shape(self) -> Sizes:
        return (self.batch, *self.size, self.channels)

    @property
    def offset_mask_shape(self) -> Sizes:
        return (self.batch, *self.out_size, self.columns)

    @property
    def output_shape(self) -> Sizes:
        return (self.batch, *self.out_size, self.channels)
