"""The `data` keys of video classification."""

from dataclasses import dataclass
from typing import Any, ClassVar

from ...media.limits import MAX_IMAGE_SIZE
from ..config import LoaderConfig, require
from .clip_views import check_views

MAX_FRAMES, MAX_STRIDE = 1024, 1024


@dataclass
class ClipDataConfig(LoaderConfig):
    """Keys with a default here are in the files of only some sources."""

    path_keys: ClassVar[tuple[str, ...]] = ("root", "videos")

    frames: int | None
    frame_stride: int | None
    image_size: int | None
    min_crop_area: float
    flip_probability: float
    clips: int
    crops: int
    shuffle_frames: bool
    held_out: bool
    videos: str | None = None
    label_column: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for key, most in (("frames", MAX_FRAMES), ("frame_stride", MAX_STRIDE), ("image_size", MAX_IMAGE_SIZE)):
            value = getattr(self, key)
            require(value is None or 0 < value <= most, f"data.{key}", f"from 1 to {most}, or null", value)
        require(0 < self.min_crop_area <= 1, "data.min_crop_area", "in (0, 1]", self.min_crop_area)
        require(0 <= self.flip_probability <= 1, "data.flip_probability", "in [0, 1]", self.flip_probability)
        check_views(self.clips, self.crops, "data.")

    @property
    def validation_batch_size(self) -> int:
        """In videos. The model gets `batch_size` of their views at a time."""
        return max(1, self.batch_size // (self.clips * self.crops))

    def recorded(self) -> dict[str, Any]:
        keys = ("clips", "crops", "shuffle_frames", "videos", "label_column")
        chosen = {key: value for key in keys if (value := getattr(self, key)) is not None}
        return super().recorded() | {"held_out": True} | chosen
