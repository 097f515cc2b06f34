"""The `data` keys of video classification."""

from dataclasses import dataclass
from typing import Any, ClassVar

from ...config.schema import require
from ..config import LabelledDataConfig

MAX_FRAMES, MAX_STRIDE = 1024, 1024
MAX_CLIPS, MAX_CROPS = 100, 9


def check_views(clips: int, crops: int, prefix: str = "") -> None:
    require(0 < clips <= MAX_CLIPS, f"{prefix}clips", f"from 1 to {MAX_CLIPS}", clips)
    require(0 < crops <= MAX_CROPS, f"{prefix}crops", f"from 1 to {MAX_CROPS}", crops)


@dataclass
class ClipDataConfig(LabelledDataConfig):
    """Keys with a default here are in the files of only some sources."""

    path_keys: ClassVar[tuple[str, ...]] = ("root", "videos")
    aliases: ClassVar[dict[str, str]] = {"folder": "video_folder", "videos": "video_folder", "csv": "video_list"}

    frames: int | None
    frame_stride: int | None
    clips: int
    crops: int
    shuffle_frames: bool
    held_out: bool
    videos: str | None = None
    label_column: str | None = None
    path_column: str | None = None
    max_crop_area: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require(not isinstance(self.image_size, list), "data.image_size", "one side for videos", self.image_size)
        self._check_count("frames", MAX_FRAMES)
        self._check_count("frame_stride", MAX_STRIDE)
        in_range = self.min_crop_area <= self.max_crop_area <= 1
        require(in_range, "data.max_crop_area", "from data.min_crop_area to 1", self.max_crop_area)
        check_views(self.clips, self.crops, "data.")

    @property
    def validation_batch_size(self) -> int:
        """In videos. The model gets `batch_size` of their views at a time."""
        return max(1, self.batch_size // (self.clips * self.crops))

    def recorded(self) -> dict[str, Any]:
        return self._recorded_with("clips", "crops", "shuffle_frames", "videos", "label_column", "path_column")
