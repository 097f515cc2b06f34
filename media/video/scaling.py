"""Resizes frames in their stored planes."""

from dataclasses import replace
from fractions import Fraction
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from ..limits import check_size
from .clip import Colour, Picture
from .colour import matrix_of
from .planes import CHROMA_STEPS, Planes


def scaled_picture(picture: Picture, scale: Fraction, source: Path) -> Picture:
    """The sides become even, as most players need."""
    if scale == 1:
        return picture
    size = picture.width, picture.height
    width, height = (max(2, 2 * round(side * scale / 2)) for side in size)
    check_size(Path(f"{source} at this scale"), width, height)
    return replace(picture, width=width, height=height, colour=_tagged(picture.colour, size))


def scaled_planes(planes: Planes, picture: Picture) -> Planes:
    if planes.size == (picture.width, picture.height):
        return planes
    colour = _tagged(planes.colour, planes.size)
    white = np.iinfo(planes.arrays[0].dtype).max if colour.chroma == "rgb" else 2**colour.depth - 1
    steps = [(1, 1), *[CHROMA_STEPS.get(colour.chroma, (1, 1))] * (len(planes.arrays) - 1)]
    sizes = [(picture.height // rows, picture.width // columns) for rows, columns in steps]
    return Planes(tuple(_resized(array, size, white) for array, size in zip(planes.arrays, sizes, strict=True)), colour)


def _tagged(colour: Colour, size: tuple[int, int]) -> Colour:
    """Players guess a missing matrix from the size, so at another size they would guess other colours."""
    return colour if colour.chroma == "rgb" else replace(colour, matrix=matrix_of(colour, *size))


def _resized(array: NDArray, size: tuple[int, int], white: int) -> NDArray:
    values = torch.from_numpy(np.atleast_3d(array).astype(np.float32)).permute(2, 0, 1)[None]
    values = F.interpolate(values, size, mode="bicubic", antialias=True).round_().clamp_(0, white)
    return values[0].permute(1, 2, 0).numpy().astype(array.dtype, order="C").reshape(*size, *array.shape[2:])
