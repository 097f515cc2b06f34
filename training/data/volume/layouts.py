"""Finds the volumes under a root, pairs them with their labels, and splits them."""

import functools
import logging
import unicodedata
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from ....errors import InputError
from ....media.files.listing import list_entries
from ....media.volume.names import channel_stems, is_volume, list_volumes, stem, without_channel
from ..problems import first_few, nothing_left
from ..splitting import TRAIN_NAMES, VALIDATION_NAMES, Purpose, hold_out
from .dataset_json import DatasetFacts, Listed, read_dataset_json

logger = logging.getLogger(__name__)

_LABEL_FOLDERS = ("labels", "masks", "annotations")
_LABEL_ENDINGS = ("_mask", "_seg", "_label", "_gt")
_LAYOUTS = "imagesTr/ beside labelsTr/, or images/ beside labels/, with .nii or .nii.gz files"


@dataclass(frozen=True)
class Case:
    name: str
    images: tuple[Path, ...]  # their channels, in this order, make the volume
    labels: Path


@dataclass
class Cases:
    facts: DatasetFacts
    train: list[Case] = field(default_factory=list)
    validation: list[Case] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # each names a file that has no partner


def find_cases(root: Path, purpose: Purpose, val_fraction: float) -> Cases:
    if not root.is_dir():
        raise NotADirectoryError(f"data.root {root} must be a folder that holds {_LAYOUTS}")
    described = root / "dataset.json"
    facts = read_dataset_json(described) if described.is_file() else DatasetFacts()
    train, unpaired = _from_list(facts.training) if facts.training else _in_split(root, ("tr",), TRAIN_NAMES)
    validation, problems = (
        _from_list(facts.validation) if facts.validation else _in_split(root, ("val", "ts"), VALIDATION_NAMES)
    )
    if not (train or unpaired) and (facts.validation or not validation):
        train, unpaired = _in_folders(_folder(root, "images"), _folder(root, *_LABEL_FOLDERS))
    scored = {case.labels for case in validation}  # a list may pick them from the training folder
    train = [case for case in train if case.labels not in scored]
    if facts.training and purpose == "train":
        listed = scored | {case.labels for case in train}
        if others := [case.name for case in _in_split(root, ("tr",), ())[0] if case.labels not in listed]:
            logger.warning(
                "not reading %d volume(s) that dataset.json does not list: %s", len(others), first_few(others)
            )
    if not (train or (validation and purpose != "train")):
        what = f"data.root {root} has no labelled volumes{' to train on' * bool(validation)}"
        raise nothing_left(what if unpaired or validation else f"{what}: it needs {_LAYOUTS}", unpaired or problems)
    if validation and purpose == "train":
        return Cases(facts, train, validation, unpaired + problems)
    if validation:
        return Cases(facts, [], validation, problems)
    if purpose == "score":
        return Cases(facts, [], train, unpaired)
    if len(train) < 2:
        raise InputError(f"data.root {root} has one labelled volume, and validation needs another")
    held = hold_out([case.name for case in train], val_fraction)
    logger.info("%s has no validation split: holding out %d of %d volumes, by name", root, len(held), len(train))
    kept = [case for index, case in enumerate(train) if index not in held and purpose == "train"]
    return Cases(facts, kept, [train[index] for index in sorted(held)], unpaired)


def _folder(parent: Path | None, *names: str) -> Path | None:
    """The first of these that there is, in any case."""
    folders = {name.lower(): parent / name for name in list_entries(parent)[0]} if parent else {}
    return next((folders[name] for name in names if name in folders), None)


def _in_split(root: Path, endings: tuple[str, ...], splits: tuple[str, ...]) -> tuple[list[Case], list[str]]:
    """From `imagesTr`, `train/images` or `images/train`. Test images often come with no labels, and are passed over."""
    places = [(_folder(root, f"images{ending}"), _folder(root, f"labels{ending}")) for ending in endings]
    for split in splits:
        above = _folder(root, split)
        places.append((_folder(above, "images"), _folder(above, *_LABEL_FOLDERS)))
        places.append((_folder(_folder(root, "images"), split), _folder(_folder(root, *_LABEL_FOLDERS), split)))
    return _in_folders(*next((pair for pair in places if pair[0] and pair[1] and list_volumes(pair[1])), (None, None)))


def _in_folders(image_folder: Path | None, label_folder: Path | None) -> tuple[list[Case], list[str]]:
    if not (image_folder and label_folder):
        return [], []
    problems: list[str] = []
    images, cases = _by_name(image_folder, problems), []
    unused = dict(images)
    for name, labels in _by_name(label_folder, problems).items():
        for candidate in (name, *(name.removesuffix(ending) for ending in _LABEL_ENDINGS)):
            if stems := [candidate] if candidate in unused else channel_stems(candidate, unused):
                cases.append(Case(candidate, tuple(map(unused.pop, stems)), labels))
                break
        else:
            problems.append(f"{labels} has no image in {image_folder}")
    return cases, problems + [f"{path} has no labels in {label_folder}" for path in unused.values()]


def _by_name(folder: Path, problems: list[str]) -> dict[str, Path]:
    files: dict[str, Path] = {}
    for path in list_volumes(folder):
        name = path.relative_to(folder).with_name(stem(path)).as_posix()
        if (first := files.setdefault(unicodedata.normalize("NFC", name), path)) != path:
            problems.append(f"{path} has the same name as {first}")
    return files


def _from_list(pairs: list[Listed]) -> tuple[list[Case], list[str]]:
    """nnU-Net 1 lists `x.nii.gz` for `x_0000.nii.gz`, and people unpack the files but leave the list."""

    @functools.cache
    def in_folder(folder: Path) -> dict[str, Path]:
        names = list_entries(folder)[1] if folder.is_dir() else []
        return {unicodedata.normalize("NFC", stem(folder / name)): folder / name for name in names if is_volume(name)}

    def files_of(path: Path) -> list[Path]:
        if path.is_file():
            return [path]
        name, others = unicodedata.normalize("NFC", stem(path)), in_folder(path.parent)
        return [others[each] for each in ([name] if name in others else channel_stems(name, others))]

    problems, by_name = [], defaultdict(list)
    for images, labels in dict.fromkeys((tuple(images), labels) for images, labels in pairs):
        if missing := [path for path in (*images, labels) if not files_of(path)]:
            problems.append(f"{missing[0]} is listed in dataset.json, and does not exist")
        else:
            name = stem(labels) if stem(labels) == without_channel(stem(images[0])) else stem(images[0])
            by_name[name].append((tuple(file for path in images for file in files_of(path)), files_of(labels)[0]))
    # Files of one name, each in its patient's folder, go by that folder too.
    cases = [
        Case(name if len(same) == 1 else f"{images[0].parent.name}/{name}", images, labels)
        for name, same in by_name.items()
        for images, labels in same
    ]
    return cases, problems
