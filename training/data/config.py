"""The `data` keys of image classification, and those that video classification shares."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

from ...errors import InputError
from ...media.limits import MAX_IMAGE_SIZE
from ..config.schema import LoaderConfig, require

CUSTOM = "custom"


@dataclass
class LabelledDataConfig(LoaderConfig):
    """The keys that images and clips share."""

    image_size: Any  # a side, for images also [height, width], or None
    min_crop_area: float
    flip_probability: float
    _: KW_ONLY
    val_fraction: float = 0.1
    class_weights: Any = None  # "balanced", a list, or a mapping from class names
    balanced_sampling: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        sides = (
            self.image_size if isinstance(self.image_size, list) and len(self.image_size) == 2 else [self.image_size]
        )
        valid = self.image_size is None or all(type(side) is int and 0 < side <= MAX_IMAGE_SIZE for side in sides)
        require(
            valid, "data.image_size", f"from 1 to {MAX_IMAGE_SIZE}, a [height,width] of those, or null", self.image_size
        )
        require(0 < self.val_fraction < 1, "data.val_fraction", "in (0, 1)", self.val_fraction)
        weights = list(self.class_weights.values()) if isinstance(self.class_weights, dict) else self.class_weights
        listed = isinstance(weights, list) and all(
            type(each) in (int, float) and 0 <= each < math.inf for each in weights
        )
        expected = "balanced, weights of 0 or more as in [1,5] or {cat:5}, or null"
        require(listed or weights in (None, "balanced"), "data.class_weights", expected, self.class_weights)
        if self.balanced_sampling and weights == "balanced":
            raise InputError(
                "data.class_weights=balanced and data.balanced_sampling=true would correct twice; choose one"
            )
        require(0 < self.min_crop_area <= 1, "data.min_crop_area", "in (0, 1]", self.min_crop_area)
        require(0 <= self.flip_probability <= 1, "data.flip_probability", "in [0, 1]", self.flip_probability)

    def _check_count(self, key: str, most: int) -> None:
        value = getattr(self, key)
        require(value is None or 0 < value <= most, f"data.{key}", f"from 1 to {most}, or null", value)

    def _recorded_with(self, *keys: str) -> dict[str, Any]:
        chosen = {key: value for key in keys if (value := getattr(self, key)) is not None}
        return super().recorded() | {"held_out": True, "val_fraction": self.val_fraction} | chosen


@dataclass
class DataConfig(LabelledDataConfig):
    """Keys with a default here are in the files of only some sources."""

    path_keys: ClassVar[tuple[str, ...]] = ("root", "images")
    built_keys: ClassVar[tuple[str, ...]] = ("train", "val")

    crop_pct: float | None
    color_jitter: float = 0.0
    auto_augment: str | None = None
    held_out: bool = False
    images: str | None = None
    label_column: str | None = None
    path_column: str | None = None
    vertical_flip_probability: float = 0.0
    label_separator: str | None = None
    label_columns: list[str] | None = None
    train: dict[str, Any] | None = None
    val: dict[str, Any] | None = None
    class_names: list[str] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.crop_pct is None or 0 < self.crop_pct <= 1, "data.crop_pct", "in (0, 1]", self.crop_pct)
        chance = self.vertical_flip_probability
        require(0 <= chance <= 1, "data.vertical_flip_probability", "in [0, 1]", chance)
        for key in ("train", "val", "class_names"):
            require(self.name == CUSTOM or not getattr(self, key), f"data.{key}", f"used with data={CUSTOM}", self.name)
        require(0 <= self.color_jitter <= 1, "data.color_jitter", "in [0, 1]", self.color_jitter)
        require(
            self.auto_augment is None or _is_policy(self.auto_augment),
            "data.auto_augment",
            "null or a policy of timm's, such as rand-m9-mstd0.5-inc1",
            self.auto_augment,
        )

    def recorded(self) -> dict[str, Any]:
        return self._recorded_with(
            "images", "label_column", "path_column", "label_separator", "label_columns", "class_names"
        )


def _is_policy(policy: str) -> bool:
    from timm.data import create_transform  # late, so that `--help` does not wait for timm

    try:
        create_transform(is_training=True, auto_augment=policy)
    except (AssertionError, ValueError, KeyError, IndexError):
        return False
    return True
