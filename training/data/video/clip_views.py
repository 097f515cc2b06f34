"""How a video becomes a model's input. A view is one clip in time under one square crop, for all its frames."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torchvision.transforms.v2.functional import resized_crop, rgb_to_grayscale

from ....errors import InputError
from .clip_config import check_views

Square = tuple[int, int, int]  # top, left, side


class Video(Protocol):
    def pick(self, frames: int, stride: int, position: float) -> list[int]:
        """The frame numbers of the clip at `position`, from 0 for the first clip to 1 for the last."""

    def frames(self, indices: Sequence[int]) -> Iterator[Tensor]:
        """The frames of rising `indices`, as uint8 RGB of one size."""


@dataclass(frozen=True)
class ViewReader:
    """Views stay 8-bit until `normalise`, so that the workers send a quarter of the bytes."""

    preprocessing: dict[str, Any]

    def __post_init__(self) -> None:
        if (channels := self.preprocessing["input_size"][0]) not in (1, 3):
            raise InputError(f"in_chans must be 1 (grey) or 3 (RGB) to read videos, got {channels}")

    def random_view(
        self, video: Video, min_crop_area: float, flip_probability: float, max_crop_area: float = 1.0
    ) -> Tensor:
        """(channels, frames, height, width), at the training size."""

        def square(height: int, width: int) -> list[Square]:
            side = max(1, round(min(height, width) * random.uniform(min_crop_area, max_crop_area) ** 0.5))
            return [(random.randint(0, height - side), random.randint(0, width - side), side)]

        view = self._read(video, [random.random()], square, self.preprocessing["training_size"])[0]
        return view.flip(-1) if random.random() < flip_probability else view

    def even_views(self, video: Video, clips: int, crops: int) -> Tensor:
        """(clips x crops, channels, frames, height, width): the largest squares, spread along the longer side."""
        check_views(clips, crops)

        def squares(height: int, width: int) -> list[Square]:
            side = min(height, width)
            return [(round((height - side) * at), round((width - side) * at), side) for at in _spread(crops)]

        return self._read(video, _spread(clips), squares, self.preprocessing["input_size"][-1])

    def middle_view(self, video: Video) -> Tensor:
        return self.even_views(video, 1, 1)[0]

    def _read(
        self, video: Video, positions: list[float], choose_squares: Callable[[int, int], list[Square]], size: int
    ) -> Tensor:
        channels, length, _, _ = self.preprocessing["input_size"]
        clips = [video.pick(length, self.preprocessing["frame_stride"], position) for position in positions]
        wanted = sorted({index for clip in clips for index in clip})
        squares: list[Square] = []
        small = {}  # each frame shrinks as it arrives: the clips of a 4K video would fill gigabytes
        for index, frame in zip(wanted, video.frames(wanted), strict=True):
            squares = squares or choose_squares(*frame.shape[1:])
            frame = rgb_to_grayscale(frame) if channels == 1 else frame
            small[index] = torch.stack([resized_crop(frame, *at, side, side, [size, size]) for *at, side in squares])
        return torch.cat([torch.stack([small[index] for index in clip], 2) for clip in clips])


def _spread(count: int) -> list[float]:
    return [index / (count - 1) for index in range(count)] if count > 1 else [0.5]


def normalise(views: Tensor, preprocessing: dict[str, Any]) -> Tensor:
    """From 8-bit (batch, channels, ...) to float32. Plain numbers, unlike tensors, need no copy to the device."""
    views = views.float()
    for channel, mean, deviation in zip(views.unbind(1), preprocessing["mean"], preprocessing["std"], strict=True):
        channel.sub_(255 * mean).div_(255 * deviation)
    return views


def average_views(
    classify: Callable[[Tensor], Tensor], videos: Tensor, preprocessing: dict[str, Any], batch_size: int
) -> Tensor:
    """Logits whose softmax is the mean of the views' probabilities. `videos` is a stack of `even_views`."""
    logits = torch.cat([classify(normalise(views, preprocessing)) for views in videos.flatten(0, 1).split(batch_size)])
    return logits.float().log_softmax(1).unflatten(0, videos.shape[:2]).logsumexp(1)
