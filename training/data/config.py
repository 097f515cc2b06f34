"""The `data` keys of image classification, and those that video classification shares."""

from dataclasses import dataclass
from typing import Any, ClassVar

from ...media.limits import MAX_IMAGE_SIZE
from ..config.schema import LoaderConfig, require


@dataclass
class LabelledDataConfig(LoaderConfig):
    """The keys that images and clips share."""

    image_size: int | None
    min_crop_area: float
    flip_probability: float

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_count("image_size", MAX_IMAGE_SIZE)
        require(0 < self.min_crop_area <= 1, "data.min_crop_area", "in (0, 1]", self.min_crop_area)
        require(0 <= self.flip_probability <= 1, "data.flip_probability", "in [0, 1]", self.flip_probability)

    def _check_count(self, key: str, most: int) -> None:
        value = getattr(self, key)
        require(value is None or 0 < value <= most, f"data.{key}", f"from 1 to {most}, or null", value)

    def _recorded_with(self, *keys: str) -> dict[str, Any]:
        chosen = {key: value for key in keys if (value := getattr(self, key)) is not None}
        return super().recorded() | {"held_out": True} | chosen


@dataclass
class DataConfig(LabelledDataConfig):
    """Keys with a default here are in the files of only some sources."""

    path_keys: ClassVar[tuple[str, ...]] = ("root", "images")

    crop_pct: float | None
    color_jitter: float = 0.0
    auto_augment: str | None = None
    held_out: bool = False
    images: str | None = None
    label_column: str | None = None
    path_column: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.crop_pct is None or 0 < self.crop_pct <= 1, "data.crop_pct", "in (0, 1]", self.crop_pct)
        require(0 <= self.color_jitter <= 1, "data.color_jitter", "in [0, 1]", self.color_jitter)
        require(
            self.auto_augment is None or _is_policy(self.auto_augment),
            "data.auto_augment",
            "null or a policy of timm's, such as rand-m9-mstd0.5-inc1",
            self.auto_augment,
        )

    def recorded(self) -> dict[str, Any]:
        return self._recorded_with("images", "label_column", "path_column")


def _is_policy(policy: str) -> bool:
    from timm.data import create_transform  # late, so that `--help` does not wait for timm

    try:
        create_transform(is_training=True, auto_augment=policy)
    except (AssertionError, ValueError, KeyError, IndexError):
        return False
    return True
