"""Decides which values of the label files are classes, and what they are called."""

import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from ....errors import InputError
from ....media.terminal import printable
from ....media.volume.nifti import LABEL_RANGE
from ..problems import first_few
from ..segmentation.class_lists import find_class_list
from .dataset_json import DatasetFacts
from .layouts import Case
from .survey import Survey

logger = logging.getLogger(__name__)

MAX_CLASSES = 255
_NUMBERED = re.compile(r"([0-9]{1,5})[\s,;:=]+(.+)")
_BACKGROUND = ("background", "bg", "none", "unlabelled", "unlabeled", "clear label")


def choose_classes(root: Path, facts: DatasetFacts, surveys: Mapping[Case, Survey]) -> dict[int, str]:
    """The name of each value, in the order of the logits. The background, 0, is first."""
    found = sorted({0, *(value for each in surveys.values() for value in each.values if value > 0)} - {facts.ignored})
    names = facts.class_names or _listed_names(root, found)
    if not names.keys() - {0}:
        names = {value: str(value) for value in found if value}
        logger.info("%s names no classes; its labels hold the values %s", root, first_few(list(map(str, found))))
    elif not facts.class_names:
        logger.info("the classes are %s", first_few([f"{value} {name}" for value, name in names.items()]))
    names = {0: "background"} | names
    if len(names) < 2:
        raise InputError(f"the labels under {root} hold nothing but the background, 0")
    if len(names) > MAX_CLASSES:
        raise InputError(f"{root} has {len(names)} classes, and the limit is {MAX_CLASSES}; are its labels images?")
    if wrong := [value for value in names if not 0 <= value <= LABEL_RANGE.max]:
        raise InputError(f"the classes of {root} must have values from 0 to {LABEL_RANGE.max}, not {wrong[0]}")
    return names


def check_values(classes: Sequence[int], facts: DatasetFacts, surveys: Mapping[Case, Survey]) -> None:
    """One value that is no class's marks unlabelled voxels. Several are a mistake."""
    known = {*classes, facts.ignored}
    strays = {value: case for case, each in surveys.items() for value in each.values if value not in known}
    if len(strays) > 1:
        raise InputError(
            f"the labels hold {first_few(list(map(str, sorted(strays))))}, as in {strays[min(strays)].labels}, "
            f"and the classes are {first_few(list(map(str, classes)))}"
        )
    for value, case in strays.items():
        logger.warning("voxels labelled %d, as in %s, are of no class and are ignored", value, printable(case.name))


def check_same_meaning(classes: Mapping[int, str], root: Path, facts: DatasetFacts) -> None:
    """Of the classes that a model knows, in other data."""
    values = {name.casefold(): value for value, name in classes.items()}
    for value, name in (facts.class_names or _listed_names(root, list(classes))).items():
        if name.casefold() != classes.get(value, "").casefold() and name.casefold() in values:
            raise InputError(f"{name!r} is {value} in the data, and {values[name.casefold()]} to the model")


def _listed_names(root: Path, found: Sequence[int]) -> dict[int, str]:
    if (listed := find_class_list(root, None)) is None:
        return {}
    if listed.numbered:
        return listed.numbered
    names = listed.names
    # Numbers that start far from 0, as in "205 myocardium", are values if the labels hold them.
    sparse = {int(match[1]): match[2] for match in map(_NUMBERED.fullmatch, names) if match}
    if len(sparse) == len(names) and sparse.keys() & found[1:]:
        return dict(sorted(sparse.items()))
    last = found[-2] if found[-1] == 255 and 254 not in found and len(found) > 2 else found[-1]  # 255: unlabelled
    if names[0].casefold() not in _BACKGROUND and len(names) in (len(found) - 1, last):
        names = ["background", *names]
    return dict(zip(found, names, strict=True) if len(names) == len(found) else enumerate(names))
