"""Preprocessed volumes in the cache. They are mapped from disk one at a time, so memory does not grow with the data."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, NamedTuple

import numpy as np
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor

from ....media.volume.nifti import VolumeFile, read_image, read_labels
from .cache import VolumeCache, for_each, store
from .layouts import Case
from .plan import UNLABELLED, Plan
from .survey import Survey

_POINTS = 512  # of each class, about


class Prepared(NamedTuple):
    image: Tensor  # float16 (channels, x, y, z)
    classes: Tensor  # uint8 (x, y, z)
    points: Tensor  # rows of a class, x, y and z: some voxels of each class but the background


def load(entry: Path) -> Prepared:
    try:
        with safetensors.safe_open(entry, "pt") as file:
            return Prepared(*map(file.get_tensor, Prepared._fields))
    except (safetensors.SafetensorError, FileNotFoundError) as error:
        raise OSError(f"the cache's {entry} is gone or damaged; repeating the command makes it again") from error


def prepare_cases(surveys: Mapping[Case, Survey], plan: Plan, cache: VolumeCache, show: bool) -> dict[Case, Path]:
    """Each case's entry, made unless it is there."""

    def cached(case: Case) -> Path:
        entry = cache.entry(case, ".safetensors", (plan.spacing, plan.intensity, plan.label_values))
        with suppress(OSError):
            load(entry)
            return entry
        store(entry, safetensors.torch.save(_prepare(case, plan)._asdict()))
        return entry

    shapes = [
        shape for each in surveys.values() for shape in (each.shape, plan.resampled_shape(each.shape, each.spacing))
    ]
    largest = plan.channels * max(map(math.prod, shapes))
    return dict(zip(surveys, for_each(cached, list(surveys), largest, "preprocessing", show), strict=True))


@dataclass(frozen=True)
class WholeVolumes:
    """For scoring. A sample is only its index: workers would each queue several whole volumes in shared memory."""

    needs_workers: ClassVar[bool] = False

    cases: list[Case]
    entries: list[Path]
    plan: Plan

    def __len__(self) -> int:
        return len(self.cases)

    def __getitem__(self, index: int) -> int:
        return index

    def name(self, index: int) -> str:
        return self.cases[index].name

    def read(self, index: int) -> tuple[Tensor, Tensor]:
        """The preprocessed image, and its classes on the grid of its own file."""
        case = self.cases[index]
        labels = read_labels(case.labels, VolumeFile.open(case.images[0]).grid)
        return load(self.entries[index]).image, self.plan.class_numbers(labels)


def _prepare(case: Case, plan: Plan) -> Prepared:
    values, grid = read_image(case.images)
    image = plan.prepare(values, grid.spacing)
    del values
    classes = plan.class_numbers(read_labels(case.labels, grid))
    classes = F.interpolate(classes[None, None], image.shape[1:], mode="nearest-exact")[0, 0].contiguous()
    return Prepared(image, classes, _some_points(classes))


def _some_points(classes: Tensor) -> Tensor:
    chances = _POINTS / classes.flatten().bincount(minlength=UNLABELLED + 1).clamp(min=1).numpy()
    chances[[0, UNLABELLED]] = 0
    generator, rows = np.random.default_rng(0), []
    for x, plane in enumerate(classes.numpy()):
        y, z = (generator.random(plane.shape, np.float32) < chances[plane]).nonzero()
        rows.append(np.stack([plane[y, z], np.full_like(y, x), y, z], axis=1))
    return torch.from_numpy(np.concatenate(rows).astype(np.int32))
