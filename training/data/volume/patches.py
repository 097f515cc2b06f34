"""Cuts augmented training patches from the cache, in the loader's workers.

A patch's place, rotation, zoom and elastic deformation are one coarse lattice of points in the volume. So each voxel
is interpolated once, and only the box around that lattice is read from disk.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...tasks.dense import IGNORED
from .config import VolumeData
from .plan import UNLABELLED, Plan
from .planning import THICK_SLICES
from .prepared import Prepared, load

_LATTICE = 5  # points along each side
_STRETCH = 0.3  # of the zoom, for each axis on its own
_NOISE_PROBABILITY, _GAMMA_PROBABILITY = 0.2, 0.3


@dataclass(frozen=True)
class Patches:
    """A sample is float32 (channels, x, y, z) and its int16 classes. Outside the volume both are 0."""

    entries: Sequence[Path]
    plan: Plan
    config: VolumeData
    period: int | None = None

    def __len__(self) -> int:
        return self.config.samples_per_epoch

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        volume = load(self.entries[np.random.randint(len(self.entries))])
        size, start = np.array(self.plan.patch_size), self._start(volume)
        if np.random.random() < self.config.warp_probability:
            image, classes = self._warped(volume, start + (size - 1) / 2 + self._lattice())
        else:
            image, classes = self._cut(volume, start, start + size)
            before = np.maximum(-start, 0)
            padding = np.stack([before, size - before - classes.shape], axis=1)[::-1].ravel().tolist()
            image, classes = F.pad(image, padding), F.pad(classes, padding)
        axes = [axis - 3 for axis in self.plan.mirror_axes if np.random.random() < 0.5]
        classes = classes.flip(axes).short()
        return image.flip(axes), classes.masked_fill_(classes == UNLABELLED, IGNORED)

    def _start(self, volume: Prepared) -> np.ndarray:
        """A patch's first voxel. It stays inside the volume, or around it where the volume is the smaller."""
        size = np.array(self.plan.patch_size)
        spare = volume.classes.shape - size
        start = np.random.randint(np.minimum(spare, 0), np.maximum(spare, 0) + 1)
        if len(points := volume.points.numpy()) and np.random.random() < self.config.foreground_share:
            points = points[points[:, 0] == np.random.choice(np.unique(points[:, 0]))]  # rare classes as often as any
            around = points[np.random.randint(len(points)), 1:] - np.random.randint(size // 4, size - size // 4)
            start = np.where(spare > 0, around.clip(0, np.maximum(spare, 0)), start)
        return start

    def _lattice(self) -> np.ndarray:
        """(n, n, n, 3), in voxels from the patch's centre. Rotation is in millimetres, so shapes keep their form."""
        config, spacing = self.config, np.array(self.plan.spacing)
        extent = (np.array(self.plan.patch_size) - 1) * spacing
        points = (np.indices([_LATTICE] * 3).reshape(3, -1).T / (_LATTICE - 1) - 0.5) * extent
        angles = np.random.uniform(-1, 1, 3) * math.radians(config.rotation)
        zoom = (1 + config.zoom) ** (np.random.uniform(-1, 1) + _STRETCH * np.random.uniform(-1, 1, 3))
        bends = np.random.normal(0, config.elastic * np.random.random(), points.shape) * extent
        if spacing.max() > THICK_SLICES * spacing.min():  # each slice stays in its plane
            across = np.arange(3) == spacing.argmax()
            angles, zoom, bends = angles * across, np.where(across, 1, zoom), bends * ~across
        rotation = torch.linalg.matrix_exp(torch.from_numpy(np.cross(np.eye(3), angles))).numpy()
        return (((points + bends) * zoom) @ rotation.T / spacing).reshape(*[_LATTICE] * 3, 3)

    def _warped(self, volume: Prepared, lattice: np.ndarray) -> tuple[Tensor, Tensor]:
        shape = np.array(volume.classes.shape)
        low = np.floor(lattice.min((0, 1, 2))).astype(int).clip(0, shape - 1)
        high = (np.floor(lattice.max((0, 1, 2))).astype(int) + 2).clip(low + 1, shape)
        image, classes = self._cut(volume, low, high)
        # `grid_sample` takes points from -1 to 1, with the last axis first.
        points = (2 * (lattice - low) + 1) / (high - low) - 1
        grid = _spread(torch.from_numpy(points).float().flip(-1), self.plan.patch_size)[None]
        image = F.grid_sample(image[None], grid, align_corners=False)[0]
        return image, F.grid_sample(classes[None, None].float(), grid, "nearest", align_corners=False)[0, 0]

    def _cut(self, volume: Prepared, low: np.ndarray, high: np.ndarray) -> tuple[Tensor, Tensor]:
        """As much of this box as is inside the volume, with its intensities varied."""
        box = tuple(map(slice, np.maximum(low, 0).tolist(), high.tolist()))
        image = volume.image[:, *box].float()
        for channel in image if self.config.intensity_jitter else ():
            _jitter(channel, self.config.intensity_jitter)
        return image, volume.classes[box]


def _jitter(values: Tensor, strength: float) -> None:
    gamma, gain, offset, noise = np.random.uniform(-strength, strength, 4).tolist()
    if np.random.random() < _GAMMA_PROBABILITY:
        low, (std, mean) = values.min(), torch.std_mean(values, correction=0)
        new_std, new_mean = torch.std_mean(values.sub_(low).pow_(math.exp(1.5 * gamma)), correction=0)
        values.sub_(new_mean).mul_(std / new_std.clamp(min=1e-6)).add_(mean)
    values.mul_(math.exp(gain)).add_(offset / 2)
    if np.random.random() < _NOISE_PROBABILITY:
        values.add_(torch.randn_like(values), alpha=noise)


def _spread(points: Tensor, size: Sequence[int]) -> Tensor:
    """From (n, n, n, 3) to (*size, 3), linearly. Three products are many times faster than `interpolate`."""
    x, y, z = map(_weights, size)
    return (x @ (y @ (z @ points).flatten(2)).flatten(1)).view(*size, 3)


@functools.cache
def _weights(side: int) -> Tensor:
    """Of each lattice point, at each voxel along a side."""
    return (1 - (torch.linspace(0, _LATTICE - 1, side)[:, None] - torch.arange(_LATTICE)).abs()).clamp(min=0)
