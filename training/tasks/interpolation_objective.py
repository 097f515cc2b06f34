"""What an interpolator's training step computes: its samples, on the device, and their loss."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...models.interpolation.aligning import AligningInterpolator
from ..data.interpolation.generated_motion import RandomTensors, generate
from ..data.interpolation.hard_cases import add_overlays, add_shake, add_thin_objects

ROUNDING_ERROR = 1 / 12 / 255**2  # the mean square of rounding to 8 bits: 58.9 dB
_ONE_LEVEL = 1 / 255**2  # squared


def error_loss(made: Tensor, truth: Tensor) -> Tensor:
    """The absolute error keeps detail. The root of each sample's squared error follows PSNR."""
    error = made.float() - truth
    return error.abs().mean() + (error.square().mean((1, 2, 3)) + ROUNDING_ERROR).sqrt().mean()


def psnr_loss(made: Tensor, truth: Tensor) -> Tensor:
    """A decibel counts the same in each sample, so those that cannot be predicted do not outweigh the others.

    The factor gives it about the gradient of `error_loss` at 34 dB.
    """
    return 0.02 * ((made.float() - truth).square().mean((1, 2, 3)) / _ONE_LEVEL).log1p().mean()


PIXEL_LOSSES = {"error": error_loss, "psnr": psnr_loss}


class Objective(nn.Module):
    """The loss on crops of footage and on generated samples, whose known motion supervises the estimated one."""

    def __init__(
        self,
        model: nn.Module,
        textures: Tensor,
        extra_generated: int,
        hard_cases: float = 0.0,
        overlays: Tensor | None = None,
        pixel_loss: Callable[[Tensor, Tensor], Tensor] = error_loss,
        motion_weight: float = 0.04,
    ) -> None:
        super().__init__()
        self.model, self.textures, self.extra_generated = model, textures, extra_generated
        self.hard_cases, self.overlays = hard_cases, overlays
        self.pixel_loss, self.motion_weight = pixel_loss, motion_weight

    def forward(self, batch: Tensor) -> Tensor:
        """Each sample holds one triplet, or none if it is to be generated."""
        footage = batch.flatten(0, 1)
        generated = len(batch) - len(footage) + self.extra_generated
        frames, time = footage / 255, torch.full((len(footage),), 0.5, device=footage.device)
        any_time = isinstance(self.model, AligningInterpolator)
        rng, hard = RandomTensors(frames.device), self.hard_cases
        with torch.autocast(footage.device.type, enabled=False):
            if hard and len(footage):
                frames = add_shake(frames, min(2 * hard, 1), rng)
            if generated:
                made = generate(
                    self.textures,
                    generated,
                    frames.shape[-1],
                    rng,
                    midpoints=not any_time,
                    large_steps=hard / 2,
                    cartoons=hard,
                    line_art=count_line_art(len(self.textures), hard),
                )
                made = add_thin_objects(made, hard, rng) if hard else made
                frames, time = torch.cat((made.frames, frames)), torch.cat((made.time, time))
            if self.overlays is not None:
                frames = add_overlays(frames, self.overlays, hard, rng)
        return self.loss(frames, time, made.motion if generated else None)

    def loss(self, frames: Tensor, time: Tensor, motion: Tensor | None) -> Tensor:
        """`motion` is that of the first samples."""
        first, middle, second = frames.unbind(1)
        if not isinstance(self.model, AligningInterpolator):
            return self.pixel_loss(self.model(first, second), middle)
        estimate = self.model.estimate(first, second, time)
        loss = self.pixel_loss(estimate.frame, middle)
        return loss if motion is None else loss + self.motion_weight * _motion_loss(estimate.motions, motion)

    def compile(self, *arguments: Any, **options: Any) -> None:
        """All but the generator, whose complex numbers the compiler has no code for."""
        self.loss = torch.compile(self.loss, *arguments, **options)  # type: ignore[method-assign]


def count_line_art(textures: int, hard_cases: float) -> int:
    return round(textures * hard_cases / 2)


def _motion_loss(motions: list[Tensor], truth: Tensor) -> Tensor:
    """The logarithm limits the weight of large errors, such as motion beyond any scale's search range."""
    losses = []
    for motion in motions:
        truth = F.avg_pool2d(truth, 2) / 2
        error = motion[: len(truth), :, : truth.shape[2], : truth.shape[3]] - truth
        losses.append((error.square().sum(1) + 1e-4).sqrt().log1p().mean())
    return torch.stack(losses).sum()
