"""Finds the source of labelled images that the config names, and preprocesses them."""

from typing import Any

from torch import Tensor
from torch.utils.data import Dataset

from ....errors import InputError
from ....media.image.images import UnreadableImage
from ...engine.loaders import Batch, UnreadableSample
from ..catalogue import StoredImages, make_splits
from ..class_folders import read_class_folders, read_imagenet
from ..config import CUSTOM, DataConfig
from ..custom import read_custom
from ..label_lists import read_label_lists
from ..labelled import LabelledImages, Splits, sample_name
from ..splitting import Purpose, existing_root
from . import fashion_mnist
from .preprocessing import Preprocess
from .shards import read_shards
from .synthetic import synthetic_splits

# Checkpoints record these names, so they never change.
_READY_MADE = {
    "fashion_sample": fashion_mnist.read_sample,
    "fashion_mnist": fashion_mnist.read_whole_set,
    "synthetic": synthetic_splits,
}
_LAYOUTS = {"folder": read_class_folders, "imagenet": read_imagenet, "webdataset": read_shards}
SOURCES = (*_READY_MADE, *_LAYOUTS, "csv", CUSTOM)


def read_splits(config: DataConfig, class_names: list[str] | None = None, for_training: bool = True) -> Splits:
    """With `class_names`, the user's labels are matched to them by name. Evaluation reads no more than it scores."""
    if config.name not in SOURCES:
        raise InputError(f"unknown data.name {config.name!r}; choose from {', '.join(SOURCES)}")
    if config.label_separator or config.label_columns:
        raise InputError("data.label_separator and data.label_columns need task=multi_label")
    if config.name == CUSTOM:
        return read_custom(config, class_names, for_training)
    if config.name in _READY_MADE:
        return _READY_MADE[config.name](config.root)
    root = existing_root(config.root)
    purpose: Purpose = "train" if for_training else "validate" if config.held_out else "score"
    if config.name == "csv":
        catalogue = read_label_lists(root, purpose, config.images, config.label_column, path_column=config.path_column)
    else:
        catalogue = _LAYOUTS[config.name](root, purpose)
    return make_splits(catalogue, purpose, class_names, val_fraction=config.val_fraction)


def preprocessed(images: LabelledImages, preprocessing: dict[str, Any], augment: DataConfig | None = None) -> Any:
    """Floats from the user's own transform need nothing more."""
    if getattr(images, "ready_shape", None):
        return images
    return PreprocessedImages(images, Preprocess(preprocessing, augment))


class PreprocessedImages(Dataset[tuple[Tensor, int]]):
    def __init__(self, images: LabelledImages, preprocess: Preprocess) -> None:
        self.images = images
        self.preprocess = preprocess
        self.period: int | None = getattr(images, "period", None)

    def __len__(self) -> int:
        return len(self.images)

    def name(self, index: int) -> str:
        return sample_name(self.images, index)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        try:
            if isinstance(self.images, StoredImages):
                image, label = self.images.read(index, self.preprocess.sufficient_side)
            else:
                image, label = self.images[index]
        except UnreadableImage as error:
            raise UnreadableSample(str(error)) from error
        return self.preprocess(image), label

    def finish(self, batch: Batch) -> Batch:
        images, labels = batch
        return self.preprocess.normalise(images), labels
