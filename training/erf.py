"""Measures the effective receptive fields of classifiers on the same images, and draws them side by side."""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

import torch
from PIL import Image, ImageOps
from torchvision.transforms.functional import to_pil_image

from .. import moves
from ..errors import InputError
from ..media.image.images import UnreadableImage, read_image
from ..media.plots.receptive_fields import Panel
from ..media.terminal import printable
from ..models import TrainedClassifier
from ..models.deploy.trained import size_refusal
from ..models.devices import usable_device
from ..models.receptive_field import cloud_images, effective_receptive_field, holding_square
from ..models.video.clips import takes_clips
from .data.image.preprocessing import Preprocess
from .predict import find_images

logger = logging.getLogger(__name__)

FRACTIONS = (0.5, 0.9)


def sample_images(inputs: Iterable[str | os.PathLike[str]], count: int, size: int) -> list[Image.Image]:
    """Up to `count` square images from all over these files and folders, or generated ones if there are none."""
    if not (files := find_images(inputs)):
        return [to_pil_image(cloud) for cloud in cloud_images(count, size)]
    shuffled = [files[index] for index in torch.randperm(len(files), generator=torch.Generator().manual_seed(0))]
    skipped: list[Path] = []
    images = [ImageOps.fit(image, (size, size)) for image in islice(_readable(shuffled, skipped), count)]
    if skipped:
        logger.warning("left out %d unreadable file(s)", len(skipped))
    if not images:
        raise InputError("no image could be read")
    return images


def measure_field(
    classifier: TrainedClassifier, pictures: Sequence[Image.Image], title: str, device: torch.device | str | None = None
) -> Panel:
    """The field of one model on square images of one size, for `draw_fields`. The model moves to `device`."""
    if takes_clips(classifier.description.model_name):
        raise InputError(f"{title} is a video model; the receptive field is measured for image models only")
    size = pictures[0].width
    classifier.model.to(usable_device(device))
    if refusal := size_refusal(classifier, (size, size)):
        raise InputError(
            f"{title} does not take images of {size}x{size}; try --size {classifier.input_size[-1]}: {refusal}"
        )
    whole = {"input_size": [classifier.input_size[0], size, size], "crop_pct": 1.0}
    preprocess = Preprocess(classifier.description.preprocessing | whole)
    field = effective_receptive_field(classifier.model, map(preprocess, pictures))
    return Panel(title, field.numpy(), {fraction: holding_square(field, fraction) for fraction in FRACTIONS})


def _readable(files: Iterable[Path], skipped: list[Path]) -> Iterator[Image.Image]:
    for file in files:
        try:
            yield read_image(file)
        except UnreadableImage as error:
            skipped.append(file)
            logger.warning("skipped: %s", printable(str(error)))


__getattr__ = moves.attributes_of(__name__)
