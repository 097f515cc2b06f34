"""How an image becomes a model's input. The settings are timm's, and are saved in every checkpoint."""

import math
from functools import partial
from typing import Any

import torch
from PIL.Image import Image, fromarray
from timm.data import create_transform
from timm.data.transforms import RandomResizedCropAndInterpolation, ResizeKeepRatio
from timm.layers import to_2tuple
from torch import Tensor, nn
from torchvision.transforms.functional import pil_modes_mapping
from torchvision.transforms.v2.functional import InterpolationMode, pil_to_tensor, resize

from ....errors import InputError
from ....models.checkpoints.records import image_preprocessing
from ..config import DataConfig

_PILLOW_MODES = {1: "L", 3: "RGB"}
_SMALL_SIDE = 128  # below it, resizing as a tensor is hardly faster
_MOST_CROPS = 8  # the area, in crops, up to which an image is resized whole


def resolve_preprocessing(model: nn.Module, config: DataConfig, in_chans: int | None) -> dict[str, Any]:
    """The preprocessing of the model's weights, with the size and crop of `config` where it sets them."""
    own = image_preprocessing(model, in_chans)
    channels, height, width = own["input_size"]
    if channels not in _PILLOW_MODES:
        raise InputError(f"in_chans must be 1 (grey) or 3 (RGB) to train on images, got {channels}")
    height, width = to_2tuple(config.image_size) if config.image_size else (height, width)
    return own | {
        "input_size": [channels, height, width],
        "crop_pct": config.crop_pct or own["crop_pct"],
    }


class Preprocess:
    """Resizes and normalises an image. Given a data config, it augments it at random instead, for training.

    Training images stay 8-bit (height, width, channels) until `normalise`, so workers send a quarter of the bytes.
    """

    def __init__(self, preprocessing: dict[str, Any], augment: DataConfig | None = None) -> None:
        channels, *size = preprocessing["input_size"]
        self.mode, self.augments = _PILLOW_MODES[channels], augment is not None
        self.sufficient_side: int | None = None  # at which even the narrowest random crop is not enlarged
        if augment is None:
            self.transform = create_transform(**preprocessing)
            if preprocessing.get("crop_mode") != "squash":
                self.transform.transforms[0] = partial(_resize_for_crop, self.transform.transforms[0], size)
            return
        area = augment.min_crop_area
        ratio = max(area, 3 / 4)  # beyond these proportions a crop of that area does not fit a square image
        self.sufficient_side = math.ceil(max(size) / math.sqrt(area * ratio))
        self._statistics = torch.tensor([preprocessing["mean"], preprocessing["std"]])[..., None, None]
        self.transform = create_transform(
            **preprocessing,
            is_training=True,
            scale=(area, 1.0),
            ratio=(ratio * size[1] / size[0], size[1] / size[0] / ratio),
            hflip=augment.flip_probability,
            vflip=augment.vertical_flip_probability,
            color_jitter=augment.color_jitter or None,  # type: ignore[arg-type]
            auto_augment=augment.auto_augment,
            normalize=False,
        )
        self.transform.transforms[0] = partial(_crop_and_resize, self.transform.transforms[0])

    def __call__(self, image: Image) -> Tensor:
        pixels = self.transform(image if image.mode == self.mode else image.convert(self.mode))
        return pixels.permute(1, 2, 0) if self.augments else pixels

    def normalise(self, batch: Tensor) -> Tensor:
        """Turn a stack of this object's results into the model's input, on the stack's device."""
        if not self.augments:
            return batch
        self._statistics = self._statistics.to(batch.device)  # kept there, since each copy would wait for the GPU
        images = batch.permute(0, 3, 1, 2).to(torch.float32, memory_format=torch.contiguous_format)
        return images.div_(255).sub_(self._statistics[0]).div_(self._statistics[1])


def _resize_for_crop(step: Any, crop: list[int], image: Image) -> Image:
    """The same as timm's resizing `step`, but of a very long image only the centre that the crop will keep."""
    if isinstance(step, ResizeKeepRatio):
        height, width = step.get_params(image, step.size, step.longest)
    else:  # torchvision's, to a shorter side
        width, height = (int(step.size * side / min(image.size)) for side in image.size)
    if 0 < height * width <= _MOST_CROPS * math.prod(crop):
        return step(image)
    height, width = max(height, 1), max(width, 1)
    rows, columns = min(height, crop[0]), min(width, crop[1])
    top, left = round((height - rows) / 2), round((width - columns) / 2)
    box = (
        *(left * image.width / width, top * image.height / height),
        *((left + columns) * image.width / width, (top + rows) * image.height / height),
    )
    return image.resize((columns, rows), pil_modes_mapping[step.interpolation], box)


def _crop_and_resize(crop: RandomResizedCropAndInterpolation, image: Image) -> Image:
    """The same as `crop`. PyTorch's AVX2 code has Pillow's filters, up to rounding, and takes a third of the time."""
    if not (
        image.mode == "RGB"
        and min(image.size) >= _SMALL_SIDE
        and crop.interpolation in (InterpolationMode.BILINEAR, InterpolationMode.BICUBIC)
        and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    ):
        return crop(image)
    top, left, height, width = crop.get_params(image, crop.scale, crop.ratio)
    pixels = pil_to_tensor(image.crop((left, top, left + width, top + height)))
    return fromarray(resize(pixels, list(crop.size), crop.interpolation).permute(1, 2, 0).numpy())
