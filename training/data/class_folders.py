"""A folder per class: the user's own, or ImageNet's."""

import logging
import os
import re
from collections.abc import Callable
from pathlib import Path

from timm.data.readers.reader_image_folder import find_images_and_targets

from ...errors import InputError
from ...media.files.listing import is_data, list_entries, walk
from ...media.image.images import IMAGE_SUFFIXES
from .catalogue import IMAGES, Catalogue, Entry, Medium, class_name
from .problems import first_few
from .splitting import TRAIN_NAMES, VALIDATION_NAMES, Purpose, find_split_folders

logger = logging.getLogger(__name__)

_HINT = "put them in a folder per class, or list their labels and use data=csv"
_RUN_FILES = frozenset({"config.yaml", "run.log"})


def read_class_folders(root: Path, purpose: Purpose, medium: Medium = IMAGES) -> Catalogue:
    """A sample at any depth belongs to the class folder at the top."""
    return _read(root, purpose, _list_classes, medium)


def read_imagenet(root: Path, purpose: Purpose) -> Catalogue:
    """As timm reads it: an image belongs to the folder that it lies in."""
    if (root / "ILSVRC/Data/CLS-LOC").is_dir():  # as Kaggle's archive unpacks
        root /= "ILSVRC/Data/CLS-LOC"
    if (validation := root / "val").is_dir() and not list_entries(validation)[0]:
        raise InputError(f"{validation} has no class folders: sort its images into a folder per synset, as in train/")
    return _read(root, purpose, _list_with_timm, IMAGES)


def _read(
    root: Path, purpose: Purpose, list_split: Callable[[Path, Catalogue], list[Entry]], medium: Medium
) -> Catalogue:
    if not root.is_dir():
        raise InputError(f"data.root {root} is a file, not a folder of classes; a label list needs data=csv")
    train, validation = find_split_folders(root)
    if train and not validation and _is_a_class(train, medium):
        logger.info("%s has no class folders, so it is taken for a class", train)
        train = None
    if train and validation and not list_entries(validation)[0]:
        logger.warning("%s has no class folders, so it cannot be scored", validation)
        validation = None
    if validation and not train and purpose == "train":
        raise InputError(f"data.root {root} has {validation.name}/ but no train/")
    catalogue = Catalogue(root, medium=medium)
    if purpose == "train" or not validation:
        catalogue.train = list_split(train or root, catalogue)
    if validation:
        catalogue.validation = list_split(validation, catalogue)
    return catalogue


def _is_a_class(train: Path, medium: Medium) -> bool:
    """Whether train/ is a class, as beside bus/, and not a split, as beside test1/."""
    others = [name for name in list_entries(train.parent)[0] if name != train.name]
    if not others or list_entries(train)[0] or any(map(_names_a_split, others)):
        return False
    return any(medium.is_sample(file) for name in others for file in list_entries(train.parent / name)[1])


def _names_a_split(name: str) -> bool:
    return not {*TRAIN_NAMES, *VALIDATION_NAMES}.isdisjoint(re.findall("[a-z]+", name.lower()))


def _list_classes(folder: Path, catalogue: Catalogue) -> list[Entry]:
    classes, files = list_entries(folder)
    medium, noun = catalogue.medium, catalogue.medium.noun
    if loose := list(filter(medium.is_sample, files)):
        if not classes:
            raise InputError(f"{folder} has {len(loose)} {noun}(s) but no class folders: {_HINT}")
        logger.warning("%s: leaving out %d %s(s) in no class folder: %s", folder, len(loose), noun, first_few(loose))
    if len(classes) > 1 and all(_names_a_split(name) and list_entries(folder / name)[0] for name in classes):
        logger.warning(
            "%s: taking %s for classes; if they are splits, name them train and val", folder, first_few(classes)
        )
    entries: list[Entry] = []
    empty, others = [], []
    for name in classes:
        label, count = class_name(name), len(entries)
        for parent, files in walk(top := os.path.join(folder, name)):
            if _RUN_FILES.issubset(files):  # with data.root=., a run's confusion.png would make a class of outputs/
                continue
            if parent != top and medium.is_sample_folder(files):
                entries.append(Entry(parent, label))
                continue
            for file in files:
                if not medium.is_sample(file):
                    others.append(file)
                elif catalogue.usable(path := os.path.join(parent, file)):
                    entries.append(Entry(path, label))
        if len(entries) == count:
            empty.append(name)
    if others:
        logger.info("%s: ignoring %d file(s) that are not %ss: %s", folder, len(others), noun, first_few(others))
    if empty:
        logger.warning("%s: leaving out %d class folder(s) with no %ss: %s", folder, len(empty), noun, first_few(empty))
    return entries


def _list_with_timm(folder: Path, catalogue: Catalogue) -> list[Entry]:
    samples, numbers = find_images_and_targets(str(folder), types=IMAGE_SUFFIXES)
    labels = {number: class_name(name) for name, number in numbers.items()}
    start = len(os.path.join(folder, ""))
    entries = []
    for path, number in samples:
        if not all(map(is_data, path[start:].split(os.sep))):
            continue
        if labels[number]:
            entries.append(Entry(path, labels[number]))
        else:
            catalogue.problems.append(f"{path} is in no class folder")
    return entries
