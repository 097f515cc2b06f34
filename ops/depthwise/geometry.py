"""The sizes of one depthwise convolution, in two or three dimensions."""

from typing import NamedTuple

Sizes = tuple[int, ...]


class Geometry(NamedTuple):
    """Per axis, output position `o` and tap `t` read input position `o * stride + t * dilation - padding`.

    `padding` counts the zeros before the first element; those after the last follow from `out_size`.
    Output channel `c * multiplier + m` reads input channel `c`.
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
    flat: bool = False  # whether the first axis is only the one that `as_volume` adds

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
        return self._replace(
            size=(1, *self.size),
            out_size=(1, *self.out_size),
            kernel=(1, *self.kernel),
            stride=(1, *self.stride),
            padding=(0, *self.padding),
            dilation=(1, *self.dilation),
            flat=True,
        )
