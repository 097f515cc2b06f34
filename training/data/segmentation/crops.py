"""The samples of image segmentation: random crops to train on, and whole images to score."""

import random
from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torchvision import tv_tensors
from torchvision.transforms import v2

from ....errors import InputError
from ....models.segmentation.segmenters import LONGEST_SIDE
from ..labelled import IGNORED
from .config import MaskDataConfig
from .folders import MaskedImages

_PILLOW_MODES = {1: "L", 3: "RGB"}


def scale_of(size: Sequence[int], short_side: int | None) -> float:
    return min(short_side / min(size), LONGEST_SIDE * short_side / max(size)) if short_side else 1.0


class ImagePreparation:
    """Scales an image as the model was trained. Pixels stay 8-bit until `normalise`, which runs on the device."""

    def __init__(self, preprocessing: dict[str, Any]) -> None:
        if (channels := preprocessing["input_size"][0]) not in _PILLOW_MODES:
            raise InputError(f"in_chans must be 1 (grey) or 3 (RGB) to segment images, got {channels}")
        self.mode, self.short_side = _PILLOW_MODES[channels], preprocessing.get("short_side")
        self._statistics = 255 * torch.tensor([preprocessing["mean"], preprocessing["std"]])[..., None, None]

    def scaled(self, image: Image.Image) -> Tensor:
        """(channels, height, width)."""
        scale = scale_of(image.size, self.short_side)
        width, height = (max(1, round(side * scale)) for side in image.size)
        return v2.functional.pil_to_tensor(image.convert(self.mode).resize((width, height), Image.Resampling.BILINEAR))

    def normalise(self, batch: Tensor) -> Tensor:
        self._statistics = self._statistics.to(batch.device)  # kept there, since each copy would wait for the GPU
        return (batch - self._statistics[0]).div_(self._statistics[1]).contiguous()


class WholeImages:
    """Each image scaled for the model, with its labels at their own size."""

    def __init__(self, source: MaskedImages, preprocessing: dict[str, Any]) -> None:
        self.source, self.name, self.prepare = source, source.name, ImagePreparation(preprocessing)

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        image, labels = self.source[index]
        return self.prepare.scaled(image), torch.from_numpy(labels)


class RandomCrops:
    """An image and its labels under one random scale, crop and flip. What the image does not fill is ignored."""

    def __init__(self, source: MaskedImages, preprocessing: dict[str, Any], config: MaskDataConfig) -> None:
        self.source, self.prepare, self.scale_range = source, ImagePreparation(preprocessing), config.scale_range
        self.size = preprocessing["input_size"][1:]
        self.length = config.samples_per_epoch or len(source)
        self.padding = torch.tensor(preprocessing["mean"]).mul(255).round().byte()[:, None, None]  # zero, normalised
        flips = (
            v2.RandomHorizontalFlip(config.flip_probability),
            v2.RandomVerticalFlip(config.vertical_flip_probability),
        )
        jitter = [v2.ColorJitter(*[config.color_jitter] * 3)] if config.color_jitter else []
        self.augment = v2.Compose([*flips, *jitter])

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        count = len(self.source)
        # An epoch takes each image equally often, and draws what is left over.
        image, labels = self.source[index % count if index < self.length // count * count else random.randrange(count)]
        scale = scale_of(labels.shape, self.prepare.short_side) * random.uniform(*self.scale_range)
        # The region is cut out first, so that a large image is not resized whole.
        sides = zip(labels.shape, self.size, strict=True)
        (rows, to_rows), (columns, to_columns) = (_spans(*each, scale) for each in sides)
        size = [to_rows.stop - to_rows.start, to_columns.stop - to_columns.start]
        image = image.crop((columns.start, rows.start, columns.stop, rows.stop)).convert(self.prepare.mode)
        image = image.resize((size[1], size[0]), Image.Resampling.BILINEAR)
        # torchvision's default for masks, NEAREST, would shift them by half a pixel against the image.
        region = torch.from_numpy(labels[None, rows, columns])
        mask = tv_tensors.Mask(v2.functional.resize_image(region, size, v2.InterpolationMode.NEAREST_EXACT)[0])
        image, mask = self.augment(image, mask)

        pixels, target = self.padding.repeat(1, *self.size), torch.full(self.size, IGNORED, dtype=torch.int16)
        pixels[:, to_rows, to_columns], target[to_rows, to_columns] = v2.functional.pil_to_tensor(image), mask
        return pixels, target

    def finish(self, batch: Sequence[Tensor]) -> list[Tensor]:
        return [self.prepare.normalise(batch[0]), batch[1]]


def _spans(length: int, crop: int, scale: float) -> tuple[slice, slice]:
    """Along one axis: a random part of the image, and the part of the crop that it fills."""
    taken, filled = (max(1, round(crop / scale)), crop) if length * scale >= crop else (length, round(length * scale))
    filled = max(1, filled)
    start, place = random.randint(0, length - taken), random.randint(0, crop - filled)
    return slice(start, start + taken), slice(place, place + filled)
