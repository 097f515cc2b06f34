"""The classification task: cross-entropy to train, top-1 accuracy to score."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from timm.data import ImageNetInfo, infer_imagenet_subset
from timm.layers import to_2tuple
from torch import Tensor, nn

from ...errors import DivergenceError, InputError
from ...models import Checkpoint, Description
from ...models.checkpoints.records import imagenet_class_names, size_arguments
from ...models.image.classifier import classifier_heads
from ...models.video.clips import CLIP_FORMATS, takes_clips
from ...ops.layout import memory_format
from ..config.schema import EvalConfig, LoaderConfig, TrainConfig
from ..data.config import DataConfig
from ..data.image.images import PreprocessedImages, read_splits
from ..data.image.preprocessing import Preprocess, resolve_preprocessing
from ..data.labelled import LabelledImages, Splits
from ..engine.loaders import Batch, Samples
from ..engine.run_folder import RunFolder
from ..engine.speed import FastLoss, suits_graph, uses_channels_last, uses_graph
from .augmentation import BatchAugmentation
from .class_report import report_classes
from .task import Setup, Task, build_model

logger = logging.getLogger(__name__)

_TOO_SMALL = ("Calculated padded input size", "Given input size")  # how PyTorch's errors for too small an input begin
_ONE_VALUE = "Expected more than 1 "  # and that of a norm over a single value


class Objective(nn.Module):
    def __init__(self, model: nn.Module, label_smoothing: float) -> None:
        super().__init__()
        self.model, self.label_smoothing = model, label_smoothing

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.model(images), labels, label_smoothing=self.label_smoothing)


class Classification(Task):
    """Of images. A subclass for other samples replaces `data_config` and the static methods."""

    name = "classification"
    monitor = "top1"
    data_config: ClassVar[type[LoaderConfig]] = DataConfig
    scoring_defaults: ClassVar[dict[str, Any]] = {"image_size": None, "crop_pct": None}  # the model's own
    for_clips: ClassVar[bool] = False

    @staticmethod
    def _read_splits(data: Any, class_names: list[str] | None, for_training: bool) -> Splits:
        return read_splits(data, class_names, for_training)

    @staticmethod
    def _preprocessing(model: nn.Module, data: Any, in_chans: int | None) -> dict[str, Any]:
        return resolve_preprocessing(model, data, in_chans)

    @staticmethod
    def _training_samples(source: LabelledImages, preprocessing: dict[str, Any], data: Any, augment: bool) -> Samples:
        return PreprocessedImages(source, Preprocess(preprocessing, augment=data if augment else None))

    @staticmethod
    def _validation_samples(source: LabelledImages, preprocessing: dict[str, Any], data: Any) -> Samples:
        return PreprocessedImages(source, Preprocess(preprocessing))

    @classmethod
    def set_up_training(cls, config: TrainConfig, checkpoint: Checkpoint | None) -> Setup:
        cls._check_model(config.model.name)
        splits = cls._read_splits(config.data, None, True)
        model, arguments = _build(config, checkpoint, num_classes=len(splits.class_names))
        if checkpoint and checkpoint.description:
            splits = splits.spelt_as(checkpoint.description.class_names)
            _follow_class_names(model, checkpoint, splits.class_names)
        description = cls._describe(config, model, arguments, splits.class_names)
        # Preloading would repeat one random crop of each image for the whole run.
        augment = not (config.augmentation and config.augmentation.preload)
        return Setup(
            model,
            description,
            validation=cls._validation_samples(splits.validation, description.preprocessing, config.data),
            train=cls._training_samples(splits.train, description.preprocessing, config.data, augment),
            unreadable=splits.unreadable,
        )

    @classmethod
    def set_up_scoring(cls, config: EvalConfig, checkpoint: Checkpoint | None) -> Setup:
        cls._check_model(config.model.name)
        model, arguments = _build(config, checkpoint)
        saved = checkpoint.description.class_names if checkpoint and checkpoint.description else None
        if saved == imagenet_class_names(model):  # an exported timm file, whose classes the data names by synset
            saved = None
        splits = cls._read_splits(config.data, saved, False)
        if saved and splits.class_names != saved:
            raise InputError(f"the model has the classes {saved}, but data={config.data.name} has {splits.class_names}")
        names = saved or _name_outputs(model, splits.class_names, config)
        description = cls._describe(config, model, arguments, names)
        outputs = {name: output for output, name in enumerate(names)}
        images = _Renumbered(splits.validation, [outputs[name] for name in splits.class_names])
        validation = cls._validation_samples(images, description.preprocessing, config.data)
        return Setup(model, description, validation, unreadable=splits.unreadable)

    @classmethod
    def _check_model(cls, name: str) -> None:
        if takes_clips(name) and not cls.for_clips:
            raise InputError(f"{name} takes clips, not images; use it with model=x3d, model=csn or model=replknet3d")
        if cls.for_clips and not takes_clips(name):
            raise InputError(f"{name} is not a video model; those are {', '.join(CLIP_FORMATS)}")

    @classmethod
    def _describe(
        cls, config: TrainConfig | EvalConfig, model: nn.Module, arguments: dict[str, Any], class_names: list[str]
    ) -> Description:
        preprocessing = cls._preprocessing(model, config.data, arguments.get("in_chans"))
        return Description(cls.name, config.model.name, arguments, class_names, preprocessing, config.data.recorded())

    def __init__(self, model: nn.Module, description: Description, config: TrainConfig | None = None) -> None:
        super().__init__(model, description, config)
        self.augment: BatchAugmentation | None = None
        if config and config.augmentation:
            means, deviations = description.preprocessing["mean"], description.preprocessing["std"]
            black = [-mean / deviation for mean, deviation in zip(means, deviations, strict=True)]
            self.augment = BatchAugmentation(config.augmentation, len(description.class_names), black)

    def on_train_start(self) -> None:
        assert self.config is not None
        config, precision = self.config, str(self.trainer.precision)
        self.channels_last = uses_channels_last(config, self.model, self.device, precision)
        graph = uses_graph(config, self.device, by_default=suits_graph(config, self.model))
        objective = Objective(self.model, config.optimizer.label_smoothing)
        self.fast_loss = FastLoss(objective, config.data.batch_size, graph, config.trainer.compile)

    def compute_loss(self, batch: Batch) -> Tensor:
        assert self.fast_loss is not None
        images, labels = self.augment(*batch) if self.augment else batch
        try:
            with self._explaining_sizes(images):
                return self.fast_loss(self._in_layout(images), labels)
        except ValueError as error:
            if len(images) == 1 and str(error).startswith(_ONE_VALUE):
                raise InputError(f"data.batch_size=1 is too small for this model and image size: {error}") from error
            raise

    def score_batch(self, batch: Batch) -> dict[str, Tensor]:
        images, labels = batch
        logits = self._validation_logits(images)
        # An epoch's last update can ruin the weights without any training loss showing it.
        if not logits.isfinite().all():
            raise DivergenceError("the model's outputs on the validation data hold NaN or Inf: it has diverged")
        best_five = logits.topk(min(5, logits.shape[1])).indices
        return {"label": labels, "predicted": logits.argmax(1), "top5": (best_five == labels[:, None]).any(1)}

    def summarise(self, values: dict[str, Tensor]) -> dict[str, float]:
        return super().summarise({"top1": values["predicted"] == values["label"], "top5": values["top5"]})

    def report_details(self, folder: RunFolder | None) -> None:
        labels, predicted = (self.sample_values[name].tolist() for name in ("label", "predicted"))
        report_classes(self.description.class_names, labels, predicted, folder)

    def _validation_logits(self, samples: Tensor) -> Tensor:
        return self._logits(samples)

    def _logits(self, images: Tensor) -> Tensor:
        with self._explaining_sizes(images):
            return self.model(self._in_layout(images))

    def _in_layout(self, images: Tensor) -> Tensor:
        return images.to(memory_format=memory_format(images.ndim, True)) if self.channels_last else images

    @contextmanager
    def _explaining_sizes(self, images: Tensor) -> Iterator[None]:
        try:
            yield
        except (AssertionError, RuntimeError) as error:  # timm's models of one fixed size refuse another by `assert`
            if isinstance(error, RuntimeError) and not str(error).startswith(_TOO_SMALL):
                raise
            raise InputError(
                f"{self.description.model_name} refuses images of data.image_size={images.shape[-1]} "
                f"(null takes the model's own size): {error}"
            ) from error


@dataclass(frozen=True)
class _Renumbered:
    """Images under the model's class numbers in place of the data's."""

    images: LabelledImages
    outputs: list[int]

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        image, label = self.images[index]
        return image, self.outputs[label]


def _build(
    config: TrainConfig | EvalConfig, checkpoint: Checkpoint | None, **from_data: Any
) -> tuple[nn.Module, dict[str, Any]]:
    """Our own checkpoints record the size that their model was built for."""
    if checkpoint and checkpoint.description:
        return build_model(config.model, checkpoint, **from_data)
    if "img_size" not in config.model.arguments:
        from_data |= size_arguments(config.model.name, config.data.image_size)
    model, arguments = build_model(config.model, checkpoint, **from_data)
    if size := arguments.get("img_size"):  # timm leaves the size of the weights in the record
        record: Any = model.pretrained_cfg
        record["input_size"] = (record["input_size"][0], *to_2tuple(size))
    return model, arguments


def _follow_class_names(model: Any, checkpoint: Checkpoint, names: list[str]) -> None:
    """With as many classes as before, the classifier was loaded row by row, though the names may differ."""
    rows = {name: row for row, name in enumerate(checkpoint.require_description().class_names)}
    if len(rows) != len(names) or list(rows) == names:
        return
    kept = {row: rows[name] for row, name in enumerate(names) if name in rows}
    with torch.no_grad():
        for head in classifier_heads(model):
            layer: Any = [part for part in head.modules() if hasattr(part, "reset_parameters")][-1]
            loaded = [parameter.clone() for parameter in layer.parameters()]
            layer.reset_parameters()
            for parameter, before in zip(layer.parameters(), loaded, strict=True):
                parameter[list(kept)] = before[list(kept.values())]
    logger.warning(
        "%s: its classes are not the data's; the classifier keeps %d of %d by name, and starts any others at random",
        *(checkpoint.path, len(kept), len(names)),
    )


def _name_outputs(model: Any, found: list[str], config: EvalConfig) -> list[str]:
    """Names for the outputs of weights that are not ours, among which are the classes `found` in the data."""
    count, subset = model.num_classes, infer_imagenet_subset(model)
    candidates = [
        model.pretrained_cfg.get("label_names"),
        ImageNetInfo(subset).label_names() if subset else None,
        [str(index) for index in range(count)],
        found,  # in the order in which timm numbers class folders
    ]
    for names in candidates:
        if names and len(names) == count and set(found) <= set(names):
            return list(names)
    raise InputError(
        f"{config.model.name} has {count} outputs, but data={config.data.name} has {len(found)} classes; to score "
        "some of the model's classes, name them by output number, or by ImageNet synset as in n01440764"
    )
