"""`data=custom`: the user's own data sets, each built from its `_target_`."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from lightning.pytorch.utilities.seed import isolate_rng
from PIL import Image
from torch import Tensor
from torch.utils.data import IterableDataset, default_collate

from ...errors import InputError
from ...ops.torch_internals import pytree
from ..config.user_code import TARGET, build, check_target
from ..engine.seeding import seed_host
from .config import CUSTOM, DataConfig
from .labelled import Splits
from .problems import first_few

logger = logging.getLogger(__name__)

_SEEDS = {"train": 1, "val": 2}


def build_dataset(config: DataConfig, split: str) -> Any:
    """Under a seed of its own, so that evaluation finds the samples that training validated on."""
    key, entry = f"data.{split}", getattr(config, split)
    if not (entry and entry.get(TARGET)):
        raise InputError(
            f"data={CUSTOM} needs {key}.{TARGET}=mine.MyDataset, or your data file with --config-dir DIR data=NAME"
            + "; a checkpoint never builds one" * (split == "val")
        )
    check_target(key, entry)
    with isolate_rng(include_cuda=False):
        seed_host(_SEEDS[split])
        dataset = build(key, entry)
    if isinstance(dataset, IterableDataset) or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise InputError(f"{key} must be a Dataset with __len__ and __getitem__, got a {type(dataset).__name__}")
    if len(dataset) == 0:
        raise InputError(f"{key} has no samples")
    return dataset


def build_tensor_dataset(config: DataConfig, split: str) -> tuple[Any, list[int]]:
    """One whose samples are batched as they are, and the shape of the first tensor in a sample."""
    dataset = build_dataset(config, split)
    first = dataset[0]
    try:
        tensors = [leaf for leaf in pytree.tree_leaves(default_collate([first])) if isinstance(leaf, Tensor)]
        return dataset, list(tensors[0].shape[1:])
    except (TypeError, IndexError) as error:
        raise InputError(f"the samples of data.{split} must hold tensors: {error}") from error


def read_custom(
    config: DataConfig, class_names: list[str] | None, for_training: bool, multi_label: bool = False
) -> Splits:
    """Labels are numbers, so a checkpoint's `class_names` apply if the data has none of its own."""
    datasets = {split: build_dataset(config, split) for split in ("train", "val")[0 if for_training else 1 :]}
    named = {
        split: [str(name) for name in each.classes] for split, each in datasets.items() if hasattr(each, "classes")
    }
    if len(named) == 2 and named["train"] != named["val"]:
        differing = first_few(sorted(set(named["train"]) ^ set(named["val"]))) or "their order"
        raise InputError(f"the classes of data.train and data.val differ in {differing}, so their labels do not match")
    names = (
        config.class_names or next(iter(named.values()), None) or class_names or _count_classes(datasets, multi_label)
    )
    if len(names) < 2:
        raise InputError(f"classification needs two classes or more, but data={CUSTOM} has only {names[0]!r}")
    if len(set(names)) < len(names):
        raise InputError(f"data={CUSTOM} has a class name twice: {first_few(names)}")
    images = {split: CustomImages(each, split, len(names), multi_label) for split, each in datasets.items()}
    if len({each.ready_shape for each in images.values()}) > 1:
        shapes = " and ".join(str(each.ready_shape or "images") for each in images.values())
        raise InputError(f"data.train and data.val must both give images, or tensors of one shape; they give {shapes}")
    return Splits(images.get("train", images["val"]), images["val"], list(names))


class CustomImages:
    """Checks each (input, label) pair. An 8-bit input becomes a PIL image, and floats are ready for the model.

    Attributes:
        ready_shape: That of the inputs, if they are floats.
    """

    def __init__(self, dataset: Any, split: str, classes: int, multi_label: bool) -> None:
        self.dataset, self.key, self.classes, self.multi_label = dataset, f"data.{split}", classes, multi_label
        first = self._input(_pair(dataset, self.key, 0)[0], 0)
        self.ready_shape = tuple(first.shape) if isinstance(first, Tensor) else None
        self[0]

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> tuple[Image.Image | Tensor, Any]:
        given, label = _pair(self.dataset, self.key, index)
        input = self._input(given, index)
        if (shape := tuple(input.shape) if isinstance(input, Tensor) else None) != self.ready_shape:
            raise InputError(
                f"{self.key}[{index}] is {shape or 'an image'}, and the first {self.ready_shape or 'an image'}"
            )
        return input, self._label(label, index)

    @property
    def labels(self) -> np.ndarray:
        return np.array([self._label(label, index) for index, label in enumerate(_labels(self.dataset, self.key))])

    def name(self, index: int) -> str:
        """From a method of that name, or from torchvision's list of files."""
        if callable(name := getattr(self.dataset, "name", None)):
            return str(name(index))
        samples = getattr(self.dataset, "samples", None)
        entry = samples[index] if isinstance(samples, list) and len(samples) == len(self) else None
        return entry[0] if isinstance(entry, tuple) and isinstance(entry[0], str) else str(index)

    def _input(self, given: Any, index: int) -> Image.Image | Tensor:
        if isinstance(given, Image.Image):
            return given
        if isinstance(given, np.ndarray | Tensor):
            values = torch.from_numpy(given.copy()) if isinstance(given, np.ndarray) else given.as_subclass(Tensor)
            if values.is_floating_point() and values.ndim:
                return values.float()
            # NumPy's images have their channels last, and PyTorch's first.
            pixels = values.permute(1, 2, 0) if isinstance(given, Tensor) and values.ndim == 3 else values
            if pixels.dtype == torch.uint8 and pixels.ndim >= 2 and pixels.shape[2:] in ((), (1,), (3,)):
                return Image.fromarray((pixels.squeeze(2) if pixels.ndim == 3 else pixels).numpy())
            given = f"{values.dtype} of shape {list(values.shape)}"
        raise InputError(
            f"{self.key}[{index}] must start with a PIL image, an 8-bit grey or RGB array, or a tensor of floats; "
            f"got {given if isinstance(given, str) else type(given).__name__}"
        )

    def _label(self, label: Any, index: int) -> Any:
        values = np.asarray(label)
        if self.multi_label:
            if values.shape == (self.classes,) and values.dtype.kind in "biuf" and np.isin(values, (0, 1)).all():
                return values.astype(np.float32)
            wanted = f"a 0 or 1 for each of {self.classes} classes"
        else:
            if values.size == 1 and values.dtype.kind in "biuf" and values.item() in range(self.classes):
                return int(values.item())
            wanted = f"a class number from 0 to {self.classes - 1}" + "; for several, add task=multi_label" * (
                values.size > 1
            )
        raise InputError(f"{self.key}[{index}] has the label {' '.join(repr(label).split())[:60]}, and needs {wanted}")


def _pair(dataset: Any, key: str, index: int) -> tuple[Any, Any]:
    sample = dataset[index]
    if isinstance(sample, Mapping) and {"image", "label"} <= sample.keys():
        return sample["image"], sample["label"]
    if isinstance(sample, tuple | list) and len(sample) == 2:
        return sample[0], sample[1]
    raise InputError(f"{key}[{index}] must be an (input, label) pair or have the keys image and label")


def _labels(dataset: Any, key: str) -> Iterator[Any]:
    """torchvision's `targets` saves reading each sample, unless a transform changes them."""
    targets = getattr(dataset, "targets", None)
    if targets is not None and len(targets) == len(dataset) and not getattr(dataset, "target_transform", None):
        return iter(targets)
    logger.info("%s has no `targets`, so each sample is read for its label", key)
    return (_pair(dataset, key, index)[1] for index in range(len(dataset)))


def _count_classes(datasets: dict[str, Any], multi_label: bool) -> list[str]:
    first = np.asarray(_pair(datasets["val"], "data.val", 0)[1])
    count = max(first.size, 2)  # `CustomImages` explains a label of the wrong kind
    if not multi_label and first.size == 1 and first.dtype.kind in "biuf":
        labels = [
            np.asarray(label).max() for split, each in datasets.items() for label in _labels(each, f"data.{split}")
        ]
        if not 0 <= (highest := np.max(labels)) < 2**20:
            raise InputError(f"data={CUSTOM} has the label {highest}; classes are numbered from 0")
        count = int(highest) + 1
    logger.info("numbering %d classes from the labels; data.class_names, or a data set's `classes`, names them", count)
    return [str(number) for number in range(count)]
