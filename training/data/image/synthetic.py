"""Noise in place of images, to time a model without its data."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from PIL import Image

from ....errors import InputError
from ..labelled import Splits

CLASSES, SIDE = 1000, 224  # as in ImageNet
TRAINING_IMAGES, VALIDATION_IMAGES = 128_000, 64


@dataclass(frozen=True)
class _Noise:
    period: ClassVar[int] = 64  # so the loader keeps them on the device
    count: int

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> tuple[Image.Image, int]:
        generator = np.random.default_rng(index % self.period)
        pixels = generator.integers(256, size=(SIDE, SIDE, 3), dtype=np.uint8)
        return Image.fromarray(pixels), int(generator.integers(CLASSES))


def synthetic_splits(root: str | None) -> Splits:
    if root is not None:
        raise InputError(f"data=synthetic reads no files, so it takes no data.root; got {root}")
    return Splits(_Noise(TRAINING_IMAGES), _Noise(VALIDATION_IMAGES), [str(label) for label in range(CLASSES)])
