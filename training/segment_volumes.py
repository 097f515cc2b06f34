"""Segments NIfTI files, read and preprocessed as in evaluation."""

import logging
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..errors import InputError
from ..media.plots.fonts import caption
from ..media.volume.nifti import Grid, VolumeFile, read_image, sides
from ..media.volume.overlays import draw_slices
from ..models import TrainedClassifier
from ..models.devices import usable_device
from ..models.segmentation.volume_windows import VolumeWindows
from .data.volume.config import MAX_PATCH_VOXELS
from .data.volume.plan import Plan

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Segmented:
    """The arrays have the axes x, y and z. `write_mask` turns the mask back to its file's orientation."""

    mask: np.ndarray  # the values that the training labels had
    grid: Grid
    classes: Tensor  # the same as class numbers
    image: Tensor  # as the model took it


class VolumeSegmenter:
    """The model moves to `device`. By default a window is a training patch, and overlaps as it did in validation."""

    def __init__(
        self,
        trained: TrainedClassifier,
        device: torch.device | str | None = None,
        window: Sequence[int] | None = None,
        overlap: float | None = None,
        batch_size: int | None = None,
    ) -> None:
        self.plan, validated = Plan.recorded_in(trained.description.preprocessing), trained.description.data
        if window and math.prod(window) > MAX_PATCH_VOXELS:
            raise InputError(f"a window has at most 512x512x512 voxels, got {sides(window)}")
        self.device = usable_device(device)
        self.model = trained.model.to(self.device)
        self.windows = VolumeWindows(
            window or self.plan.patch_size,
            validated["overlap"] if overlap is None else overlap,
            self.plan.mirror_axes if validated["average_mirrors"] else (),
            batch_size,
        )

    def segment(self, files: Sequence[str | os.PathLike[str]]) -> Segmented:
        """Of the volume whose channels are in these files."""
        values, grid = read_image([Path(file) for file in files])
        if not all(VolumeFile.open(Path(file)).grid.coincides_with(grid) for file in files[1:]):
            logger.warning("the channels of %s disagree on position or direction; the first's is used", files[0])
        self.plan.check_fits(files[0], len(values), grid.shape, grid.spacing)
        image = self.plan.prepare(values, grid.spacing)
        del values
        # As evaluation runs by default.
        in_bf16 = self.device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        with torch.autocast(self.device.type, torch.bfloat16, enabled=in_bf16):
            classes = self.windows.segment(self.model, image, len(self.plan.label_values), grid.shape, self.device)
        return Segmented(self.plan.values_of(classes), grid, classes, image)

    def draw(self, result: Segmented, title: str) -> Image.Image:
        extent = np.multiply(result.grid.shape, result.grid.spacing).tolist()
        masks = {"predicted": result.classes.numpy()}
        return draw_slices(
            result.image[0].numpy(), masks, extent, len(self.plan.label_values), caption(title, 1, "volume")
        )
