"""Batches of labelled images for Lightning."""

from typing import Any

import torch
from lightning import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, RandomSampler

from ..config import DataConfig
from ..seeding import epoch_seed
from . import fashion_mnist
from .labelled import LabelledImages, Splits
from .preprocessing import Preprocess

# Checkpoints record these names, so they never change.
SOURCES = {"fashion_sample": fashion_mnist.read_sample, "fashion_mnist": fashion_mnist.read_whole_set}


def read_splits(config: DataConfig) -> Splits:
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


class ImageData(LightningDataModule):
    def __init__(self, splits: Splits, config: DataConfig, preprocessing: dict[str, Any], seed: int = 0) -> None:
        super().__init__()
        self.config = config
        self.seed = seed
        self.train_set = PreprocessedImages(splits.train, Preprocess(preprocessing, augment=config))
        self.validation_set = PreprocessedImages(splits.validation, Preprocess(preprocessing))

    def train_dataloader(self) -> DataLoader:
        """Called for every epoch, so that its order depends on nothing but the seed and its number."""
        assert self.trainer is not None
        generator = torch.Generator().manual_seed(epoch_seed(self.seed, self.trainer.current_epoch))
        # BatchNorm cannot train on one value per channel: a lone image is drawn twice, and a last batch of one dropped.
        count = max(len(self.train_set), 2)
        sampler = RandomSampler(self.train_set, num_samples=count, generator=generator)
        drop_last = count % self.config.batch_size == 1
        return self._loader(self.train_set, sampler=sampler, generator=generator, drop_last=drop_last)

    def val_dataloader(self) -> DataLoader:
        return self._loader(self.validation_set)

    def _loader(self, dataset: PreprocessedImages, **options: Any) -> DataLoader:
        assert self.trainer is not None
        pin_memory = self.trainer.strategy.root_device.type == "cuda"
        return DataLoader(
            dataset, self.config.batch_size, num_workers=self.config.num_workers, pin_memory=pin_memory, **options
        )
