"""The `data` keys of video classification."""

from dataclasses import dataclass
from typing import Any, ClassVar

from ..config import LabelledDataConfig
from .clip_views import check_views

MAX_FRAMES, MAX_STRIDE = 1024, 1024


@dataclass
class ClipDataConfig(LabelledDataConfig):
    """Keys with a default here are in the files of only some sources."""

    path_keys: ClassVar[tuple[str, ...]] = ("root", "videos")

    frames: int | None
    frame_stride: int | None
    clips: int
    crops: int
    shuffle_frames: bool
    held_out: bool
    videos: str | None = None
    label_column: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_count("frames", MAX_FRAMES)
        self._check_count("frame_stride", MAX_STRIDE)
        check_views(self.clips, self.crops, "data.")

    @property
    def validation_batch_size(self) -> int:
        """In videos. The model gets `batch_size` of their views at a time."""
        return max(1, self.batch_size // (self.clips * self.crops))

    def recorded(self) -> dict[str, Any]:
        return self._recorded_with("clips", "crops", "shuffle_frames", "videos", "label_column")
