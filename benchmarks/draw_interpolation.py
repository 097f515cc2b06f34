"""Draws the README's picture: the frame between two drawn ones, as each bundled interpolator makes it."""

import argparse
import random

from PIL import Image, ImageDraw, ImageFont
from torch import Tensor
from torchvision.transforms.functional import pil_to_tensor, to_pil_image
from widekernel import models

WIDTH, HEIGHT, PAN = 1200, 672, 120
SHRINK = 3  # after drawing, for smooth edges
MODELS = ("sepconv_lite.v1", "sepconv_lite", "sepconv_base")
WALLS = ((150, 84, 70), (196, 160, 112), (84, 98, 122), (112, 132, 112), (170, 116, 84))
WINDOWS = ((36, 44, 62), (36, 44, 62), (236, 204, 120), (70, 96, 128))


def draw_town() -> Image.Image:
    rng, town = random.Random(4), Image.new("RGB", (WIDTH + PAN, HEIGHT))
    draw = ImageDraw.Draw(town)
    for y in range(HEIGHT):
        draw.line([(0, y), (town.width, y)], (70 + y // 5, 130 + y // 7, 215))
    left = 0
    while left < town.width:
        right, top = left + 3 * rng.randint(34, 62), HEIGHT - 3 * rng.randint(95, 185)
        draw.rectangle([left, top, right, HEIGHT], rng.choice(WALLS))
        pitch = 3 * rng.randint(11, 17)
        for y in range(top + 24, HEIGHT, pitch + 9):
            for x in range(left + 15, right - 27, pitch):
                draw.rectangle([x, y, x + 18, y + 24], rng.choice(WINDOWS))
        left = right + 3 * rng.randint(0, 7)
    return town


def draw_frame(town: Image.Image, time: int) -> Tensor:
    """The town pans to the left, a ball flies to the right, and the subtitle stays."""
    frame = town.crop((PAN * time, 0, PAN * time + WIDTH, HEIGHT))
    draw, x, y = ImageDraw.Draw(frame), 510 + 78 * time, 186 - 36 * time
    draw.circle((x, y), 66, (214, 52, 48))
    draw.ellipse([x - 25, y - 66, x + 25, y + 66], (250, 236, 210))
    font, text = ImageFont.load_default(78), "A subtitle that stays still"
    draw.text((WIDTH / 2, HEIGHT - 78), text, "white", font, "mm", stroke_width=4, stroke_fill="black")
    return pil_to_tensor(frame.reduce(SHRINK)) / 255


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", required=True)
    output = parser.parse_args().output
    first, second = (draw_frame(draw_town(), time) for time in (0, 1))
    panels = {"Cross-fade": (first + second) / 2}
    panels |= {name: models.FrameInterpolator(name)(first, second) for name in MODELS}
    width, height = WIDTH // SHRINK + 8, HEIGHT // SHRINK + 30
    sheet = Image.new("RGB", (2 * width, 2 * height), "white")
    for index, (name, frame) in enumerate(panels.items()):
        left, top = index % 2 * width, index // 2 * height
        ImageDraw.Draw(sheet).text((left + width / 2, top + 14), name, "black", ImageFont.load_default(16), "mm")
        sheet.paste(to_pil_image(frame.cpu()), (left + 4, top + 26))
    sheet.save(output, optimize=True)


if __name__ == "__main__":
    main()
