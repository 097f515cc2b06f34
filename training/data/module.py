"""Finds the source of labelled images that the config names, and preprocesses them."""

from torch import Tensor
from torch.utils.data import Dataset

from . import fashion_mnist
from .config import DataConfig
from .labelled import LabelledImages, Splits
from .preprocessing import Preprocess

# Checkpoints record these names, so they never change.
SOURCES = {"fashion_sample": fashion_mnist.read_sample, "fashion_mnist": fashion_mnist.read_whole_set}


def read_splits(config: DataConfig, class_names: list[str] | None = None, for_training: bool = True) -> Splits:
    if config.name not in SOURCES:
        raise ValueError(f"unknown data.name {config.name!r}; choose from {', '.join(SOURCES)}")
    return SOURCES[config.name](config.root)


class PreprocessedImages(Dataset[tuple[Tensor, int]]):
    def __init__(self, images: LabelledImages, preprocess: Preprocess) -> None:
        self.images = images
        self.preprocess = preprocess

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        image, label = self.images[index]
        return self.preprocess(image), label
