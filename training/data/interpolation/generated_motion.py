"""Generates training samples for interpolators on the device: layers of texture that move over one another.

Each layer slides, turns, zooms and bends at a constant speed, so the frame at any time and its motion are known.
Nothing here waits for the device or branches on data, so a CUDA graph can hold it.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .... import moves

LAYERS = 4  # a background and three shapes
_KNOTS = 25  # along a side of the grid on which motion is worked out
_FASTEST = 0.4  # a typical step of the fastest samples, as a fraction of the frame's side


class Samples(NamedTuple):
    frames: Tensor  # (N, 3, 3, S, S): the first, the one at `time`, and the second
    time: Tensor  # (N,)
    motion: Tensor  # (N, 2, S, S): pixels right and down from first to second, for what the middle frame shows


class RandomTensors:
    """Random tensors on one device, from `generator` or else the device's own."""

    def __init__(self, device: torch.device, generator: torch.Generator | None = None) -> None:
        self.device, self.generator = device, generator

    def uniform(self, low: float, high: float, *shape: int) -> Tensor:
        return torch.empty(shape, device=self.device).uniform_(low, high, generator=self.generator)

    def log_uniform(self, low: float, high: float, *shape: int) -> Tensor:
        return self.uniform(math.log(low), math.log(high), *shape).exp_()

    def normal(self, deviation: float, *shape: int) -> Tensor:
        return torch.empty(shape, device=self.device).normal_(0, deviation, generator=self.generator)

    def bernoulli(self, probability: float, *shape: int) -> Tensor:
        return torch.empty(shape, device=self.device).bernoulli_(probability, generator=self.generator)

    def integers(self, count: int, *shape: int) -> Tensor:
        return torch.randint(count, shape, device=self.device, generator=self.generator)


def generate(
    textures: Tensor,
    count: int,
    size: int,
    rng: RandomTensors,
    midpoints: bool = False,
    large_steps: float = 0.0,
    cartoons: float = 0.0,
    line_art: int = 0,
) -> Samples:
    """`textures` is (M, 3, T, T), 8-bit. Positions below are complex numbers, with the frame spanning -1 to 1.

    `large_steps` is the fraction of the samples that pan by about a quarter of the frame, and `cartoons` the
    fraction whose layers all come from the last `line_art` textures.
    """
    side = textures.shape[-1]
    time = 0.5 + rng.uniform(-0.45, 0.45, count) * rng.bernoulli(0 if midpoints else 0.4, count)
    places, velocity = _move(time, size, large_steps, rng)

    shape = (count, LAYERS, 1, 1, 1)
    view = torch.polar(rng.log_uniform(0.7, 1.1, *shape) * size / side, _angles(rng, *shape))
    places = places * view + _points(rng, 0.2, *shape)
    grid = _to_pixels(places, size).view(count * LAYERS, 3, 2, size, size).permute(0, 1, 3, 4, 2)

    picks = rng.integers(len(textures), count, LAYERS)
    if cartoons and line_art:
        picks = torch.where(rng.bernoulli(cartoons, count, 1) > 0, -1 - picks % line_art, picks)
    layers = torch.cat((_recolour(textures[picks.flatten()], rng), _shapes(count, side, rng)), 1)
    seen = F.grid_sample(layers, grid.flatten(1, 2), "bicubic", "reflection", align_corners=False)
    colours, depths = seen.view(count, LAYERS, 4, 3, size, size).transpose(2, 3).split(3, 3)
    cover = (depths + 0.5).clamp_(0, 1)
    motions = _to_pixels(velocity * (size / 2), size).view(count, LAYERS, 2, size, size)

    frames, motion = colours[:, 0], motions[:, 0]
    for layer in range(1, LAYERS):
        frames = frames.lerp(colours[:, layer], cover[:, layer])
        motion = torch.where(cover[:, layer, 1] > 0.5, motions[:, layer], motion)
    return Samples(_film(frames, time, rng), time, motion)


def _move(time: Tensor, size: int, large_steps: float, rng: RandomTensors) -> tuple[Tensor, Tensor]:
    """For each layer and frame, where each knot's content lies at `time`; and each layer's velocity at the knots."""
    count = len(time)
    sample, layer = (count, 1, 1, 1, 1), (count, LAYERS, 1, 1, 1)
    slowest = 1 / size  # half a pixel
    pace = rng.log_uniform(slowest, 2 * _FASTEST, *sample)
    if large_steps:
        pace = pace.lerp(rng.uniform(_FASTEST, 2.5 * _FASTEST, *sample), rng.bernoulli(large_steps, *sample))
    own_pace = (pace * rng.log_uniform(0.15, 2, *layer)).clamp_(max=_FASTEST)
    moves = rng.bernoulli(0.9, *layer) * rng.bernoulli(0.98, *sample)
    own_pace *= moves
    slide = (
        _points(rng, 0.6, *sample) * pace * rng.bernoulli(0.7, *sample) * moves + _points(rng, 0.5, *layer) * own_pace
    )
    spin, shear = (_points(rng, spread, *layer) * own_pace * rng.bernoulli(0.7, *layer) for spread in (0.2, 0.08))
    wave, phase = _points(rng, 2.5, *layer), _angles(rng, *layer)
    bend = _points(rng, 0.15, *layer) * own_pace.clamp(max=0.15) * rng.bernoulli(0.5, *layer)

    def velocity(place: Tensor) -> Tensor:
        return slide + spin * place + shear * place.conj() + bend * ((wave * place).real + phase).sin()

    knots = _square(_KNOTS, 1 - 1 / size, rng.device)
    elapsed = torch.stack((-time, torch.zeros_like(time), 1 - time), 1).view(count, 1, 3, 1, 1)
    places = knots - elapsed * slide
    for _ in range(4):  # solves place + elapsed * velocity(place) = knot
        places = knots - elapsed * velocity(places)
    return places, velocity(knots)


def _shapes(count: int, side: int, rng: RandomTensors) -> Tensor:
    """How deep each point of a texture lies inside its shape, in widths of the shape's soft edge."""
    each, coarse = (count * LAYERS, 1, 1, 1), 64
    turn = torch.polar(torch.ones(each, device=rng.device), _angles(rng, *each))
    place = (_square(coarse, 1, rng.device) - _points(rng, 0.3, *each)) * turn
    length = rng.log_uniform(0.1, 0.9, *each)
    breadth = (length * rng.log_uniform(0.12, 1, *each)).clamp_(min=0.025)
    box = torch.minimum(length - place.real.abs(), breadth - place.imag.abs())
    ellipse = breadth * (1 - torch.hypot(place.real / length, place.imag / breadth))
    depth = box.lerp(ellipse, rng.bernoulli(0.6, *each))
    for cells, roughness in ((6, 0.5), (20, 0.15)):
        noise = F.interpolate(rng.normal(roughness, *each[:2], cells, cells), coarse, mode="bicubic")
        depth += noise * breadth * rng.uniform(-0.5, 1, *each).clamp_(min=0)
    depth = depth * (side / 2) / rng.log_uniform(1, 5, *each) - 1e3 * rng.bernoulli(0.25, *each)
    return F.interpolate(depth, side, mode="bilinear")


def _recolour(textures: Tensor, rng: RandomTensors) -> Tensor:
    count = len(textures)
    mixing = (torch.eye(3, device=rng.device) + rng.normal(0.06, count, 3, 3)) * rng.log_uniform(0.5, 1.3, count, 1, 1)
    return torch.baddbmm(rng.normal(0.06, count, 1, 1), mixing / 255, textures.flatten(2).float()).view(textures.shape)


def _film(frames: Tensor, time: Tensor, rng: RandomTensors) -> Tensor:
    """Drifting exposure, sensor noise and 8 bits."""
    count, each = len(frames), (len(frames), 1, 1, 1, 1)
    moments = torch.stack((torch.zeros_like(time), time, torch.ones_like(time)), 1).view(count, 3, 1, 1, 1)
    exposure = 1 + moments * rng.normal(0.03, *each) * rng.bernoulli(0.3, *each)
    grain = rng.log_uniform(0.001, 0.015, *each) * rng.bernoulli(0.5, *each)
    noisy = (frames * exposure).addcmul_(rng.normal(1, *frames.shape), grain)
    return to_8_bits(noisy)


def to_8_bits(frames: Tensor) -> Tensor:
    """Rounds in place, and keeps the range from 0 to 1."""
    return frames.clamp_(0, 1).mul_(255).round_().div_(255)


def _to_pixels(knots: Tensor, size: int) -> Tensor:
    planes = torch.stack((knots.real, knots.imag), -3).flatten(0, -4)
    return F.interpolate(planes, size, mode="bilinear", align_corners=True)


def _square(count: int, edge: float, device: torch.device) -> Tensor:
    line = torch.linspace(-edge, edge, count, device=device)
    return torch.complex(line[None], line[:, None])


def _points(rng: RandomTensors, deviation: float, *shape: int) -> Tensor:
    return torch.view_as_complex(rng.normal(deviation, *shape, 2))


def _angles(rng: RandomTensors, *shape: int) -> Tensor:
    return rng.uniform(0, 2 * math.pi, *shape)


__getattr__ = moves.attributes_of(__name__)
