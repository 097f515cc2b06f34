"""Segments images, scaled and cut into windows as in evaluation."""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import Image
from timm.layers import to_2tuple
from torch import Tensor

from ..errors import InputError
from ..media.image.images import as_rgb, read_image
from ..models import TrainedClassifier
from ..models.deploy.outputs import main_output
from ..models.deploy.windows import likeliest_classes, logit_bands
from ..models.devices import true_float32, usable_device
from ..models.segmentation.padding import crop
from .data.segmentation.crops import ImagePreparation
from .tasks.dense import check_finite

SMALLEST_WINDOW = 32


def segment(
    trained: TrainedClassifier,
    image: str | os.PathLike[str] | Image.Image,
    *,
    window: int | Sequence[int] | None = None,
    overlap: float | None = None,
    batch_size: int | None = None,
    device: torch.device | str | None = None,
) -> NDArray[np.int16]:
    """The class of each pixel of the upright image, (height, width). The model moves to `device`.

    Args:
        window: The side, or height and width, of the windows in which a larger image is taken. Default: as validated.
        overlap: The share of a window that its neighbour covers too. Default: as validated.
        batch_size: Windows at a time. Default: as many as make a million pixels.
    """
    description = trained.description
    if "window" not in description.preprocessing or len(trained.input_size) != 3:
        raise InputError(f"{description.model_name}, of the task {description.task}, does not segment images")
    settings = with_windows(description.preprocessing, window, overlap)
    image = as_rgb(image.copy()) if isinstance(image, Image.Image) else read_image(image)
    like = next(trained.model.to(usable_device(device)).parameters())
    segmenter = Segmenter(lambda batch: trained.model(batch.to(like.dtype)), settings, batch_size)
    with torch.no_grad(), true_float32():
        pixels = segmenter.prepare.scaled(image).to(like.device)
        return likeliest_classes(segmenter.bands(pixels), pixels.shape[1:], image.size[::-1]).cpu().numpy()


def with_windows(preprocessing: dict[str, Any], window: Any, overlap: float | None) -> dict[str, Any]:
    """With the window and the overlap that are not None."""
    sides = list(to_2tuple(window or preprocessing["window"]))
    if len(sides) != 2 or min(sides) < SMALLEST_WINDOW:
        raise InputError(f"the window must be a side, or a height and a width, of {SMALLEST_WINDOW} or more: {window}")
    if preprocessing.get("fixed_input_size") and sides != (own := list(preprocessing["input_size"][1:])):
        raise InputError(f"the window must be {own[0]}x{own[1]}, the one size that this backbone takes")
    if not 0 <= (overlap := preprocessing["window_overlap"] if overlap is None else overlap) <= 0.9:
        raise InputError(f"the overlap must be from 0 to 0.9, got {overlap}")
    return preprocessing | {"window": sides, "window_overlap": overlap}


class Segmenter:
    """Turns what `prepare.scaled` gives into logits, on its device."""

    def __init__(
        self, model: Callable[[Tensor], Any], preprocessing: dict[str, Any], batch_size: int | None = None
    ) -> None:
        self.model, self.prepare, self.batch_size = model, ImagePreparation(preprocessing), batch_size
        self.window, self.overlap = preprocessing["window"], preprocessing["window_overlap"]
        self.pads = preprocessing.get("fixed_input_size", False)

    def bands(self, pixels: Tensor) -> Iterator[Tensor]:
        return logit_bands(self._logits, pixels, self.window, self.overlap, self.batch_size)

    def _logits(self, windows: Tensor) -> Tensor:
        batch, (height, width) = self.prepare.normalise(windows), windows.shape[2:]
        if self.pads:
            batch = F.pad(batch, (0, self.window[1] - width, 0, self.window[0] - height))
        logits = main_output(self.model(batch))
        check_finite(logits)
        return crop(logits, (height, width)) if self.pads else logits
