"""Batches of labelled images for Lightning."""

from functools import partial
from typing import Any

import torch
from lightning import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from ..config import DataConfig
from ..seeding import sample_order, seed_process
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
        epoch = self.trainer.current_epoch
        order = sample_order(self.seed, epoch, len(self.train_set))
        # BatchNorm cannot train on one value per channel: a lone image is drawn twice, and a last batch of one dropped.
        if len(order) == 1:
            order *= 2
        return self._loader(
            self.train_set,
            sampler=order,
            drop_last=len(order) % self.config.batch_size == 1,
            worker_init_fn=partial(seed_process, self.seed, epoch),
            # Starting a loader draws a number, and Lightning starts it once less on resuming.
            generator=torch.Generator(),
        )

    def val_dataloader(self) -> DataLoader:
        return self._loader(self.validation_set)

    def _loader(self, dataset: PreprocessedImages, **options: Any) -> DataLoader:
        assert self.trainer is not None
        pin_memory = self.trainer.strategy.root_device.type == "cuda"
        return DataLoader(
            dataset, self.config.batch_size, num_workers=self.config.num_workers, pin_memory=pin_memory, **options
        )
