"""Draws what photographs lack: line art to cut layers from, and captions and logos to lay over samples."""

import string
from random import Random

import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor
from torchvision.transforms.functional import pil_to_tensor

_FINE = 2  # Pillow's shapes have no antialiasing, so they are drawn this much larger
_LETTERS = string.ascii_lowercase * 3 + string.ascii_uppercase + string.digits + " " * 20 + ".,:!?-"
_Colour = tuple[int, ...]


def draw_line_art(count: int, side: int, random: Random) -> Tensor:
    """(count, 3, side, side), 8-bit: flat colours, mostly with dark outlines, as in cartoons, slides and on screens."""
    textures, fine = torch.empty(count, 3, side, side, dtype=torch.uint8), side * _FINE
    for texture in textures:
        palette = [_colour(random) for _ in range(random.randint(2, 6))]
        ink, width = tuple(random.randint(0, 60) for _ in range(3)), random.randint(2, 7)
        image = Image.new("RGB", (fine, fine), palette[0])
        draw = ImageDraw.Draw(image)
        outlined = random.random() < 0.6
        for _ in range(round(3 * 16 ** random.random())):  # 3 to 48
            fill = random.choice(palette)
            _shape(draw, fine, fine * random.uniform(0.03, 0.3), fill, ink if outlined else fill, width, random)
        for _ in range(random.choice((0, 0, 2, 8))):
            _text(draw, fine, ink, None, random)
        texture.copy_(pil_to_tensor(image.reduce(_FINE)))
    return textures


def draw_overlays(count: int, side: int, random: Random) -> Tensor:
    """(count, 4, side, side), 8-bit, with colours multiplied by their alpha: captions, logos and banners."""
    overlays, fine = torch.empty(count, 4, side, side, dtype=torch.uint8), side * _FINE
    for overlay in overlays:
        image = Image.new("RGBA", (fine, fine))
        draw = ImageDraw.Draw(image)
        for _ in range(random.choice((0, 0, 1, 3))):
            fill, edge = (*_colour(random), 255), (*_colour(random), 255)
            _shape(draw, fine, fine * random.uniform(0.03, 0.15), fill, edge, random.randint(2, 8), random)
        colour = (255, 255, 255) if random.random() < 0.4 else _colour(random)
        outline = (0, 0, 0, 255) if random.random() < 0.4 else None
        for _ in range(random.randint(1, 3)):
            _text(draw, fine, (*colour, 255), outline, random)
        overlay.copy_(torch.cat([pil_to_tensor(band.reduce(_FINE)) for band in image.convert("RGBa").split()]))
    return overlays


def _colour(random: Random) -> _Colour:
    grey, saturation = random.uniform(0, 255), random.random()
    return tuple(round(grey + (random.uniform(0, 255) - grey) * saturation) for _ in range(3))


def _shape(
    draw: ImageDraw.ImageDraw, side: int, radius: float, fill: _Colour, ink: _Colour, width: int, random: Random
) -> None:
    x, y, half_height = random.uniform(0, side), random.uniform(0, side), radius * random.uniform(0.3, 1.5)
    box = (x - radius, y - half_height, x + radius, y + half_height)
    corners = [(x + random.gauss(0, radius), y + random.gauss(0, radius)) for _ in range(random.randint(3, 5))]
    match random.randrange(5):
        case 0:
            draw.ellipse(box, fill, ink, width)
        case 1:
            draw.rectangle(box, fill, ink, width)
        case 2:
            draw.polygon(corners, fill)
            draw.line([*corners, corners[0]], ink, width)
        case 3:
            draw.arc(box, random.uniform(0, 360), random.uniform(0, 360), ink, width)
        case _:
            draw.line(corners, ink, width)


def _text(draw: ImageDraw.ImageDraw, side: int, fill: _Colour, outline: _Colour | None, random: Random) -> None:
    size = round(_FINE * 11 * 6 ** random.random())  # 11 to 66 pixels
    text = "".join(random.choices(_LETTERS, k=random.randint(3, 4 + 2 * side // size)))
    place = (random.uniform(0.2, 0.8) * side, random.uniform(0.05, 0.95) * side)
    stroke = random.randint(1 if outline else 0, 1 + size // 24)  # without an outline, it makes the letters bold
    font = ImageFont.load_default(size)
    draw.text(place, text, fill, font, anchor="mm", stroke_width=stroke, stroke_fill=outline)
