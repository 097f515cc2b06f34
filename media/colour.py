"""Converts between decoded frames and RGB tensors.

The arithmetic is done here because a round trip through swscale moves values by a level, and its white is 0.996.
Chroma is repeated on the way in and averaged on the way out, so that colours inside the RGB cube come back exactly.
"""

import re
import struct
from fractions import Fraction

import av
import numpy as np
import torch
import torch.nn.functional as F
from av.video.plane import VideoPlane
from numpy.typing import NDArray
from torch import Tensor

from .clip import BT601, BT709, FULL_RANGE, Colour

# The shares of red and blue in luma, by matrix tag.
_LUMA = {
    1: (0.2126, 0.0722),
    4: (0.30, 0.11),
    5: (0.299, 0.114),
    6: (0.299, 0.114),
    7: (0.212, 0.087),
    9: (0.2627, 0.0593),
    10: (0.2627, 0.0593),
}
CHROMA_STEPS = {"420": (2, 2), "422": (1, 2), "444": (1, 1)}  # rows and columns of pixels to a chroma sample
_PLANAR = re.compile(r"yuv[aj]?(420|422|444)p(\d+le)?")


def planar_format(chroma: str, depth: int) -> str:
    return f"yuv{chroma}p" + (f"{depth}le" if depth > 8 else "")


def colour_of(frame: av.VideoFrame) -> Colour:
    layout = frame.format
    bits = max(component.bits for component in layout.components)
    if layout.is_rgb or layout.has_palette or len(layout.components) < 3:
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


def mastering_display(data: bytes) -> str | None:
    """Spell out an AVMasteringDisplayMetadata."""
    *numbers, has_primaries, has_luminance = struct.unpack_from("22i", data)
    if not (has_primaries and has_luminance):
        return None
    values = [Fraction(top, bottom or 1) for top, bottom in zip(numbers[::2], numbers[1::2], strict=True)]
    red, green, blue, white = (f"({round(values[i] * 50000)},{round(values[i + 1] * 50000)})" for i in (0, 2, 4, 6))
    return f"G{green}B{blue}R{red}WP{white}L({round(values[9] * 10000)},{round(values[8] * 10000)})"


def to_rgb(frame: av.VideoFrame) -> Tensor:
    """Return float32 RGB in [0, 1], shaped (3, height, width)."""
    colour = colour_of(frame)
    if colour.chroma == "rgb":
        name, white = ("rgb48le", 65535) if colour.depth > 8 else ("rgb24", 255)
        packed = frame.to_ndarray(format=name)
        return torch.from_numpy(packed.transpose(2, 0, 1).astype(np.float32, order="C")) / white
    if not _PLANAR.fullmatch(frame.format.name):
        frame = frame.reformat(format=planar_format(colour.chroma, colour.depth))
    luma, *chroma = (torch.from_numpy(_view(plane, colour.depth).astype(np.float32)) for plane in frame.planes[:3])
    black, luma_span, grey, chroma_span = _levels(colour)
    to_colours = np.linalg.inv(_rgb_to_yuv(colour, frame.width, frame.height))[:, 1:] / chroma_span
    first, second = chroma[0].sub_(grey), chroma[1].sub_(grey)
    offsets = torch.stack([torch.add(first * u, second, alpha=v) for u, v in to_colours.tolist()])
    rows, columns = CHROMA_STEPS[colour.chroma]
    if columns > 1:
        offsets = F.interpolate(offsets[None], scale_factor=(rows, columns))[0, :, : frame.height, : frame.width]
    return offsets.add_(luma.sub_(black).div_(luma_span)).clamp_(0, 1).contiguous()


def from_rgb(pixels: Tensor, colour: Colour) -> av.VideoFrame:
    """The inverse of `to_rgb`. Values outside [0, 1] are clipped."""
    pixels = pixels.clamp(0, 1)
    _, height, width = pixels.shape
    if colour.chroma == "rgb":
        dtype, name = ("<u2", "rgb48le") if colour.depth > 8 else ("u1", "rgb24")
        packed = pixels.mul_(np.iinfo(dtype).max).round_().permute(1, 2, 0).numpy().astype(dtype, order="C")
        frame = av.VideoFrame.from_ndarray(packed, format=name)
    else:
        frame = av.VideoFrame(width, height, planar_format(colour.chroma, colour.depth))
        black, luma_span, grey, chroma_span = _levels(colour)
        coarse = _subsample(pixels, *CHROMA_STEPS[colour.chroma])
        planes = ((pixels, black, luma_span), (coarse, grey, chroma_span), (coarse, grey, chroma_span))
        matrix = _rgb_to_yuv(colour, width, height)
        for plane, weights, (rgb, zero, span) in zip(frame.planes, matrix, planes, strict=True):
            # Not a matrix product, which a lowered float32 matmul precision would round.
            red, green, blue = (weights * span).tolist()
            values = (rgb[0] * red).add_(rgb[1], alpha=green).add_(rgb[2], alpha=blue).add_(zero)
            _view(plane, colour.depth)[:] = values.round_().clamp_(0, 2**colour.depth - 1).numpy()
    frame.colorspace, frame.color_range = colour.matrix, colour.range
    frame.color_primaries, frame.color_trc = colour.primaries, colour.transfer
    return frame


def _subsample(pixels: Tensor, rows: int, columns: int) -> Tensor:
    """Average over blocks. Adding slices is faster than `avg_pool2d`."""
    if columns == 1:
        return pixels
    _, height, width = pixels.shape
    if height % rows or width % columns:
        pixels = F.pad(pixels, (0, width % columns, 0, height % rows), mode="replicate")
    if rows > 1:
        pixels = pixels[:, 0::2] + pixels[:, 1::2]
    return (pixels[..., 0::2] + pixels[..., 1::2]).div_(rows * columns)


def _view(plane: VideoPlane, depth: int) -> NDArray:
    values = np.frombuffer(memoryview(plane), "<u2" if depth > 8 else "u1")
    return values.reshape(plane.height, -1)[:, : plane.width]


def _levels(colour: Colour) -> tuple[int, int, int, int]:
    """Black, the span of luma, neutral chroma and the span of chroma."""
    unit = 2 ** (colour.depth - 8)
    if colour.range == FULL_RANGE:
        return 0, 256 * unit - 1, 128 * unit, 256 * unit - 1
    return 16 * unit, 219 * unit, 128 * unit, 224 * unit


def _rgb_to_yuv(colour: Colour, width: int, height: int) -> NDArray[np.float64]:
    # Players take untagged video for BT.709 from HD on.
    red, blue = _LUMA.get(colour.matrix, _LUMA[BT709 if width >= 1280 or height > 576 else BT601])
    luma = np.array([red, 1 - red - blue, blue])
    axes = np.eye(3)
    return np.array([luma, (axes[2] - luma) / (2 - 2 * blue), (axes[0] - luma) / (2 - 2 * red)])
