"""The `data` keys of volume segmentation."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

from ...config.schema import LoaderConfig, require

GENERATED, SYNTHETIC = "generated_volumes", "synthetic_volumes"
INTENSITIES = ("ct", "standard", "nonzero")
MAX_PATCH_VOXELS = 2**27


@dataclass
class VolumeData(LoaderConfig):
    path_keys: ClassVar[tuple[str, ...]] = ("root", "cache_dir")
    aliases: ClassVar[dict[str, str]] = {"folder": "volumes", "synthetic": SYNTHETIC}

    samples_per_epoch: int
    val_fraction: float
    held_out: bool
    cache_dir: str | None
    spacing: list[float] | None
    patch_size: list[int] | None
    batch_voxels: int
    intensity: str | None
    mirror_axes: list[int] | None
    foreground_share: float
    warp_probability: float
    rotation: float
    zoom: float
    elastic: float
    intensity_jitter: float
    overlap: float
    average_mirrors: bool

    def __post_init__(self) -> None:
        super().__post_init__()
        spacing, patch, axes = self.spacing, self.patch_size, self.mirror_axes
        valid = spacing is None or (len(spacing) == 3 and all(0 < each < math.inf for each in spacing))
        require(valid, "data.spacing", "three lengths in millimetres, or null", spacing)
        valid = patch is None or (len(patch) == 3 and min(patch) > 0 and math.prod(patch) <= MAX_PATCH_VOXELS)
        require(valid, "data.patch_size", "three sides, with at most 512x512x512 voxels, or null", patch)
        require(set(axes or ()) <= {0, 1, 2}, "data.mirror_axes", "a list of 0, 1 and 2, or null", axes)
        choices = f"{', '.join(INTENSITIES)} or null"
        require(self.intensity in (*INTENSITIES, None), "data.intensity", choices, self.intensity)
        require(0 < self.val_fraction < 1, "data.val_fraction", "in (0, 1)", self.val_fraction)
        for key in ("samples_per_epoch", "batch_voxels"):
            require(getattr(self, key) > 0, f"data.{key}", "positive", getattr(self, key))
        most = {"foreground_share": 1, "warp_probability": 1, "rotation": 180, "zoom": 1, "elastic": 0.1}
        for key, limit in (most | {"intensity_jitter": 1, "overlap": 0.9}).items():
            require(0 <= getattr(self, key) <= limit, f"data.{key}", f"in [0, {limit}]", getattr(self, key))

    def recorded(self) -> dict[str, Any]:
        return super().recorded() | {key: getattr(self, key) for key in ("val_fraction", "overlap", "average_mirrors")}

    @property
    def validation_batch_size(self) -> int:
        return 1  # volumes are scored whole, and their sizes differ
