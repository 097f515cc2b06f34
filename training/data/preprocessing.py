"""How a picture becomes a model's input. The settings are timm's, and are saved in every checkpoint."""

from typing import Any

from PIL.Image import Image
from timm.data import create_transform
from torch import Tensor, nn

from ...models.records import picture_preprocessing
from .config import DataConfig

_PILLOW_MODES = {1: "L", 3: "RGB"}


def resolve_preprocessing(model: nn.Module, config: DataConfig, in_chans: int | None) -> dict[str, Any]:
    """The preprocessing of the model's weights, with the size and crop of `config` where it sets them."""
    own = picture_preprocessing(model, in_chans)
    channels, height, width = own["input_size"]
    if channels not in _PILLOW_MODES:
        raise ValueError(f"in_chans must be 1 (grey) or 3 (RGB) to train on pictures, got {channels}")
    return own | {
        "input_size": [channels, config.image_size or height, config.image_size or width],
        "crop_pct": config.crop_pct or own["crop_pct"],
    }


class Preprocess:
    """Resizes and normalises a picture. Given a data config, it also augments it at random, for training."""

    def __init__(self, preprocessing: dict[str, Any], augment: DataConfig | None = None) -> None:
        self.mode = _PILLOW_MODES[preprocessing["input_size"][0]]
        augmentation: dict[str, Any] = {}
        if augment:
            area = augment.min_crop_area
            augmentation = {
                "is_training": True,
                "scale": (area, 1.0),
                # Beyond these proportions a crop of that area does not fit a square picture.
                "ratio": (max(area, 3 / 4), min(1 / area, 4 / 3)),
                "hflip": augment.flip_probability,
                "color_jitter": augment.color_jitter or None,
                "auto_augment": augment.auto_augment,
            }
        self.transform = create_transform(**preprocessing, **augmentation)

    def __call__(self, image: Image) -> Tensor:
        return self.transform(image.convert(self.mode))
