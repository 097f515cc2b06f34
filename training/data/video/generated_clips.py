"""Clips whose class lies in the order of their frames alone: bright shapes slide over a dark, still texture.

All four classes show the same positions of the shapes, so that neither one frame nor all of them shuffled tell which.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..labelled import Splits

CLASS_NAMES = ["left", "left then right", "right", "right then left"]
MIN_FRAMES = 4
TRAINING_CLIPS, VALIDATION_CLIPS = 2048, 400

_HEIGHT, _WIDTH = 48, 64
# Of the background and the shapes. Without this contrast, a model takes several times as long to tell left from right.
_LEVELS = (50, 170)
_SPEED = (1.5, 3.0)  # pixels from one position to the next
_SLOPE = 0.5  # the most that the path rises or falls for each pixel across


@dataclass(frozen=True)
class GeneratedClip:
    """Frame n has the shapes n steps to the left. The frame wraps around, so position gives no hint of the class."""

    seed: int
    label: int

    def pick(self, frames: int, stride: int, position: float) -> list[int]:
        leftwards = list(range(frames))
        order = leftwards if CLASS_NAMES[self.label].startswith("left") else leftwards[::-1]
        return order[::2] + order[1::2][::-1] if "then" in CLASS_NAMES[self.label] else order

    def frames(self, indices: Sequence[int]) -> Iterator[Tensor]:
        generator = torch.Generator().manual_seed(self.seed)
        pace, slope, cover, *details = torch.rand(5, generator=generator).tolist()
        back, front = (
            _texture(generator, level, 1.5 + 1.5 * detail) for level, detail in zip(_LEVELS, details, strict=True)
        )
        shapes = _noise(generator, 1, grain=4) > 0.6 * cover - 0.3
        across = _SPEED[0] + pace * (_SPEED[1] - _SPEED[0])
        down = across * _SLOPE * (2 * slope - 1)
        for index in indices:
            shift = round(index * down), -round(index * across)
            yield torch.where(shapes.roll(shift, (1, 2)), front.roll(shift, (1, 2)), back)


def _noise(generator: torch.Generator, channels: int, grain: float) -> Tensor:
    """Of unit variance, and blurred over `grain` pixels with wrap-around."""
    frequencies = torch.hypot(torch.fft.fftfreq(_HEIGHT)[:, None], torch.fft.rfftfreq(_WIDTH))
    blur = torch.exp(-2 * (math.pi * grain * frequencies) ** 2)
    noise = torch.fft.irfft2(torch.fft.rfft2(torch.randn(channels, _HEIGHT, _WIDTH, generator=generator)) * blur)
    return (noise - noise.mean()) / noise.std()


def _texture(generator: torch.Generator, level: int, grain: float) -> Tensor:
    colour = level + 40 * torch.rand(3, 1, 1, generator=generator)
    noise = _noise(generator, 4, grain)
    return (colour + 15 * noise[:1] + 8 * noise[1:]).clamp_(0, 255).byte()


@dataclass(frozen=True)
class _Clips:
    seeds: range

    def __len__(self) -> int:
        return len(self.seeds)

    def __getitem__(self, index: int) -> tuple[GeneratedClip, int]:
        label = index % len(CLASS_NAMES)
        return GeneratedClip(self.seeds[index], label), label


def generated_splits() -> Splits:
    seeds = range(VALIDATION_CLIPS + TRAINING_CLIPS)
    return Splits(_Clips(seeds[VALIDATION_CLIPS:]), _Clips(seeds[:VALIDATION_CLIPS]), list(CLASS_NAMES))
