"""The samples that an interpolator trains and is scored on: footage, generated motion, or both."""

from collections.abc import Sequence
from pathlib import Path
from random import randint, random, sample
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms.functional import pil_to_tensor

from ....errors import InputError
from ....media.image.images import UnreadableImage, list_images, read_image
from ...engine.loaders import Samples, UnreadableSample
from ..problems import nothing_left, report_unreadable
from ..splitting import Purpose
from .config import GENERATED, InterpolationData
from .generated_motion import RandomTensors, generate
from .textures import make_textures, texture_side
from .triplets import ClipTriplets, Triplets, read_triplets

_VALIDATION_SAMPLES, _VALIDATION_SIZE, _VALIDATION_SEED = 64, 128, 20_000_003
_MOST_IMAGES, _LARGEST_IMAGE = 256, 1280
_FRAMES_PER_IMAGE, _MOST_FRAMES = 40, 32  # of footage, whose frames are much alike
_CROP_TRIES = 3


class TrainingCrops:
    """An item is one 8-bit crop of a triplet, (1, 3, 3, S, S), or none where the device is to generate the sample."""

    def __init__(self, triplets: Triplets | None, images: Sequence[Tensor], config: InterpolationData) -> None:
        self.triplets, self.images, self.size = triplets, images, config.image_size
        self.length = config.samples_per_epoch or len(triplets or ())
        self._summed_areas = (
            triplets.areas().cumsum() if config.weigh_by_area and isinstance(triplets, ClipTriplets) else None
        )

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Tensor:
        if self.triplets is None:
            return torch.empty(0, 3, 3, self.size, self.size, dtype=torch.uint8)
        if self._summed_areas is not None:
            index = int(self._summed_areas.searchsorted(random() * self._summed_areas[-1]))
        elif self.length != len(self.triplets):
            index = randint(0, len(self.triplets) - 1)
        frames = self._crop(_read(self.triplets, index))
        frames = frames.flip([axis for axis in range(4) if random() < 0.5])  # time, colours, and both ways in space
        return (frames.mT if random() < 0.5 else frames)[None].contiguous()

    def _crop(self, frames: Tensor) -> Tensor:
        """Of a few squares, the one that changes most: much of a frame is often still. Half of them are shrunk."""
        height, width = frames.shape[2:]
        extent = min(round(self.size * max(1.0, 2.5 ** (2 * random() - 1))), height, width)
        corners = [(randint(0, height - extent), randint(0, width - extent)) for _ in range(_CROP_TRIES)]
        squares = [frames[..., top : top + extent, left : left + extent] for top, left in corners]
        square = max(squares, key=lambda each: int((each[0, 1, ::8, ::8].int() - each[2, 1, ::8, ::8]).abs().sum()))
        return square if extent == self.size else F.interpolate(square, self.size, mode="bicubic", antialias=True)


class WholeTriplets:
    def __init__(self, triplets: Triplets) -> None:
        self.triplets = triplets

    def __len__(self) -> int:
        return len(self.triplets)

    def __getitem__(self, index: int) -> Tensor:
        return _read(self.triplets, index)


def read_data(config: InterpolationData, purpose: Purpose) -> dict[str, Any]:
    """The `train`, `validation` and `unreadable` of a task's setup."""
    if config.name == GENERATED and config.root:
        raise InputError(f"data={GENERATED} reads no data.root: use data.pictures for images, or data=videos")
    images, unreadable = _read_images(config.pictures) if config.pictures and purpose == "train" else ([], [])
    footage = None
    if config.name == GENERATED:
        validation = _generate_validation()
    else:
        splits = read_triplets(
            config.name,
            config.root,
            purpose,
            gaps=config.frame_gaps,
            memory_budget=int(config.memory_gib * 2**30),
            val_fraction=config.val_fraction,
        )
        footage, validation = splits.train, WholeTriplets(splits.validation)
        unreadable += splits.unreadable
        if footage and config.extra_generated:
            images += _pick_frames(footage)
    train = TrainingCrops(footage, images, config) if purpose == "train" else None
    return {"train": train, "validation": validation, "unreadable": unreadable}


def _read(triplets: Triplets, index: int) -> Tensor:
    try:
        return triplets[index]
    except UnreadableImage as error:
        raise UnreadableSample(str(error)) from error


def _generate_validation() -> Samples:
    """The same samples in every run, on textures that training never draws."""
    rng = RandomTensors(torch.device("cpu"), torch.Generator().manual_seed(_VALIDATION_SEED))
    textures = make_textures([], _VALIDATION_SAMPLES // 2, texture_side(_VALIDATION_SIZE), rng)
    samples = generate(textures, _VALIDATION_SAMPLES, _VALIDATION_SIZE, rng, midpoints=True)
    return samples.frames.mul(255).round().byte()


def _read_images(folder: str) -> tuple[list[Tensor], list[str]]:
    if not Path(folder).is_dir():
        raise FileNotFoundError(f"data.pictures {folder} is not a folder")
    files = list_images(folder)
    images, problems = [], []
    for file in sample(files, min(len(files), _MOST_IMAGES)):
        try:
            image = read_image(file)
        except UnreadableImage as error:
            problems.append(str(error))
            continue
        image.thumbnail((_LARGEST_IMAGE, _LARGEST_IMAGE))
        images.append(pil_to_tensor(image))
    if not images:
        raise nothing_left(f"data.pictures {folder} holds no images", problems)
    report_unreadable(problems)
    return images, problems


def _pick_frames(footage: Triplets) -> list[Tensor]:
    count = min(len(footage) // _FRAMES_PER_IMAGE, _MOST_FRAMES) or 1
    frames = []
    for index in sample(range(len(footage)), count):
        try:
            frames.append(footage[index][1].clone())
        except UnreadableImage:  # reported when training reads it
            continue
    return frames
