"""Discs, squares and triangles on a cloudy ground. Colour tells a shape from the ground, but only its outline which."""

import colorsys
import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from .folders import MaskSplits

CLASS_NAMES = ["background", "disc", "square", "triangle"]
TRAINING_IMAGES, VALIDATION_IMAGES = 2048, 64
SIDE = 64

_CORNERS = {1: 32, 2: 4, 3: 3}  # of each class's polygon
_RADII = {1: (7, 12), 2: (9, 15), 3: (11, 17)}  # for about equal areas
_TRIES_PER_PIXEL = 1 / 300


def draw_shapes(seed: int, height: int = SIDE, width: int = SIDE) -> tuple[Image.Image, NDArray[np.int16]]:
    generator = np.random.default_rng(seed)
    clouds = generator.integers(20, 110, (height // 24 + 2, width // 24 + 2, 3), np.uint8)
    image = Image.fromarray(clouds).resize((width, height), Image.Resampling.BICUBIC)
    mask = Image.new("L", image.size)
    placed: list[tuple[float, float, float]] = []
    for _ in range(round(height * width * _TRIES_PER_PIXEL)):
        label = int(generator.integers(1, len(CLASS_NAMES)))
        radius = generator.uniform(*_RADII[label])
        x, y = (generator.uniform(0.7 * radius, side - 0.7 * radius) for side in image.size)
        if any(math.hypot(x - left, y - top) < radius + other for left, top, other in placed):
            continue
        placed.append((x, y, radius))
        colour = colorsys.hsv_to_rgb(generator.random(), generator.uniform(0.1, 0.6), generator.uniform(0.8, 1))
        turn = generator.uniform(-15, 15)
        for target, fill in ((image, tuple(round(255 * part) for part in colour)), (mask, label)):
            ImageDraw.Draw(target).regular_polygon((x, y, radius), _CORNERS[label], turn, fill)
    noisy = np.asarray(image) + generator.normal(0, 6, (height, width, 3))
    return Image.fromarray(noisy.clip(0, 255).astype(np.uint8)), np.asarray(mask).astype(np.int16)


@dataclass
class _Shapes:
    seeds: range

    def __post_init__(self) -> None:
        self.sizes = [(SIDE, SIDE)] * len(self.seeds)

    def name(self, index: int) -> str:
        return f"shapes {self.seeds[index]}"

    def __len__(self) -> int:
        return len(self.seeds)

    def __getitem__(self, index: int) -> tuple[Image.Image, NDArray[np.int16]]:
        return draw_shapes(self.seeds[index])


def generated_splits() -> MaskSplits:
    seeds = range(VALIDATION_IMAGES + TRAINING_IMAGES)
    return MaskSplits(_Shapes(seeds[VALIDATION_IMAGES:]), _Shapes(seeds[:VALIDATION_IMAGES]), list(CLASS_NAMES))
