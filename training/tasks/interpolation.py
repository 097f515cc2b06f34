"""The interpolation task: predict the frame between two others, scored by PSNR and SSIM."""

from random import Random
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchmetrics.functional.image import structural_similarity_index_measure

from ...errors import InputError
from ...models import Checkpoint, Description
from ...models.interpolation.interpolators import INTERPOLATORS, is_interpolator
from ..config.schema import EvalConfig, TrainConfig
from ..data.interpolation.config import InterpolationData
from ..data.interpolation.drawings import draw_line_art, draw_overlays
from ..data.interpolation.generated_motion import RandomTensors
from ..data.interpolation.samples import TrainingCrops, read_data
from ..data.interpolation.textures import make_textures, texture_side
from ..data.splitting import Purpose
from ..engine.loaders import Batch
from ..engine.speed import FastLoss, uses_graph
from .interpolation_objective import PIXEL_LOSSES, ROUNDING_ERROR, Objective, count_line_art, error_loss
from .task import Setup, Task, build_model

_TEXTURES = {"cuda": 1024, "other": 128}  # made anew for each epoch
_TEXTURE_PIXELS = 2**27  # in all, since each takes some tens of bytes while it is drawn
_SSIM_WINDOW = 11


def frame_scores(made: Tensor, truth: Tensor) -> dict[str, Tensor]:
    """Of each frame, after rounding to 8 bits. PSNR has a ceiling, so that one perfect frame leaves the mean finite."""
    made = made.clamp(0, 1).mul(255).round() / 255
    error = (made - truth).float().square().mean((1, 2, 3))
    bottom, right = (max(0, _SSIM_WINDOW - size) for size in truth.shape[2:])
    made, truth = (F.pad(frame, (0, right, 0, bottom), mode="replicate") for frame in (made, truth))
    ssim: Any = structural_similarity_index_measure(made, truth, data_range=1.0, reduction="none")
    return {"psnr": -10 * error.clamp(min=ROUNDING_ERROR).log10(), "ssim": ssim.view(-1)}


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
            line_art = count_line_art(count, hard)
            textures[count - line_art :] = draw_line_art(line_art, side, random)
            # In place, since a graph holds their address.
            self._textures = self._textures.copy_(textures) if len(self._textures) else textures

    def compute_loss(self, batch: Batch) -> Tensor:
        assert self.config is not None
        if self.fast_loss is None:  # not before the first epoch has made its textures
            data, recipe = self.config.data, self.config.optimizer
            objective = Objective(
                self.model,
                self._textures,
                data.extra_generated,
                data.hard_cases,
                self._overlays,
                PIXEL_LOSSES[recipe.pixel_loss],
                recipe.motion_weight,
            )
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
            losses = [error_loss(*pair) for pair in zip(made.split(1), middle.split(1), strict=True)]
            return frame_scores(made, middle) | {"loss": torch.stack(losses)}
