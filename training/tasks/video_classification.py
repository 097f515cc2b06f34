"""Classification of videos: one random view of each to train, and the average of several to score."""

import logging
import re
from functools import partial
from typing import Any, ClassVar

from torch import Tensor, nn

from ...errors import InputError
from ...models import Checkpoint
from ...models.video.clips import clip_preprocessing
from ..config.schema import TrainConfig
from ..data.labelled import LabelledImages, Splits
from ..data.problems import first_few
from ..data.video.clip_config import ClipDataConfig
from ..data.video.clip_views import ViewReader, average_views, normalise
from ..data.video.clips import GENERATED, VideoViews, read_video_splits
from ..engine.loaders import Batch, Samples
from .classification import Classification
from .task import Setup

logger = logging.getLogger(__name__)

_HANDED = re.compile(r"(?<![a-z])(left|right)(wards?)?(?![a-z])|clockwise", re.IGNORECASE)
_CAMEL_CASE_GAP = re.compile(r"(?<=[a-z])(?=[A-Z])")


class VideoClassification(Classification):
    name = "video_classification"
    data_config = ClipDataConfig
    scoring_defaults: ClassVar[dict[str, Any]] = {"image_size": None, "frames": None, "frame_stride": None}
    for_clips = True

    @classmethod
    def set_up_training(cls, config: TrainConfig, checkpoint: Checkpoint | None) -> Setup:
        setup = super().set_up_training(config, checkpoint)
        _check_flips(config, setup.description.class_names)
        return setup

    @staticmethod
    def _read_splits(data: Any, class_names: list[str] | None, for_training: bool) -> Splits:
        return read_video_splits(data, class_names, for_training)

    @staticmethod
    def _preprocessing(model: nn.Module, data: Any, in_chans: int | None) -> dict[str, Any]:
        own = clip_preprocessing(model, in_chans)
        channels, frames, size, _ = own["input_size"]
        return own | {
            "input_size": [channels, data.frames or frames, data.image_size or size, data.image_size or size],
            "frame_stride": data.frame_stride or own["frame_stride"],
            "training_size": data.image_size or own["training_size"],
        }

    @staticmethod
    def _training_samples(source: LabelledImages, preprocessing: dict[str, Any], data: Any, augment: bool) -> Samples:
        reader = ViewReader(preprocessing)
        areas = {"min_crop_area": data.min_crop_area, "max_crop_area": data.max_crop_area}
        at_random = partial(reader.random_view, flip_probability=data.flip_probability, **areas)
        return VideoViews(source, at_random if augment else reader.middle_view, data.shuffle_frames)

    @staticmethod
    def _validation_samples(source: LabelledImages, preprocessing: dict[str, Any], data: Any) -> Samples:
        read = partial(ViewReader(preprocessing).even_views, clips=data.clips, crops=data.crops)
        return VideoViews(source, read, data.shuffle_frames)

    def compute_loss(self, batch: Batch) -> Tensor:
        clips, labels = batch
        return super().compute_loss((normalise(clips, self.description.preprocessing), labels))

    def training_input(self, batch: Batch) -> Tensor:
        return self.in_layout(normalise(batch[0], self.description.preprocessing))

    def _validation_logits(self, videos: Tensor) -> Tensor:
        return average_views(self._logits, videos, self.description.preprocessing, self.loaders.config.batch_size)


def _check_flips(config: TrainConfig, class_names: list[str]) -> None:
    """A mirror turns "moves left" into "moves right". Only generated clips are refused; others get a warning."""
    handed = [name for name in class_names if _HANDED.search(_CAMEL_CASE_GAP.sub(" ", name))]
    for group, settings in (("data", config.data), ("augmentation", config.augmentation)):
        if handed and settings and settings.flip_probability:
            problem = f"a flip changes the class of a clip where left and right matter, as in {first_few(handed)}"
            if config.data.name == GENERATED:
                raise InputError(f"{group}.flip_probability must be 0: {problem}")
            logger.warning("%s; consider %s.flip_probability=0", problem, group)
