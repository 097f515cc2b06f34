"""The `data` keys of image classification."""

from dataclasses import dataclass

from ..config import LoaderConfig, require


@dataclass
class DataConfig(LoaderConfig):
    image_size: int | None
    crop_pct: float | None
    min_crop_area: float
    flip_probability: float

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.image_size is None or self.image_size > 0, "data.image_size", "positive", self.image_size)
        require(self.crop_pct is None or 0 < self.crop_pct <= 1, "data.crop_pct", "in (0, 1]", self.crop_pct)
        require(0 < self.min_crop_area <= 1, "data.min_crop_area", "in (0, 1]", self.min_crop_area)
        require(0 <= self.flip_probability <= 1, "data.flip_probability", "in [0, 1]", self.flip_probability)
