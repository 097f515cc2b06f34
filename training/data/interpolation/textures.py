"""Square textures for generated motion: cut from images at many scales, or procedural."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .generated_motion import RandomTensors

_DRAWN_FRACTION = 0.15  # of the textures, where there are images to cut the rest from
_LEAVES = 80


def texture_side(frame_size: int) -> int:
    return frame_size * 4 // 3


def make_textures(images: Sequence[Tensor], count: int, side: int, rng: RandomTensors) -> Tensor:
    """(count, 3, side, side), 8-bit, on the device of `rng`. `images` are (3, H, W), 8-bit."""
    drawn = max(1, round(count * _DRAWN_FRACTION)) if images else count
    textures = [_draw(drawn, side, rng)]
    on_device = [image.to(rng.device) for image in images]
    for pick, zoom, down, across in rng.uniform(0, 1, count - drawn, 4).tolist():
        textures.append(_cut(on_device[int(pick * len(images))], side, zoom, down, across))
    return torch.cat([texture.clamp_(0, 255).round_().byte() for texture in textures])


def _cut(image: Tensor, side: int, zoom: float, down: float, across: float) -> Tensor:
    """A square crop. Its scale runs from a twofold enlargement, as soft as much footage, to the whole image."""
    height, width = image.shape[1:]
    largest = min(height, width)
    smallest = min(side // 2, largest)
    extent = round(smallest * (largest / smallest) ** zoom)
    top, left = int(down * (height - extent + 1)), int(across * (width - extent + 1))
    square = image[None, :, top : top + extent, left : left + extent].float()
    return F.interpolate(square, side, mode="bicubic", antialias=True)


def _draw(count: int, side: int, rng: RandomTensors) -> Tensor:
    """A dead-leaves texture: overlapping discs and boxes under multi-scale noise, with a photograph's statistics."""
    each = (count, 1, 1, 1)
    line = torch.arange(side, device=rng.device)
    base, spread = rng.uniform(50, 200, count, 3, 1, 1), rng.log_uniform(10, 60, *each)
    softness = rng.log_uniform(1, 4, *each)
    canvas = base.repeat(1, 1, side, side)
    for leaf in range(_LEAVES):
        x, y = ((line.view(axis) - rng.uniform(0, side, *each)).abs_() for axis in ((1, -1), (-1, 1)))
        distance = torch.hypot(x, y) if leaf % 3 else torch.maximum(x, y * rng.log_uniform(0.2, 5, *each))
        radius = rng.log_uniform(0.5, 2, *each) * side / (3 + leaf / 2)
        colour = base + spread * (rng.normal(1, *each) + rng.normal(0.5, count, 3, 1, 1))
        canvas.lerp_(colour, ((radius - distance) / softness).clamp_(0, 1))
    for cells in (4, 16, side // 4, side // 2):
        noise = rng.normal(1, count, 1, cells, cells) * rng.log_uniform(1, 16, *each)
        canvas += F.interpolate(noise, side, mode="bicubic")
    return canvas
