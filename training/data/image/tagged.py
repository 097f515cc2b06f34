"""Images with any number of labels each, from a label list."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ....errors import InputError
from ....media.files.listing import numeric_order
from ..catalogue import Entry, StoredImages
from ..config import CUSTOM, DataConfig
from ..custom import read_custom
from ..label_checks import warn_of_odd_classes
from ..label_lists import read_label_lists
from ..label_table import Row, parse_list
from ..labelled import Splits
from ..problems import first_few, nothing_left, report_unreadable
from ..splitting import Purpose, existing_root, hold_out

logger = logging.getLogger(__name__)

_MARK = "\x1f"  # starts an entry's label and follows each of its tags, so that no tags is a label too
_PRESENT = re.compile(r"1([.,]0+)?|true|yes|x", re.IGNORECASE)
_ABSENT = re.compile(r"(0|-1)([.,]0+)?|false|no|", re.IGNORECASE)


class TaggedImages(StoredImages):
    """Its labels are rows of zeros and ones."""

    def __init__(self, entries: Sequence[Entry], names: Sequence[str]) -> None:
        super().__init__(entries, defaultdict(int))
        numbers = {name: number for number, name in enumerate(names)}
        self.labels = np.zeros((len(entries), len(names)), np.uint8)
        for row, entry in zip(self.labels, entries, strict=True):
            row[[numbers[tag] for tag in _tags(entry.label)]] = 1

    def label(self, index: int) -> Any:
        return self.labels[index].astype(np.float32)


def read_tagged_splits(config: DataConfig, class_names: list[str] | None, for_training: bool) -> Splits:
    """As `read_splits` does for images of one class each."""
    if config.name == CUSTOM:
        return read_custom(config, class_names, for_training, multi_label=True)
    if config.name != "csv":
        raise InputError(f"data={config.name} gives each image one class; several need data=csv or data={CUSTOM}")
    root = existing_root(config.root)
    purpose: Purpose = "train" if for_training else "validate" if config.held_out else "score"
    catalogue = read_label_lists(root, purpose, config.images, config.label_column, parse=partial(_parse, config))
    report_unreadable(catalogue.problems)
    train, validation = catalogue.train, catalogue.validation
    found = {tag for entry in (*train, *(validation or ())) for tag in _tags(entry.label)}
    names = class_names or config.label_columns or sorted(found, key=numeric_order)
    if unknown := sorted(found - set(names)):
        raise InputError(f"data.root {root} has classes that the model does not know: {first_few(unknown)}")
    if validation is None and purpose == "score":
        logger.info("%s has no validation split: scoring all of it", root)
        validation = train
    elif validation is None:
        held = hold_out([os.path.basename(entry.path) for entry in train], config.val_fraction)
        logger.info(
            "%s has no validation split: holding out %d of %d images, with a fixed seed", root, len(held), len(train)
        )
        train, validation = (
            [entry for at, entry in enumerate(train) if at not in held],
            [train[at] for at in sorted(held)],
        )
    for use, entries in {"train on": train if for_training else None, "score": validation}.items():
        if entries is not None and not any(_tags(entry.label) for entry in entries):
            raise nothing_left(f"data.root {root} has no labelled images to {use}", catalogue.problems)
    if for_training:
        _report(names, train, validation)
    return Splits(
        TaggedImages(train if for_training else [], names), TaggedImages(validation, names), names, catalogue.problems
    )


def _report(names: list[str], train: list[Entry], validation: list[Entry]) -> None:
    counts = [len(_tags(entry.label)) for entry in (*train, *validation)]
    logger.info(
        "%d classes, %d training and %d validation images; %.1f labels to an image, and %d with none",
        *(len(names), len(train), len(validation), np.mean(counts), counts.count(0)),
    )
    if max(counts) == 1:
        logger.warning(
            "no image has two labels; if something else than , ; or | divides them, set data.label_separator"
        )
    warn_of_odd_classes(names, len(counts))
    if untrained := sorted(set(names) - {tag for entry in train for tag in _tags(entry.label)}):
        logger.warning("classes with no images to train on: %s", first_few(untrained))


def _tags(label: str) -> list[str]:
    return label.split(_MARK)[1:-1]


def _parse(config: DataConfig, path: Path, label_column: str | None) -> list[Row]:
    """A file's rows are joined, so a list may also give one label to a row."""
    columns = config.label_columns or []
    first, others = columns[0] if columns else label_column, columns[1:]
    rows = parse_list(path, first, path_column=config.path_column, folder=config.images, more_columns=others)
    if not any(row.has_label_cell for row in rows):
        raise InputError(f"{path} has no labels: each row needs a path, and its labels as in cat;dog")
    tags: dict[str, set[str]] = defaultdict(set)
    failed = {row.path for row in rows if not row.label and row.label_cells[0]}  # a failed lookup is not "no labels"
    for row in rows:
        if row.path not in failed:
            tags[row.path].update(_marked(path, row, columns) if columns else _split(row.label, config.label_separator))
    labels = {file: _MARK.join(["", *sorted(each), ""]) for file, each in tags.items()}
    return [replace(row, label=labels.get(row.path, "")) for row in rows]


def _split(cell: str, separator: str | None) -> list[str]:
    if listed := re.fullmatch(r"\[(.*)\]", cell, re.DOTALL):  # as pandas saves a list
        parts = ["".join(part) for part in re.findall(r"'([^']*)'|\"([^\"]*)\"|([^,\s][^,]*)", listed[1])]
    else:
        parts = cell.split(separator) if separator else re.split("[,;|]", cell)
    return [tag for part in parts if (tag := part.strip().replace(_MARK, " "))]


def _marked(path: Path, row: Row, columns: list[str]) -> list[str]:
    for column, cell in zip(columns, row.label_cells, strict=True):
        if not (_PRESENT.fullmatch(cell) or _ABSENT.fullmatch(cell)):
            raise InputError(f"{path}, line {row.line}: {column} must be 1 or 0, got {cell!r}")
    return [column for column, cell in zip(columns, row.label_cells, strict=True) if _PRESENT.fullmatch(cell)]
