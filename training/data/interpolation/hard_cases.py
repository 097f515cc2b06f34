"""Adds to samples what interpolators most often get wrong: thin fast objects, still graphics, and camera shake.

As in the generator, nothing waits for the device or branches on data.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .generated_motion import RandomTensors, Samples, to_8_bits

_THIN_OBJECTS = 2
_SHAKE = 0.4  # over the pace of the pan, as measured in hand-held footage


def add_thin_objects(samples: Samples, fraction: float, rng: RandomTensors) -> Samples:
    """Rods, wires and small balls fly and turn in front of that fraction of the samples. Positions are in pixels."""
    frames, time, motion = samples
    count, size = len(frames), frames.shape[-1]
    each = (count, 1, 1, 1)
    line = torch.arange(size, device=rng.device, dtype=frames.dtype)
    elapsed = torch.stack((-time, torch.zeros_like(time), 1 - time), 1).view(count, 3, 1, 1)
    chosen = rng.bernoulli(fraction, *each)
    for _ in range(_THIN_OBJECTS):
        speed, heading = rng.log_uniform(2, size / 3, *each), rng.uniform(0, 2 * math.pi, *each)
        right, down, spin = speed * heading.cos(), speed * heading.sin(), rng.normal(0.08, *each)
        x = line - (rng.uniform(0.1, 0.9, *each) * size + elapsed * right)
        y = line[:, None] - (rng.uniform(0.1, 0.9, *each) * size + elapsed * down)
        angle = rng.uniform(0, math.pi, *each) + elapsed * spin
        along, across = x * angle.cos() + y * angle.sin(), y * angle.cos() - x * angle.sin()
        length = rng.log_uniform(4, size / 2, *each) * rng.bernoulli(0.7, *each)
        radius = rng.log_uniform(0.7, 4, *each) * (1 + 2 * (length == 0))
        depth = radius - torch.hypot((along.abs() - length).clamp_(min=0), across)
        cover = (depth / rng.log_uniform(1, 3, *each) + 0.5).clamp_(0, 1) * chosen
        shading = 1 + rng.uniform(0, 0.3, *each) * (along * rng.log_uniform(0.05, 0.8, *each)).sin()
        colour = rng.uniform(0, 0.8, *each, 1).lerp(rng.uniform(0, 1, count, 1, 3, 1, 1), 0.5) * shading[:, :, None]
        frames = frames.lerp(colour, cover[:, :, None])
        own = torch.cat(torch.broadcast_tensors(right - spin * y[:, 1:2], down + spin * x[:, 1:2]), 1)
        motion = torch.where(cover[:, 1:2] > 0.5, own, motion)
    return Samples(to_8_bits(frames), time, motion)


def add_overlays(frames: Tensor, overlays: Tensor, fraction: float, rng: RandomTensors) -> Tensor:
    """Lays one of `draw_overlays` over all three frames of that fraction of the samples.

    A sample's motion stays that of the scene behind: a model aligns the scene, and leaves the overlay's pixels alone.
    """
    count, each = len(frames), (len(frames), 1, 1, 1, 1)
    opacity = rng.uniform(0.4, 3, *each).clamp_(max=1) * rng.bernoulli(fraction, *each)
    colour, alpha = (overlays[rng.integers(len(overlays), count), None] * (opacity / 255)).split(3, 2)
    grain = rng.log_uniform(0.001, 0.01, *each) * rng.bernoulli(0.5, *each)  # a codec does not keep it exactly
    return to_8_bits(colour.addcmul(frames, 1 - alpha).addcmul_(rng.normal(1, *frames.shape), grain * alpha))


def add_shake(frames: Tensor, fraction: float, rng: RandomTensors) -> Tensor:
    """Films that fraction of the samples again with a hand-held camera, whose middle view lies off its path."""
    count, size = len(frames), frames.shape[-1]
    pace = rng.log_uniform(0.5, 3, count, 1, 1, 1) * rng.bernoulli(fraction, count, 1, 1, 1) * (2 / size)
    # Affine maps: a shift, and a little zoom, roll and shear.
    pan, shake = torch.cat((rng.normal(0.3, 2, count, 1, 2, 2), rng.normal(1, 2, count, 1, 2, 1)), -1) * pace
    views = torch.eye(2, 3, device=rng.device) + torch.cat((-pan, _SHAKE * shake, pan), 1)
    across, down, shift = views.view(-1, 1, 1, 2, 3).unbind(-1)
    line = torch.linspace(1 / size - 1, 1 - 1 / size, size, device=rng.device)[:, None]
    grid = across * line + down * line[:, None] + shift  # affine_grid's matrix product may round to TF32
    moved = F.grid_sample(frames.flatten(0, 1), grid, "bicubic", "reflection", align_corners=False)
    return to_8_bits(moved).view_as(frames)
