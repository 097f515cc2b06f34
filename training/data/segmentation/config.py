"""The `data` keys of image segmentation."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

from ....errors import InputError
from ....media.limits import MAX_IMAGE_SIZE
from ...config.schema import LoaderConfig, require

GENERATED, FOLDER = "generated_shapes", "mask_folder"


@dataclass
class MaskDataConfig(LoaderConfig):
    path_keys: ClassVar[tuple[str, ...]] = ("root", "classes")
    aliases: ClassVar[dict[str, str]] = {"folder": FOLDER}

    classes: str | None
    ignore_label: Any  # a mask's value, a class's name, or None
    first_label: int | None
    short_side: int | None
    image_size: Any  # a side, [height, width], or None
    samples_per_epoch: int | None
    scale_range: list[float]
    flip_probability: float
    vertical_flip_probability: float
    color_jitter: float
    dice_weight: float
    window: Any  # as `image_size`
    window_overlap: float | None
    val_fraction: float
    held_out: bool

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.name == GENERATED and self.root:
            raise InputError(f"data={GENERATED} reads no files; add data=folder for those in data.root")
        for key in ("image_size", "window"):
            size = getattr(self, key)
            sides = size if isinstance(size, list) and len(size) == 2 else [size]
            valid = size is None or all(type(side) is int and 32 <= side <= MAX_IMAGE_SIZE for side in sides)
            require(valid, f"data.{key}", f"from 32 to {MAX_IMAGE_SIZE}, a [height,width] of those, or null", size)
        for key in ("flip_probability", "vertical_flip_probability", "color_jitter"):
            require(0 <= getattr(self, key) <= 1, f"data.{key}", "in [0, 1]", getattr(self, key))
        side, scales, overlap, samples = self.short_side, self.scale_range, self.window_overlap, self.samples_per_epoch
        valid = side is None or 32 <= side <= MAX_IMAGE_SIZE
        require(valid, "data.short_side", f"from 32 to {MAX_IMAGE_SIZE}, or null", side)
        valid = len(scales) == 2 and 0.01 <= scales[0] <= scales[1] <= 100
        require(valid, "data.scale_range", "[least,most], from 0.01 to 100", scales)
        require(overlap is None or 0 <= overlap <= 0.9, "data.window_overlap", "in [0, 0.9], or null", overlap)
        require(samples is None or 0 < samples <= 10**8, "data.samples_per_epoch", "from 1 to 1e8, or null", samples)
        valid = self.ignore_label is None or type(self.ignore_label) in (int, str)
        require(valid, "data.ignore_label", "a mask's value, a class's name, or null", self.ignore_label)
        require((self.first_label or 0) >= 0, "data.first_label", "0 or more, or null", self.first_label)
        require(0 <= self.dice_weight < math.inf, "data.dice_weight", "0 or more", self.dice_weight)
        require(0 < self.val_fraction < 1, "data.val_fraction", "in (0, 1)", self.val_fraction)

    def recorded(self) -> dict[str, Any]:
        keys = ("classes", "ignore_label", "first_label", "val_fraction")
        return super().recorded() | {"held_out": True} | {key: getattr(self, key) for key in keys}

    @property
    def validation_batch_size(self) -> int:
        return 1  # images are scored whole, and their sizes differ
