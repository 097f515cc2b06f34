"""How volumes are brought to a model. A checkpoint records this, so that scoring and `predict` repeat it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ....errors import InputError
from ....media.limits import MAX_VOXELS
from ....media.volume.nifti import UnreadableVolume, sides

UNLABELLED = 255  # in a volume of class numbers


@dataclass(frozen=True)
class Plan:
    """Everything is along x, y and z: to the right, the front and the top."""

    input_size: list[int]  # the channels, and a patch's sides
    spacing: list[float]  # millimetres
    intensity: list[dict[str, Any]]  # for each channel its `method`, and for "ct" `low`, `high`, `mean` and `std`
    mirror_axes: list[int]  # those that training reversed
    label_values: list[int]  # of each class, in the label files
    channel_names: list[str] = field(default_factory=list)  # if dataset.json has them

    @classmethod
    def recorded_in(cls, preprocessing: Mapping[str, Any]) -> "Plan":
        preprocessing = {"channel_names": [], **preprocessing}
        if missing := [each.name for each in fields(cls) if each.name not in preprocessing]:
            raise InputError(
                f"these weights do not record the {missing[0]} that they need; train or fine-tune them here"
            )
        return cls(**{each.name: preprocessing[each.name] for each in fields(cls)})

    def to_dict(self) -> dict[str, Any]:
        return {"orientation": "RAS", **asdict(self)}

    @property
    def channels(self) -> int:
        return self.input_size[0]

    @property
    def patch_size(self) -> list[int]:
        return self.input_size[1:]

    def resampled_shape(self, shape: Sequence[int], spacing: Sequence[float]) -> list[int]:
        return [
            max(1, round(side * own / wanted)) for side, own, wanted in zip(shape, spacing, self.spacing, strict=True)
        ]

    def check_channel_order(self, names: Sequence[str]) -> None:
        own, other = ([name.casefold() for name in each] for each in (self.channel_names, names))
        if own != other and sorted(own) == sorted(other):
            raise InputError(f"dataset.json has the channels {list(names)}, and the model takes {self.channel_names}")

    def check_fits(self, name: object, channels: int, shape: Sequence[int], spacing: Sequence[float]) -> None:
        if channels != self.channels:
            raise UnreadableVolume(f"{name} has {channels} channel(s), and the model takes {self.channels}")
        if channels * math.prod(resampled := self.resampled_shape(shape, spacing)) > MAX_VOXELS:
            raise UnreadableVolume(
                f"{name} has voxels of {sides(spacing)} mm; at {sides(self.spacing)} mm it would be "
                f"{sides(resampled)}, and the limit is {MAX_VOXELS:,} values"
            )

    def prepare(self, image: np.ndarray, spacing: Sequence[float]) -> Tensor:
        """From float32 (channels, x, y, z), which is overwritten, to float16 at the plan's spacing."""
        shape = self.resampled_shape(image.shape[1:], spacing)
        prepared = torch.empty(len(image), *shape, dtype=torch.float16)
        for values, scaling, result in zip(image, self.intensity, prepared, strict=True):
            channel = _scaled(values, scaling)
            same = list(channel.shape) == shape
            result.copy_(channel if same else F.interpolate(channel[None, None], shape, mode="trilinear")[0, 0])
        return prepared

    def class_numbers(self, labels: np.ndarray) -> Tensor:
        """From int16 values to uint8."""
        table = np.full(2**16, UNLABELLED, np.uint8)
        table[self.label_values] = range(len(self.label_values))
        return torch.from_numpy(table[labels])

    def values_of(self, classes: Tensor) -> np.ndarray:
        """The way back."""
        return np.array(self.label_values, np.uint8 if max(self.label_values) < 256 else np.int16)[classes.numpy()]


def _scaled(values: np.ndarray, scaling: Mapping[str, Any]) -> Tensor:
    """In place. NaN, Inf and, for "nonzero", 0 stand for no measurement and become 0."""
    channel, measured = torch.from_numpy(values), np.isfinite(values)
    if scaling["method"] == "nonzero":
        measured &= values != 0
    if scaling["method"] == "ct":
        channel.clamp_(scaling["low"], scaling["high"])
        mean, std = scaling["mean"], scaling["std"]
    elif measured.any():
        kept = channel if measured.all() else torch.from_numpy(values[measured])
        std, mean = map(float, torch.std_mean(kept, correction=0))
    else:
        mean, std = 0.0, 1.0
    return channel.sub_(mean).div_(std or 1.0).masked_fill_(torch.from_numpy(~measured), 0)
