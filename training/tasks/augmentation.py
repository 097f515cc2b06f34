"""Augments whole batches of images or clips on their device, in a few operations whatever the batch size."""

import torch
from torch import Tensor, nn
from torchvision import tv_tensors
from torchvision.transforms import v2

from ..config.schema import AugmentationConfig

_ERASED_SIDE = (0.15, 0.6)  # the least and the most of each side that the erased rectangle spans


class BatchAugmentation(nn.Module):
    """Takes normalised samples whose second axis is the channels and whose last two are height and width.

    Args:
        black: Each channel's normalised value of black, which fills the border that a shift uncovers.
    """

    black: Tensor

    def __init__(self, config: AugmentationConfig, classes: int, black: list[float]) -> None:
        super().__init__()
        self.config = config
        self.register_buffer("black", torch.tensor(black), persistent=False)
        # torchvision's, since timm's Mixup needs even batches and cuts the wrong axes of clips.
        kinds = ((v2.MixUp, config.mixup), (v2.CutMix, config.cutmix))
        mixers = [kind(alpha=alpha, num_classes=classes) for kind, alpha in kinds if alpha > 0]
        self.mix = v2.RandomChoice(mixers) if mixers else None

    def forward(self, samples: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Mixing turns the labels into probabilities. It does not smooth them."""
        if self.config.flip_probability:
            samples = torch.where(_uniform(samples) < self.config.flip_probability, samples.flip(-1), samples)
        if chance := self.config.vertical_flip_probability:
            samples = torch.where(_uniform(samples) < chance, samples.flip(-2), samples)
        if self.config.shift:
            samples = self._shift(self._shift(samples, -2), -1)
        if self.config.erase_probability:
            erased = (_uniform(samples) < self.config.erase_probability) & _span(samples, -2) & _span(samples, -1)
            samples = torch.where(erased, torch.randn_like(samples), samples)
        if self.mix is not None:
            samples, labels = self.mix(tv_tensors.Video(samples) if samples.ndim == 5 else samples, labels)
            samples = samples.as_subclass(Tensor)
        return samples, labels

    def _shift(self, samples: Tensor, axis: int) -> Tensor:
        reach = self.config.shift
        wanted = _positions(samples, axis) + torch.randint(-reach, reach + 1, _each(samples), device=samples.device)
        nearest = wanted.clamp(0, samples.shape[axis] - 1)
        black = self.black.view(-1, *[1] * (samples.ndim - 2)).to(samples.dtype)
        return torch.where(wanted == nearest, samples.gather(axis, nearest.expand_as(samples)), black)


def _each(samples: Tensor) -> list[int]:
    """The shape of one value per sample."""
    return [len(samples), *[1] * (samples.ndim - 1)]


def _uniform(samples: Tensor, low: float = 0.0, high: float = 1.0) -> Tensor:
    return torch.empty(_each(samples), device=samples.device).uniform_(low, high)


def _positions(samples: Tensor, axis: int) -> Tensor:
    return torch.arange(samples.shape[axis], device=samples.device).view(-1, *[1] * (-1 - axis))


def _span(samples: Tensor, axis: int) -> Tensor:
    """For each sample, a mask of one random stretch of the axis."""
    size = samples.shape[axis]
    length = _uniform(samples, *(size * fraction for fraction in _ERASED_SIDE))
    offset = _positions(samples, axis) - _uniform(samples) * (size - length)
    return (offset >= -0.5) & (offset + 0.5 < length)
