"""Converts between stored planes and RGB tensors, on any device.

The arithmetic is done here because a round trip through swscale moves values by a level, and its white is 0.996.
Chroma is repeated on the way in and averaged on the way out, and RGB is not clipped, so planes come back exactly.
Nothing is a matrix product, which a lowered float32 matmul precision would round.
"""

import av
import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from .clip import BT601, BT709, FULL_RANGE, Colour
from .planes import CHROMA_STEPS, Planes

# The weights of red and blue in luma, by matrix tag.
_LUMA = {
    1: (0.2126, 0.0722),
    4: (0.30, 0.11),
    5: (0.299, 0.114),
    6: (0.299, 0.114),
    7: (0.212, 0.087),
    9: (0.2627, 0.0593),
    10: (0.2627, 0.0593),
}


def to_rgb(frame: av.VideoFrame) -> Tensor:
    """Return float32 RGB in [0, 1], shaped (3, height, width)."""
    return planes_to_rgb(Planes.of(frame)).clamp_(0, 1)


def planes_to_rgb(planes: Planes, device: torch.device | str = "cpu", step: int = 1) -> Tensor:
    """Return float32 RGB from 0 for black to 1 for white, shaped (3, height, width). Video can exceed that range.

    A `step` skips rows and columns, for a preview.
    """
    colour = planes.colour
    # Copy the integer planes to the device: they are an eighth of float RGB's bytes.
    arrays = [torch.from_numpy(np.ascontiguousarray(array[::step, ::step])).to(device) for array in planes.arrays]
    if colour.chroma == "rgb":
        return arrays[0].float().permute(2, 0, 1).contiguous().div_(65535 if colour.depth > 8 else 255)
    luma, first, second = (array.float() for array in arrays)
    black, luma_span, grey, chroma_span = _levels(colour)
    to_colours = np.linalg.inv(_rgb_to_yuv(colour, *planes.size))[:, 1:] / chroma_span
    first, second = first.sub_(grey), second.sub_(grey)
    offsets = torch.stack([torch.add(first * u, second, alpha=v) for u, v in to_colours.tolist()])
    rows, columns = CHROMA_STEPS[colour.chroma]
    if columns > 1:
        height, width = luma.shape
        offsets = F.interpolate(offsets[None], scale_factor=(rows, columns))[0, :, :height, :width]
    return offsets.add_(luma.sub_(black).div_(luma_span)).contiguous()


def rgb_to_planes(pixels: Tensor, colour: Colour) -> Planes:
    """The inverse of `planes_to_rgb`, computed where `pixels` lie. What `colour` cannot hold is clipped."""
    pixels = pixels.detach().float()
    if colour.chroma == "rgb":
        depth = 16 if colour.depth > 8 else 8
        return Planes((_quantise(pixels.permute(1, 2, 0) * (2**depth - 1), depth),), colour)
    _, height, width = pixels.shape
    black, luma_span, grey, chroma_span = _levels(colour)
    coarse = _subsample(pixels, *CHROMA_STEPS[colour.chroma])
    components = ((pixels, black, luma_span), (coarse, grey, chroma_span), (coarse, grey, chroma_span))
    arrays = []
    for weights, (rgb, zero, span) in zip(_rgb_to_yuv(colour, width, height), components, strict=True):
        red, green, blue = (weights * span).tolist()
        values = (rgb[0] * red).add_(rgb[1], alpha=green).add_(rgb[2], alpha=blue).add_(zero)
        arrays.append(_quantise(values, colour.depth))
    return Planes(tuple(arrays), colour)


def _quantise(values: Tensor, depth: int) -> NDArray:
    values = values.round_().clamp_(0, 2**depth - 1)
    return values.to(torch.uint16 if depth > 8 else torch.uint8, memory_format=torch.contiguous_format).cpu().numpy()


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


def _levels(colour: Colour) -> tuple[int, int, int, int]:
    """Black, the span of luma, neutral chroma and the span of chroma."""
    unit = 2 ** (colour.depth - 8)
    if colour.range == FULL_RANGE:
        return 0, 256 * unit - 1, 128 * unit, 256 * unit - 1
    return 16 * unit, 219 * unit, 128 * unit, 224 * unit


def matrix_of(colour: Colour, width: int, height: int) -> int:
    """Players take untagged video for BT.709 from HD on."""
    return colour.matrix if colour.matrix in _LUMA else BT709 if width >= 1280 or height > 576 else BT601


def _rgb_to_yuv(colour: Colour, width: int, height: int) -> NDArray[np.float64]:
    red, blue = _LUMA[matrix_of(colour, width, height)]
    luma = np.array([red, 1 - red - blue, blue])
    axes = np.eye(3)
    return np.array([luma, (axes[2] - luma) / (2 - 2 * blue), (axes[0] - luma) / (2 - 2 * red)])
