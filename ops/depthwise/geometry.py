"""The sizes of one depthwise convolution, in one, two or three dimensions."""

from typing import NamedTuple

Sizes = tuple[int, ...]

# A checked padding is a count for each axis, or one of these, which depend on the kernel.
SAME = None
CAUSAL: Sizes = ()


class Geometry(NamedTuple):
    """Per axis, output position `o` and tap `t` read input position `o * stride + t * dilation - padding`.

    `padding` counts the zeros before the first element; those after the last follow from `out_size`.
    Output channel `c * multiplier + m` reads input channel `c`.
    A transposed convolution has the geometry of the convolution whose input gradient it is.
    """

    batch: int
    channels: int
    multiplier: int
    size: Sizes
    out_size: Sizes
    kernel: Sizes
    stride: Sizes
    padding: Sizes
    dilation: Sizes
    channels_last: bool
    flat: bool = False  # whether the first axis is only one that `as_volume` adds

    @property
    def input_shape(self) -> Sizes:
        return (self.batch, self.channels, *self.size)

    @property
    def output_shape(self) -> Sizes:
        return (self.batch, self.channels * self.multiplier, *self.out_size)

    @property
    def weight_shape(self) -> Sizes:
        return (self.channels * self.multiplier, 1, *self.kernel)

    def as_volume(self) -> "Geometry":
        """The same convolution with three axes."""
        if len(self.size) == 3:
            return self
        ones = (1,) * (3 - len(self.size))
        return self._replace(
            size=(*ones, *self.size),
            out_size=(*ones, *self.out_size),
            kernel=(*ones, *self.kernel),
            stride=(*ones, *self.stride),
            padding=(0,) * len(ones) + self.padding,
            dilation=(*ones, *self.dilation),
            flat=True,
        )
