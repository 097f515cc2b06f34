"""The `data` keys of frame interpolation."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

from ...config.schema import LoaderConfig, require

GENERATED = "generated_motion"


@dataclass
class InterpolationData(LoaderConfig):
    path_keys: ClassVar[tuple[str, ...]] = ("root", "pictures")

    image_size: int
    samples_per_epoch: int | None
    extra_generated: int
    pictures: str | None
    frame_gaps: list[int]
    val_fraction: float = 0.1
    hard_cases: float = 0.0
    memory_gib: float = 4.0
    weigh_by_area: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        size, samples = self.image_size, self.samples_per_epoch
        require(32 <= size <= 1024 and size % 32 == 0, "data.image_size", "a multiple of 32 up to 1024", size)
        valid = self.name != GENERATED if samples is None else samples > 0
        require(valid, "data.samples_per_epoch", "positive, or null with footage", samples)
        valid = not self.weigh_by_area or (self.name == "videos" and samples is not None)
        require(valid, "data.weigh_by_area", "false except with data=videos and data.samples_per_epoch", True)
        require(self.extra_generated >= 0, "data.extra_generated", "0 or more", self.extra_generated)
        require(min(self.frame_gaps, default=0) > 0, "data.frame_gaps", "a list of positive numbers", self.frame_gaps)
        require(0 < self.val_fraction < 1, "data.val_fraction", "in (0, 1)", self.val_fraction)
        require(0 <= self.hard_cases <= 1, "data.hard_cases", "from 0 to 1", self.hard_cases)
        require(0 <= self.memory_gib < math.inf, "data.memory_gib", "0 or more", self.memory_gib)

    def recorded(self) -> dict[str, Any]:
        return super().recorded() | {"val_fraction": self.val_fraction}

    @property
    def validation_batch_size(self) -> int:
        return 1  # frames are scored whole, and their sizes differ
