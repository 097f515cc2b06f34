"""The classification task: cross-entropy to train, top-1 accuracy to score."""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import fmean
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from timm.data import ImageNetInfo, infer_imagenet_subset
from timm.layers import to_2tuple
from torch import Tensor, nn

from ...errors import DivergenceError, InputError
from ...models import Checkpoint, Description
from ...models.checkpoints.records import image_preprocessing, imagenet_class_names, size_arguments
from ...models.deploy.outputs import auxiliary_outputs, main_output
from ...models.image.classifier import classifier_heads
from ...models.video.clips import CLIP_FORMATS, takes_clips
from ..config.schema import EvalConfig, LoaderConfig, TrainConfig
from ..data.balancing import class_weights, read_labels, sampling_weights
from ..data.config import DataConfig
from ..data.image.images import preprocessed, read_splits
from ..data.image.preprocessing import resolve_preprocessing
from ..data.labelled import LabelledImages, Splits, sample_name
from ..engine.loaders import Batch, Samples
from ..engine.run_folder import RunFolder
from .augmentation import BatchAugmentation
from .class_report import class_figures, report_classes, write_predictions
from .task import Setup, Task, build_model

logger = logging.getLogger(__name__)

_TOO_SMALL = ("Calculated padded input size", "Given input size")  # how PyTorch's errors for too small an input begin
_ONE_VALUE = "Expected more than 1 "  # and that of a norm over a single value
_CLASS_MEANS = {"balanced_accuracy": "recall", "macro_f1": "f1"}
_DETAILS = ("label", "predicted", "confidence")


class Objective(nn.Module):
    """Returns a batch's loss, with those of any auxiliary outputs, and its accuracy."""

    class_weights: Tensor | None

    def __init__(
        self,
        model: nn.Module,
        label_smoothing: float,
        class_weights: Tensor | None = None,
        auxiliary_weight: float = 0.4,
    ) -> None:
        super().__init__()
        self.model, self.label_smoothing, self.auxiliary_weight = model, label_smoothing, auxiliary_weight
        self.register_buffer("class_weights", class_weights, persistent=False)

    def forward(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        output = self.model(images)
        loss = self.loss(logits := main_output(output), labels)
        for auxiliary in auxiliary_outputs(output):
            loss = loss + self.auxiliary_weight * self.loss(auxiliary, labels)
        return loss, self.accuracy(logits.detach(), labels)

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Labels are class numbers, or probabilities after mixing."""
        if self.class_weights is None:
            return F.cross_entropy(logits, labels, label_smoothing=self.label_smoothing)
        # PyTorch's `weight` also weighs the smoothing, which then pushes every sample towards the rare classes.
        weights = self.class_weights[labels] if labels.ndim == 1 else (labels * self.class_weights).sum(1)
        return (
            weights * F.cross_entropy(logits, labels, label_smoothing=self.label_smoothing, reduction="none")
        ).mean()

    def accuracy(self, logits: Tensor, labels: Tensor) -> Tensor:
        return (logits.argmax(1) == (labels if labels.ndim == 1 else labels.argmax(1))).float().mean()


class Classification(Task):
    """Of images. A subclass for other samples replaces `data_config` and the static methods."""

    name = "classification"
    monitor = "top1"
    score_names: ClassVar[tuple[str, ...]] = ("top1", "top5", "balanced_accuracy", "macro_f1", "loss")
    predicts = "classes"
    data_config: ClassVar[type[LoaderConfig]] = DataConfig
    scoring_defaults: ClassVar[dict[str, Any]] = {"image_size": None, "crop_pct": None}  # the model's own
    for_clips: ClassVar[bool] = False
    multi_label: ClassVar[bool] = False
    objective: ClassVar[type[Objective]] = Objective
    accuracy_name: ClassVar[str] = "top1"  # under which the objective's accuracy is logged

    @staticmethod
    def _read_splits(data: Any, class_names: list[str] | None, for_training: bool) -> Splits:
        return read_splits(data, class_names, for_training)

    @staticmethod
    def _preprocessing(model: nn.Module, data: Any, in_chans: int | None) -> dict[str, Any]:
        return resolve_preprocessing(model, data, in_chans)

    @staticmethod
    def _training_samples(source: LabelledImages, preprocessing: dict[str, Any], data: Any, augment: bool) -> Samples:
        return preprocessed(source, preprocessing, data if augment else None)

    @staticmethod
    def _validation_samples(source: LabelledImages, preprocessing: dict[str, Any], data: Any) -> Samples:
        return preprocessed(source, preprocessing)

    @classmethod
    def set_up_training(cls, config: TrainConfig, checkpoint: Checkpoint | None) -> Setup:
        cls._check_model(config.model.name)
        splits = cls._read_splits(config.data, None, True)
        model, arguments = _build(config, checkpoint, splits, num_classes=len(splits.class_names))
        if checkpoint and checkpoint.description:
            splits = splits.spelt_as(checkpoint.description.class_names)
            _follow_class_names(model, checkpoint, splits.class_names)
        description = cls._describe(config, model, arguments, splits.class_names, splits)
        # Preloading would repeat one random crop of each image for the whole run.
        augment = not (config.augmentation and config.augmentation.preload)
        train: Any = cls._training_samples(splits.train, description.preprocessing, config.data, augment)
        validation = cls._validation_samples(splits.validation, description.preprocessing, config.data)
        if config.data.balanced_sampling or config.data.class_weights is not None:
            labels = read_labels(splits.train)
            if config.data.balanced_sampling:
                train.weights = sampling_weights(labels)
            if config.data.class_weights is not None:
                train.class_weights = class_weights(config.data, splits.class_names, labels)
        return Setup(model, description, validation, train, splits.unreadable)

    @classmethod
    def set_up_scoring(cls, config: EvalConfig, checkpoint: Checkpoint | None) -> Setup:
        cls._check_model(config.model.name)
        model, arguments = _build(config, checkpoint, None)
        saved = checkpoint.description.class_names if checkpoint and checkpoint.description else None
        if saved == imagenet_class_names(model):  # an exported timm file, whose classes the data names by synset
            saved = None
        splits = cls._read_splits(config.data, saved, False)
        if saved and splits.class_names != saved:
            raise InputError(f"the model has the classes {saved}, but data={config.data.name} has {splits.class_names}")
        names = saved or _name_outputs(model, splits.class_names, config)
        description = cls._describe(config, model, arguments, names, splits)
        outputs = {name: output for output, name in enumerate(names)}
        images = _Renumbered(splits.validation, [outputs[name] for name in splits.class_names], len(names))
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
        cls,
        config: TrainConfig | EvalConfig,
        model: nn.Module,
        arguments: dict[str, Any],
        class_names: list[str],
        splits: Splits,
    ) -> Description:
        if shape := getattr(splits.validation, "ready_shape", None):
            preprocessing = image_preprocessing(model, shape[0]) | {"input_size": list(shape)}
            preprocessing["crop_pct"] = config.data.crop_pct or preprocessing["crop_pct"]
            logger.warning(
                "the data sets give floats, which go to the model as they are. `predict` and `export` assume images "
                "with the mean %s and deviation %s; give PIL images to have training do the same",
                *(preprocessing["mean"], preprocessing["std"]),
            )
        else:
            preprocessing = cls._preprocessing(model, config.data, arguments.get("in_chans"))
        recorded = config.data.recorded()
        return Description(
            cls.name, config.model.name, arguments, class_names, preprocessing, recorded, cls.multi_label
        )

    def __init__(self, model: nn.Module, description: Description, config: TrainConfig | None = None) -> None:
        super().__init__(model, description, config)
        self.augment: BatchAugmentation | None = None
        if config and config.augmentation:
            means, deviations = description.preprocessing["mean"], description.preprocessing["std"]
            black = [-mean / deviation for mean, deviation in zip(means, deviations, strict=True)]
            self.augment = BatchAugmentation(config.augmentation, len(description.class_names), black)

    def on_train_start(self) -> None:
        assert self.config is not None
        recipe, weights = self.config.optimizer, getattr(self.loaders.train_set, "class_weights", None)
        weights = None if weights is None else torch.tensor(weights, dtype=torch.float32, device=self.device)
        self.speed_up(self.objective(self.model, recipe.label_smoothing, weights, recipe.auxiliary_weight))

    def compute_loss(self, batch: Batch) -> Tensor:
        assert self.fast_loss is not None
        images, labels = self.augment(*batch) if self.augment else batch
        try:
            with self._explaining_sizes(images):
                loss, self.training_scores[self.accuracy_name] = self.fast_loss(self.in_layout(images), labels)
                return loss
        except ValueError as error:
            if len(images) == 1 and str(error).startswith(_ONE_VALUE):
                raise InputError(f"data.batch_size=1 is too small for this model and image size: {error}") from error
            raise

    def score_batch(self, batch: Batch) -> dict[str, Tensor]:
        images, labels = batch
        logits = self._checked_logits(images)
        best_five = logits.topk(min(5, logits.shape[1])).indices
        return {
            "label": labels,
            "predicted": logits.argmax(1),
            "confidence": logits.softmax(1).amax(1),
            "top5": (best_five == labels[:, None]).any(1),
            "loss": F.cross_entropy(logits, labels, reduction="none"),
        }

    def summarise(self, values: dict[str, Tensor]) -> dict[str, float]:
        """A class with no validation sample is left out of the means over classes."""
        scores = super().summarise({"top1": values["predicted"] == values["label"], "top5": values["top5"]})
        counts = Counter(zip(values["label"].tolist(), values["predicted"].tolist(), strict=True))
        present = [row for row in class_figures(self.description.class_names, counts) if row["samples"]]
        scores |= {name: fmean(row[key] for row in present) for name, key in _CLASS_MEANS.items()}
        # A subclass's `score_batch` may add scores, or give no loss.
        return scores | super().summarise({name: each for name, each in values.items() if name not in _DETAILS})

    def report_details(self, folder: RunFolder | None) -> None:
        names = self.description.class_names
        labels, predicted = (self.sample_values[name].tolist() for name in ("label", "predicted"))
        report_classes(names, labels, predicted, folder)
        if folder and "confidence" in self.sample_values:
            named = [[names[number] for number in numbers] for numbers in (labels, predicted)]
            write_predictions(self, folder, named[0], named[1], self.sample_values["confidence"].tolist())

    def _checked_logits(self, samples: Tensor) -> Tensor:
        logits, classes = self._validation_logits(samples), len(self.description.class_names)
        if logits.shape != (len(samples), classes):
            raise InputError(
                f"{self.description.model_name} returns the shape {list(logits.shape)} for {len(samples)} samples "
                f"of {classes} classes; it must follow its argument num_classes"
            )
        # An epoch's last update can ruin the weights without any training loss showing it.
        if not logits.isfinite().all():
            raise DivergenceError("the model's outputs on the validation data hold NaN or Inf: it has diverged")
        return logits.float()

    def _validation_logits(self, samples: Tensor) -> Tensor:
        return self._logits(samples)

    def _logits(self, images: Tensor) -> Tensor:
        with self._explaining_sizes(images):
            return main_output(self.model(self.in_layout(images)))

    @contextmanager
    def _explaining_sizes(self, images: Tensor) -> Iterator[None]:
        try:
            yield
        except (AssertionError, RuntimeError) as error:  # timm's models of one fixed size refuse another by `assert`
            if isinstance(error, RuntimeError) and not str(error).startswith(_TOO_SMALL):
                raise
            height, width = images.shape[-2:]
            size = width if height == width else f"[{height},{width}]"
            raise InputError(
                f"{self.description.model_name} refuses images of data.image_size={size} "
                f"(null takes the model's own size): {error}"
            ) from error


@dataclass(frozen=True)
class _Renumbered:
    """Images under the model's class numbers in place of the data's."""

    images: LabelledImages
    outputs: list[int]
    count: int  # of the model's classes

    @property
    def ready_shape(self) -> tuple[int, ...] | None:
        return getattr(self.images, "ready_shape", None)

    def name(self, index: int) -> str:
        return sample_name(self.images, index)

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        image, label = self.images[index]
        if isinstance(label, int):
            return image, self.outputs[label]
        marks = np.zeros(self.count, np.float32)
        marks[self.outputs] = label
        return image, marks


def _build(
    config: TrainConfig | EvalConfig, checkpoint: Checkpoint | None, splits: Splits | None, **from_data: Any
) -> tuple[nn.Module, dict[str, Any]]:
    """Our own checkpoints record the size that their model was built for."""
    if checkpoint and checkpoint.description:
        return build_model(config.model, checkpoint, **from_data)
    if "img_size" not in config.model.arguments:
        shape = splits and getattr(splits.validation, "ready_shape", None)
        from_data |= size_arguments(config.model.name, list(shape[-2:]) if shape else config.data.image_size)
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
