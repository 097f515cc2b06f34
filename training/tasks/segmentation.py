"""The segmentation task: a class for each pixel of an image, scored by mIoU over all pixels of the set."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from statistics import median_low
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from timm.layers import to_2tuple
from torch import Tensor, nn
from torchvision.transforms.v2.functional import to_pil_image

from ...errors import InputError
from ...media.files.publishing import atomic_write
from ...media.plots.overlays import Example, class_colours, draw_sheet, make_example
from ...models import Checkpoint, Description
from ...models.checkpoints.checkpoint import users_modules
from ...models.deploy.windows import likeliest_classes
from ...models.segmentation.segmenters import WINDOW_OVERLAP, is_upernet, segmenter_preprocessing, takes_volumes
from ...models.segmentation.upernet_weights import check_has_heads, whole_model_name
from ..config.schema import EvalConfig, TrainConfig, WeightsConfig
from ..data.labelled import sample_name
from ..data.problems import first_few
from ..data.segmentation.config import GENERATED, MaskDataConfig
from ..data.segmentation.crops import RandomCrops, WholeImages, scale_of
from ..data.segmentation.folders import MaskSplits, read_folder, renumbered
from ..data.segmentation.generated_shapes import generated_splits
from ..engine.loaders import Batch
from ..engine.ranks import gather
from ..engine.run_folder import RunFolder
from ..segment import Segmenter, with_windows
from .class_report import report_figures
from .dense import IGNORED, DenseObjective, labels_at_size, overlap_counts
from .task import Setup, Task, build_model

logger = logging.getLogger(__name__)

_LARGEST_CROP, _CROP_MULTIPLE = 512, 32
_WINDOW_IN_CROPS = 2  # a model's pooled context suits inputs of about the size that it learnt on
_EXAMPLES = 6


class Segmentation(Task):
    name = "segmentation"
    monitor = "miou"
    score_names = ("miou", "pixel_accuracy", "mean_accuracy", "loss")
    data_config = MaskDataConfig
    predicts = "masks"

    @classmethod
    def set_up_training(cls, config: TrainConfig, checkpoint: Checkpoint | None) -> Setup:
        if config.augmentation:
            raise InputError("the augmentation settings are for classifiers; segmentation has its own under `data`")
        weights, data = _checked(config.model), config.data
        splits = generated_splits() if data.name == GENERATED else read_folder(data, True)
        model, arguments = build_model(weights, checkpoint, num_classes=len(splits.class_names))
        preprocessing = _for_training(segmenter_preprocessing(model, arguments.get("in_chans")), splits, data)
        recorded = data.recorded()
        if data.ignore_label is None:  # the validation masks alone might suggest something else
            recorded["ignore_label"] = splits.ignored_value
        description = Description(cls.name, config.model.name, arguments, splits.class_names, preprocessing, recorded)
        train = RandomCrops(splits.train, preprocessing, data)
        return Setup(model, description, WholeImages(splits.validation, preprocessing), train, splits.unreadable)

    @classmethod
    def set_up_scoring(cls, config: EvalConfig, checkpoint: Checkpoint | None) -> Setup:
        weights = _checked(config.model)
        if is_upernet(weights.name) and checkpoint:
            check_has_heads(weights.name, checkpoint)
        elif is_upernet(weights.name):
            weights = replace(weights, name=whole_model_name(weights.name))
        model: Any
        model, arguments = build_model(weights, checkpoint)
        saved, data = checkpoint.description if checkpoint else None, config.data
        names = saved.class_names if saved else _numbers(model.num_classes)
        if saved:
            _warn_of_other_coding(saved, data)
        splits = generated_splits() if data.name == GENERATED else read_folder(data, False, names)
        splits = _under_names(splits, names, data)
        preprocessing = saved.preprocessing if saved else segmenter_preprocessing(model, arguments.get("in_chans"))
        preprocessing = with_windows(preprocessing, data.window, data.window_overlap)
        preprocessing["short_side"] = data.short_side or preprocessing["short_side"]
        description = Description(
            cls.name, config.model.name, arguments, splits.class_names, preprocessing, data.recorded()
        )
        return Setup(model, description, WholeImages(splits.validation, preprocessing), unreadable=splits.unreadable)

    def __init__(self, model: nn.Module, description: Description, config: TrainConfig | None = None) -> None:
        super().__init__(model, description, config)
        self.segmenter = Segmenter(self._logits, description.preprocessing)
        self.examples: dict[int, Example] = {}  # for the sheet, by their index in the validation data

    def on_train_start(self) -> None:
        assert self.config is not None
        recipe, dice_weight = self.config.optimizer, self.config.data.dice_weight
        self.speed_up(DenseObjective(self.model, dice_weight, recipe.auxiliary_weight, recipe.label_smoothing))

    def compute_loss(self, batch: Batch) -> Tensor:
        assert self.fast_loss is not None
        loss, self.training_scores["pixel_accuracy"] = self.fast_loss(self.in_layout(batch[0]), batch[1])
        return loss

    def on_validation_epoch_start(self) -> None:
        self.examples = {}

    def score_batch(self, batch: Batch) -> dict[str, Tensor]:
        pixels, labels, index = batch[0][0], batch[1][0], self.loaders.validation_indices[0]
        losses: list[Tensor] = []
        predicted = likeliest_classes(self._bands(pixels, labels, losses), pixels.shape[1:], labels.shape)
        # The sheet is drawn from the scoring that follows training.
        if self.config is None and index in np.linspace(0, self.loaders.validation_samples - 1, _EXAMPLES).round():
            name, masks = sample_name(self.loaders.validation_set, index), (labels.cpu(), predicted.cpu())
            self.examples[index] = make_example(name, to_pil_image(pixels.cpu()), *(mask.numpy() for mask in masks))
        counts = overlap_counts(predicted, labels, len(self.description.class_names))
        return {"counts": counts[None], "loss": torch.stack(losses).sum(0)[None]}

    def on_validation_epoch_end(self) -> None:
        self.examples = {index: each for part in gather(self.trainer, self.examples) for index, each in part.items()}
        super().on_validation_epoch_end()

    def summarise(self, values: dict[str, Tensor]) -> dict[str, float]:
        """A class that no validation mask has is left out of the means."""
        counts, (loss, pixels) = values["counts"].sum(0).double(), values["loss"].double().sum(0)
        both, predicted, labelled = counts[:, counts[2] > 0]
        if not len(labelled):
            raise InputError("every pixel of the validation masks that were scored is ignored")
        return {
            "miou": (both / (predicted + labelled - both)).mean().item(),
            "pixel_accuracy": (both.sum() / labelled.sum()).item(),
            "mean_accuracy": (both / labelled).mean().item(),
            "loss": (loss / pixels.clamp(min=1)).item(),
        } | super().summarise({name: each for name, each in values.items() if name not in ("counts", "loss")})

    def report_details(self, folder: RunFolder | None) -> None:
        names, counts = self.description.class_names, self.sample_values["counts"].sum(0).T.tolist()
        figures = [
            {
                "class": name,
                "pixels": labelled,
                "iou": both / (predicted + labelled - both) if labelled else None,
                "recall": both / labelled if labelled else None,
                "precision": both / predicted if predicted else None,
            }
            for name, (both, predicted, labelled) in zip(names, counts, strict=True)
        ]
        report_figures(figures, folder, count="pixels", rank_by="iou")
        if absent := [row["class"] for row in figures if not row["pixels"]]:
            logger.info("left out of the means, since no validation mask has them: %s", first_few(absent))
        if folder and self.examples:
            colours = self.description.preprocessing.get("colours") or class_colours(len(names))
            with atomic_write(folder.overlays) as file:
                draw_sheet([self.examples[at] for at in sorted(self.examples)], names, colours).save(file, "PNG")

    def _bands(self, pixels: Tensor, labels: Tensor, losses: list[Tensor]) -> Iterator[Tensor]:
        """Notes each band's summed cross-entropy and its labelled pixels, at the scale that the model sees."""
        rest = labels_at_size(labels[None], pixels.shape[1:])
        for band in self.segmenter.bands(pixels):
            truth, rest = rest[:, : band.shape[1]].long(), rest[:, band.shape[1] :]
            each = F.cross_entropy(band[None], truth, ignore_index=IGNORED, reduction="none")
            losses.append(torch.stack([each.sum(), (truth != IGNORED).sum().float()]))
            yield band

    def _logits(self, batch: Tensor) -> Any:
        return self.model(self.in_layout(batch.to(next(self.model.parameters()).dtype)))


def _checked(model: WeightsConfig) -> WeightsConfig:
    """Other models do not get the argument that configs/model/upernet.yaml sets."""
    if is_upernet(model.name):
        return model
    is_flat_mednext = takes_volumes(model.name) and model.arguments.get("spatial_dims") == 2
    if takes_volumes(model.name) and not is_flat_mednext:
        raise InputError(f"{model.name} takes volumes; for images add +model.arguments.spatial_dims=2")
    if not (is_flat_mednext or users_modules(model.name)):
        raise InputError(f"model.name={model.name} gives no masks; for it as a backbone, write upernet_{model.name}")
    return replace(model, arguments={key: each for key, each in model.arguments.items() if key != "head_channels"})


def _for_training(own: dict[str, Any], splits: MaskSplits, data: MaskDataConfig) -> dict[str, Any]:
    """The model's own statistics, with the sizes that suit the data."""
    channels, *size = own["input_size"]
    scaled = [[round(side * scale_of(each, data.short_side)) for side in each] for each in splits.train.sizes]
    usual = [median_low(sides) for sides in zip(*scaled, strict=True)]
    if not own.get("fixed_input_size"):
        side = min(max(min(usual) // _CROP_MULTIPLE, 2) * _CROP_MULTIPLE, _LARGEST_CROP)
        size = list(to_2tuple(data.image_size or side))
    elif data.image_size and list(to_2tuple(data.image_size)) != size:
        raise InputError(f"data.image_size must be {size} or null: that is the one size that this backbone takes")
    logger.info("crops of %dx%d from images of about %dx%d", size[1], size[0], usual[1], usual[0])
    if min(usual) > 4 * max(size):
        logger.warning("a crop shows little of such an image; if its objects are large, add data.short_side=PIXELS")
    window = size if own.get("fixed_input_size") else [_WINDOW_IN_CROPS * side for side in size]
    chosen = {"input_size": [channels, *size], "short_side": data.short_side, "window": window}
    chosen |= {"window_overlap": WINDOW_OVERLAP} | ({"colours": splits.colours} if splits.colours else {})
    return with_windows(own | chosen, data.window, data.window_overlap)


def _warn_of_other_coding(saved: Description, data: MaskDataConfig) -> None:
    """Other data does not inherit these settings, since its masks may be numbered otherwise."""
    first, ignored = saved.data.get("first_label"), saved.data.get("ignore_label")
    is_class = isinstance(ignored, str) or (ignored is not None and ignored < (first or 0) + len(saved.class_names))
    lost = [f"data.first_label={first}"] if first and data.first_label is None else []
    lost += [f"data.ignore_label={ignored}"] if is_class and data.ignore_label is None else []
    if lost:
        logger.warning("the model was trained with %s; add that if these masks are numbered alike", " ".join(lost))


def _under_names(splits: MaskSplits, names: list[str], data: MaskDataConfig) -> MaskSplits:
    """Classes are matched by name, or by number if either side has no names."""
    found = splits.class_names
    if found == names or (len(found) == len(names) and names == _numbers(len(names))):
        return splits
    if data.name != GENERATED and set(found) <= set(names):
        return renumbered(splits, names)
    raise InputError(
        f"the model has the {len(names)} classes {first_few(names)}, but {data.root or data.name} has "
        f"the {len(found)} classes {first_few(found)}"
    )


def _numbers(count: int) -> list[str]:
    return [str(number) for number in range(count)]
