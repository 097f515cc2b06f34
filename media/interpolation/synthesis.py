"""Asks a callable for the frames between two stored ones, and checks what it returns."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ... import moves
from ...errors import InputError
from ..video.clip import Colour
from ..video.colour import planes_to_rgb, rgb_to_planes
from ..video.planes import Planes

Between = Callable[[Tensor, Tensor, float], Tensor]


class Synthesiser:
    """Converts colours on the callable's `device`, if it names one, and uses its `frames`, if it has that method."""

    def __init__(self, between: Between, colour: Colour) -> None:
        self._between: Any = between
        self._colour = colour
        self._device = getattr(between, "device", "cpu")
        self._recent: list[tuple[Planes, Tensor]] = []

    def copy(self, planes: Planes) -> Planes:
        """A source frame in the output's colour, untouched where it is so already."""
        return planes if planes.stored_as(self._colour) else rgb_to_planes(self._rgb(planes), self._colour)

    def between(self, first: Planes, second: Planes, times: Sequence[float], place: str) -> Iterator[Planes]:
        """`place` says where the pair lies, for errors."""
        pair = self._rgb(first), self._rgb(second)
        if hasattr(self._between, "frames"):
            made = self._between.frames(*pair, times)
        else:
            made = (self._between(*pair, time) for time in times)
        shape = pair[0].shape
        for pixels in made:
            if not isinstance(pixels, Tensor) or not pixels.is_floating_point() or pixels.shape != shape:
                found = f"{pixels.dtype} {tuple(pixels.shape)}" if isinstance(pixels, Tensor) else type(pixels).__name__
                raise InputError(f"between must return a floating-point tensor shaped {tuple(shape)}, not {found}")
            planes = rgb_to_planes(pixels, self._colour)
            if not pixels.sum(dtype=torch.float32).isfinite():
                raise InputError(f"the frame made between those {place} holds NaN or infinity")
            yield planes

    def _rgb(self, planes: Planes) -> Tensor:
        """A pair's second frame is the next one's first, and is converted once."""
        for known, pixels in self._recent:
            if known is planes:
                return pixels
        self._recent = [*self._recent[-1:], (planes, planes_to_rgb(planes, self._device))]
        return self._recent[-1][1]


__getattr__ = moves.attributes_of(__name__)
