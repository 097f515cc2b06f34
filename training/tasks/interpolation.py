"""The interpolation task: predict the frame between two others, scored by PSNR and SSIM."""

from random import Random
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchmetrics.functional.image import structural_similarity_index_measure

from ...errors import InputError
from ...models import Checkpoint, Description
from ...models.interpolation.aligning import AligningInterpolator
from ...models.interpolation.interpolators import INTERPOLATORS, is_interpolator
from ..config.schema import EvalConfig, TrainConfig
from ..data.interpolation.config import InterpolationData
from ..data.interpolation.drawings import draw_line_art, draw_overlays
from ..data.interpolation.generated_motion import RandomTensors, generate
from ..data.interpolation.hard_cases import add_overlays, add_thin_objects
from ..data.interpolation.samples import TrainingCrops, read_data
from ..data.interpolation.textures import make_textures, texture_side
from ..data.splitting import Purpose
from ..engine.loaders import Batch
from ..engine.speed import FastLoss, uses_graph
from .task import Setup, Task, build_model

_TEXTURES = {"cuda": 1024, "other": 128}  # made anew for each epoch
_TEXTURE_PIXELS = 2**27  # in all, since each takes some tens of bytes while it is drawn
_MOTION_WEIGHT = 0.04
_ROUNDING_ERROR = 1 / 12 / 255**2  # the mean square of rounding to 8 bits: 58.9 dB
_SSIM_WINDOW = 11


def frame_scores(made: Tensor, truth: Tensor) -> dict[str, Tensor]:
    """Of each frame, after rounding to 8 bits. PSNR has a ceiling, so that one perfect frame leaves the mean finite."""
    made = made.clamp(0, 1).mul(255).round() / 255
    error = (made - truth).float().square().mean((1, 2, 3))
    bottom, right = (max(0, _SSIM_WINDOW - size) for size in truth.shape[2:])
    made, truth = (F.pad(frame, (0, right, 0, bottom), mode="replicate") for frame in (made, truth))
    ssim: Any = structural_similarity_index_measure(made, truth, data_range=1.0, reduction="none")
    return {"psnr": -10 * error.clamp(min=_ROUNDING_ERROR).log10(), "ssim": ssim.view(-1)}


class Objective(nn.Module):
    """The loss on crops of footage and on generated samples, whose known motion supervises the estimated one."""

    def __init__(
        self,
        model: nn.Module,
        textures: Tensor,
        extra_generated: int,
        hard_cases: float = 0.0,
        overlays: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.model, self.textures, self.extra_generated = model, textures, extra_generated
        self.hard_cases, self.overlays = hard_cases, overlays

    def forward(self, batch: Tensor) -> Tensor:
        """Each sample holds one triplet, or none if it is to be generated."""
        footage = batch.flatten(0, 1)
        generated = len(batch) - len(footage) + self.extra_generated
        frames, time = footage / 255, torch.full((len(footage),), 0.5, device=footage.device)
        any_time = isinstance(self.model, AligningInterpolator)
        rng, hard = RandomTensors(frames.device), self.hard_cases
        with torch.autocast(footage.device.type, enabled=False):
            if generated:
                made = generate(
                    self.textures,
                    generated,
                    frames.shape[-1],
                    rng,
                    midpoints=not any_time,
                    large_steps=hard / 2,
                    cartoons=hard,
                    line_art=_line_art(len(self.textures), hard),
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
            return _pixel_loss(self.model(first, second), middle)
        estimate = self.model.estimate(first, second, time)
        loss = _pixel_loss(estimate.frame, middle)
        return loss if motion is None else loss + _MOTION_WEIGHT * _motion_loss(estimate.motions, motion)

    def compile(self, *arguments: Any, **options: Any) -> None:
        """All but the generator, whose complex numbers the compiler has no code for."""
        self.loss = torch.compile(self.loss, *arguments, **options)  # type: ignore[method-assign]


def _line_art(textures: int, hard_cases: float) -> int:
    return round(textures * hard_cases / 2)


def _pixel_loss(made: Tensor, truth: Tensor) -> Tensor:
    """The absolute error keeps detail. The root of each sample's squared error follows PSNR."""
    error = made.float() - truth
    return error.abs().mean() + (error.square().mean((1, 2, 3)) + _ROUNDING_ERROR).sqrt().mean()


def _motion_loss(motions: list[Tensor], truth: Tensor) -> Tensor:
    """The logarithm limits the weight of large errors, such as motion beyond any scale's search range."""
    losses = []
    for motion in motions:
        truth = F.avg_pool2d(truth, 2) / 2
        error = motion[: len(truth), :, : truth.shape[2], : truth.shape[3]] - truth
        losses.append((error.square().sum(1) + 1e-4).sqrt().log1p().mean())
    return torch.stack(losses).sum()


class Interpolation(Task):
    name = "interpolation"
    monitor = "psnr"
    score_names = ("psnr", "ssim", "loss")
    data_config = InterpolationData

    @classmethod
    def set_up_training(cls, config: TrainConfig, checkpoint: Checkpoint | None) -> Setup:
        if config.augmentation:
            raise InputError("the augmentation settings are for classifiers; an interpolator's data has its own")
        return cls._set_up(config, checkpoint, "train")

    @classmethod
    def set_up_scoring(cls, config: EvalConfig, checkpoint: Checkpoint | None) -> Setup:
        trained_on = checkpoint.description.data if checkpoint and checkpoint.description else {}
        return cls._set_up(config, checkpoint, "validate" if trained_on.get("root") == config.data.root else "score")

    @classmethod
    def _set_up(cls, config: TrainConfig | EvalConfig, checkpoint: Checkpoint | None, purpose: Purpose) -> Setup:
        name = config.model.name
        if not is_interpolator(name):
            raise InputError(f"model.name={name} is no frame interpolator; choose from {', '.join(INTERPOLATORS)}")
        model, arguments = build_model(config.model, checkpoint)
        description = Description(cls.name, name, arguments, [], {}, config.data.recorded())
        return Setup(model, description, **read_data(config.data, purpose))

    def __init__(self, model: nn.Module, description: Description, config: TrainConfig | None = None) -> None:
        super().__init__(model, description, config)
        self._textures = torch.empty(0)
        self._overlays: Tensor | None = None

    def on_train_epoch_start(self) -> None:
        crops = self.loaders.train_set
        assert self.config is not None and isinstance(crops, TrainingCrops)
        seed = hash((self.config.seed, self.loaders.epoch, self.global_rank)) % 2**32
        hard, random = self.config.data.hard_cases, Random(seed)
        side = texture_side(crops.size)
        count = min(_TEXTURES.get(self.device.type, _TEXTURES["other"]), _TEXTURE_PIXELS // side**2)
        if hard:
            overlays = draw_overlays(count // 8, crops.size, random).to(self.device)
            self._overlays = overlays if self._overlays is None else self._overlays.copy_(overlays)
        if crops.triplets is None or self.config.data.extra_generated:
            rng = RandomTensors(self.device, torch.Generator(self.device).manual_seed(seed))
            textures = make_textures(crops.images, count, side, rng)
            line_art = _line_art(count, hard)
            textures[count - line_art :] = draw_line_art(line_art, side, random)
            # In place, since a graph holds their address.
            self._textures = self._textures.copy_(textures) if len(self._textures) else textures

    def compute_loss(self, batch: Batch) -> Tensor:
        assert self.config is not None
        if self.fast_loss is None:  # not before the first epoch has made its textures
            data = self.config.data
            objective = Objective(self.model, self._textures, data.extra_generated, data.hard_cases, self._overlays)
            graph = uses_graph(self.config, self.device, by_default=True)
            self.fast_loss = FastLoss(objective, self.config.data.batch_size, graph, self.config.trainer.compile)
        return self.fast_loss(batch)

    def on_train_end(self) -> None:
        super().on_train_end()
        self._textures, self._overlays = torch.empty(0), None

    def score_batch(self, batch: Batch) -> dict[str, Tensor]:
        with torch.autocast(self.device.type, enabled=False):  # bf16 filters would cost decibels
            first, middle, second = (batch / 255).unbind(1)
            made = self.model(first.to(self.dtype), second.to(self.dtype)).float()
            losses = [_pixel_loss(*pair) for pair in zip(made.split(1), middle.split(1), strict=True)]
            return frame_scores(made, middle) | {"loss": torch.stack(losses)}
