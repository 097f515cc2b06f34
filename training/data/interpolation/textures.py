"""Square textures for generated motion: cut from pictures at many scales, or drawn from nothing."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .generated_motion import Dice

_DRAWN_SHARE = 0.15  # of the textures, where there are pictures to cut the rest from
_LEAVES = 80


def texture_side(frame_size: int) -> int:
    return frame_size * 4 // 3


def make_textures(pictures: Sequence[Tensor], count: int, side: int, dice: Dice) -> Tensor:
    """(count, 3, side, side), 8-bit, on the dice's device. `pictures` are (3, H, W), 8-bit."""
    drawn = max(1, round(count * _DRAWN_SHARE)) if pictures else count
    textures = [_draw(drawn, side, dice)]
    on_device = [picture.to(dice.device) for picture in pictures]
    for pick, zoom, down, across in dice.uniform(0, 1, count - drawn, 4).tolist():
        textures.append(_cut(on_device[int(pick * len(pictures))], side, zoom, down, across))
    return torch.cat([texture.clamp_(0, 255).round_().byte() for texture in textures])


def _cut(picture: Tensor, side: int, zoom: float, down: float, across: float) -> Tensor:
    """From enlarged twofold, which is as soft as much footage, to the whole picture."""
    height, width = picture.shape[1:]
    largest = min(height, width)
    smallest = min(side // 2, largest)
    extent = round(smallest * (largest / smallest) ** zoom)
    top, left = int(down * (height - extent + 1)), int(across * (width - extent + 1))
    square = picture[None, :, top : top + extent, left : left + extent].float()
    return F.interpolate(square, side, mode="bicubic", antialias=True)


def _draw(count: int, side: int, dice: Dice) -> Tensor:
    """Discs and squares of every size, fallen on one another, under noise of every scale. Photographs are alike."""
    each = (count, 1, 1, 1)
    line = torch.arange(side, device=dice.device)
    base, spread = dice.uniform(50, 200, count, 3, 1, 1), dice.log_uniform(10, 60, *each)
    softness = dice.log_uniform(1, 4, *each)
    canvas = base.repeat(1, 1, side, side)
    for leaf in range(_LEAVES):
        x, y = ((line.view(axis) - dice.uniform(0, side, *each)).abs_() for axis in ((1, -1), (-1, 1)))
        distance = torch.hypot(x, y) if leaf % 3 else torch.maximum(x, y * dice.log_uniform(0.2, 5, *each))
        radius = dice.log_uniform(0.5, 2, *each) * side / (3 + leaf / 2)
        colour = base + spread * (dice.normal(1, *each) + dice.normal(0.5, count, 3, 1, 1))
        canvas.lerp_(colour, ((radius - distance) / softness).clamp_(0, 1))
    for cells in (4, 16, side // 4, side // 2):
        noise = dice.normal(1, count, 1, cells, cells) * dice.log_uniform(1, 16, *each)
        canvas += F.interpolate(noise, side, mode="bicubic")
    return canvas
