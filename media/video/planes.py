"""Pixels as a file stores them: integers, a plane for each component. Needs no PyTorch."""

import re
import struct
from dataclasses import dataclass
from fractions import Fraction

import av
import numpy as np
from av.video.plane import VideoPlane
from numpy.typing import NDArray

from .clip import FULL_RANGE, LIMITED_RANGE, Colour

CHROMA_STEPS = {"420": (2, 2), "422": (1, 2), "444": (1, 1)}  # rows and columns of pixels to a chroma sample
_PLANAR = re.compile(r"yuv[aj]?(420|422|444)p(\d+le)?")
_GREY = re.compile(r"gray(\d+le)?")


@dataclass(frozen=True, eq=False)
class Planes:
    """Y, U and V, or one array of packed RGB. Over 8 bits the values are uint16, and RGB then fills all 16."""

    arrays: tuple[NDArray, ...]
    colour: Colour

    @classmethod
    def of(cls, frame: av.VideoFrame) -> "Planes":
        colour = colour_of(frame)
        if colour.chroma == "rgb":
            return cls((frame.to_ndarray(format=_packed_format(colour.depth)),), colour)
        if _GREY.fullmatch(frame.format.name):
            shape = (frame.height + 1) // 2, (frame.width + 1) // 2
            luma = _view(frame.planes[0], colour.depth)
            neutral = np.full(shape, 2 ** (colour.depth - 1), luma.dtype)
            return cls((luma, neutral, neutral), colour)
        if not _PLANAR.fullmatch(frame.format.name):
            frame = frame.reformat(format=planar_format(colour.chroma, colour.depth))
        return cls(tuple(_view(plane, colour.depth) for plane in frame.planes[:3]), colour)

    @property
    def size(self) -> tuple[int, int]:
        height, width = self.arrays[0].shape[:2]
        return width, height

    def stored_as(self, colour: Colour) -> bool:
        """Whether these numbers mean the same in `colour`, so that they need no conversion."""
        own = self.colour
        if own.chroma == "rgb":
            return colour.chroma == "rgb" and (own.depth > 8) == (colour.depth > 8)
        same_range = (own.range == FULL_RANGE) == (colour.range == FULL_RANGE)
        return same_range and (own.chroma, own.depth, own.matrix) == (colour.chroma, colour.depth, colour.matrix)

    def equals(self, other: "Planes") -> bool:
        return self.stored_as(other.colour) and all(map(np.array_equal, self.arrays, other.arrays))

    def to_frame(self, colour: Colour) -> av.VideoFrame:
        """A new frame with the tags of `colour`, in which the planes must be stored."""
        if colour.chroma == "rgb":
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(self.arrays[0]), _packed_format(colour.depth))
        else:
            frame = av.VideoFrame(*self.size, planar_format(colour.chroma, colour.depth))
            for plane, values in zip(frame.planes, self.arrays, strict=True):
                _view(plane, colour.depth)[:] = values
        frame.colorspace, frame.color_range = colour.matrix, colour.range
        frame.color_primaries, frame.color_trc = colour.primaries, colour.transfer
        return frame


@dataclass(frozen=True)
class StoredFrame:
    """A `Frame` before its conversion to RGB, or after the conversion back."""

    planes: Planes
    time: Fraction
    duration: Fraction


def planar_format(chroma: str, depth: int) -> str:
    return f"yuv{chroma}p" + (f"{depth}le" if depth > 8 else "")


def colour_of(frame: av.VideoFrame) -> Colour:
    layout = frame.format
    bits = max(component.bits for component in layout.components)
    if _GREY.fullmatch(layout.name) and frame.color_range == LIMITED_RANGE:
        chroma = "420"  # FFmpeg's conversion to RGB takes all grey for full range
    elif layout.is_rgb or layout.has_palette or len(layout.components) < 3:
        chroma = "rgb"
    else:
        chroma = "444" if layout.chroma_width(4) == 4 else "422" if layout.chroma_height(4) == 4 else "420"
    return Colour(
        depth=next((depth for depth in (8, 9, 10, 12, 14) if bits <= depth), 16),
        chroma=chroma,
        matrix=frame.colorspace,
        range=FULL_RANGE if layout.name.startswith("yuvj") else frame.color_range,
        primaries=frame.color_primaries,
        transfer=frame.color_trc,
    )


def display_matrix(frame: av.VideoFrame) -> tuple[int, ...] | None:
    found = (bytes(data) for kind, data in frame.side_data.items() if kind.name == "DISPLAYMATRIX")
    return next((struct.unpack_from("9i", data) for data in found), None)


def mastering_display(data: bytes) -> str | None:
    """Spell out an AVMasteringDisplayMetadata."""
    *numbers, has_primaries, has_luminance = struct.unpack_from("22i", data)
    if not (has_primaries and has_luminance):
        return None
    values = [Fraction(top, bottom or 1) for top, bottom in zip(numbers[::2], numbers[1::2], strict=True)]
    red, green, blue, white = (f"({round(values[i] * 50000)},{round(values[i + 1] * 50000)})" for i in (0, 2, 4, 6))
    return f"G{green}B{blue}R{red}WP{white}L({round(values[9] * 10000)},{round(values[8] * 10000)})"


def _packed_format(depth: int) -> str:
    return "rgb48le" if depth > 8 else "rgb24"


def _view(plane: VideoPlane, depth: int) -> NDArray:
    values = np.frombuffer(memoryview(plane), "<u2" if depth > 8 else "u1")
    return values.reshape(plane.height, -1)[:, : plane.width]
