"""Writes small data sets of images and masks."""

from pathlib import Path

import numpy as np
from PIL import Image
from widekernel.training.config.overrides import split_overrides
from widekernel.training.data.segmentation.folders import read_folder
from widekernel.training.train import configure_training

LABELS = np.zeros((40, 48), np.uint8)
LABELS[:10, :30], LABELS[24:, 8:16] = 1, 2  # no turn or flip leaves it as it is
COLOURS = np.array([(20, 40, 60), (250, 10, 10), (10, 250, 10), (99, 99, 0)], np.uint8)


def save(path, content, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    (Image.fromarray(content) if isinstance(content, np.ndarray) else content).save(path, **options)


def write_pairs(root, mask=LABELS, images="images/{split}/{n}.png", masks="masks/{split}/{n}.png", counts=(2, 1)):
    for split, count in zip(("train", "val"), counts, strict=True):
        for n in (f"{split}{index}" for index in range(count)):
            save(Path(root, images.format(split=split, n=n)), COLOURS[LABELS])
            save(Path(root, masks.format(split=split, n=n)), mask)
    return Path(root)


def data_config(*arguments):
    return configure_training(split_overrides(["model=upernet", "data=folder", *arguments])).data


def read(root, *arguments, for_training=True):
    return read_folder(data_config(f"data.root={root}", *arguments), for_training)
