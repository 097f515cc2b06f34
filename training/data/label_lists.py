"""Label lists: a row for each image or video, with its path and its class. One or two of them make the splits."""

import logging
import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path, PureWindowsPath

from ...errors import InputError
from ...media.files.listing import list_entries
from .catalogue import IMAGES, Catalogue, Entry, Medium, class_name
from .label_checks import respellings
from .label_table import Row, parse_list
from .listed_files import ListedFiles
from .problems import first_few
from .splitting import TRAIN_NAMES, VALIDATION_NAMES, Purpose

logger = logging.getLogger(__name__)

_LIST_NAMES = ((*TRAIN_NAMES, "trainlist01"), (*VALIDATION_NAMES, "testlist01"))  # the last are UCF101's first split


def read_label_lists(
    root: Path,
    purpose: Purpose,
    images: str | None,
    label_column: str | None,
    medium: Medium = IMAGES,
    parse: Callable[[Path, str | None], list[Row]] | None = None,
    path_column: str | None = None,
) -> Catalogue:
    """`root` is a list, or a folder with one list or with train.csv and val.csv."""
    if images and not os.path.isdir(images):
        raise FileNotFoundError(f"data.{medium.plural} {images} is not a folder")
    catalogue = Catalogue(root, medium=medium)
    parse = parse or partial(parse_list, medium=medium, path_column=path_column, folder=images)
    first, second = _find_lists(root, medium)
    train, validation = _divide(first, _labelled(first, parse(first, label_column), medium))
    if second is not None and validation is None:
        validation = _labelled_like(train, second, parse(second, label_column))
    else:
        second = first
    if purpose == "train" or validation is None:
        catalogue.train = _entries(first, train, images, catalogue)
    if validation is not None:
        catalogue.validation = _entries(second, validation, images, catalogue)
        if shared := {entry.path for entry in catalogue.train} & {entry.path for entry in catalogue.validation}:
            logger.warning("%d %s(s) are in both splits: %s", len(shared), medium.noun, first_few(sorted(shared)))
    return catalogue


def _find_lists(root: Path, medium: Medium) -> tuple[Path, Path | None]:
    if not root.is_dir():
        return root, None
    names = list_entries(root)[1]
    files = [name for name in names if name.lower().endswith(medium.list_suffixes)]
    files = files or [name for name in names if name.lower().endswith(".txt")]  # beside a .csv, one is a README
    by_stem = {Path(name).stem.lower(): root / name for name in files}
    train, validation = (next((by_stem[name] for name in stems if name in by_stem), None) for stems in _LIST_NAMES)
    if train:
        return train, validation
    if len(files) != 1:
        raise InputError(
            f"data.root {root} must hold train.csv or a single label list, but has {first_few(files) or 'no .csv file'}"
            "; data.root can also name the list itself"
        )
    return root / files[0], None


def _folder(row: Row) -> str:
    return class_name(PureWindowsPath(row.path).parent.name)  # which splits at either slash


def _labelled(path: Path, rows: list[Row], medium: Medium) -> list[Row]:
    """A list of nothing but CLASS/FILE takes its labels from the folders."""
    if any(row.label for row in rows):
        return rows
    folders = {_folder(row) for row in rows if not row.has_label_cell} - {""}
    if len(folders) < 2 or {name.lower() for name in folders} <= {*TRAIN_NAMES, *VALIDATION_NAMES}:
        raise InputError(
            f"{path} has no labels: each row needs a path, a comma or semicolon, and a label, "
            f"or else a path through its class folder, such as {medium.example}"
        )
    logger.info("%s has no labels: taking the folder of each %s for its class", path, medium.noun)
    return [replace(row, label=_folder(row)) for row in rows]


def _labelled_like(train: list[Row], path: Path, rows: list[Row]) -> list[Row] | None:
    """The validation rows under the training list's labels, or None if nothing says which they have."""
    if any(row.label for row in rows):
        spelt = respellings({row.label for row in rows}, {row.label for row in train})
        return [replace(row, label=spelt.get(row.label, row.label)) for row in rows]
    pairs = {(_folder(row), row.label) for row in train if row.label}
    labels = dict(pairs)
    if len(labels) < len(pairs) or not any(_folder(row) in labels for row in rows):
        logger.warning("%s has no labels, so it cannot be scored", path)
        return None
    logger.info("%s has no labels: each file takes the one that its folder has in the training list", path)
    return [replace(row, label=labels.get(_folder(row), "")) for row in rows]


def _divide(path: Path, rows: list[Row]) -> tuple[list[Row], list[Row] | None]:
    if not any(row.split for row in rows):
        return rows, None
    for row in rows:
        if row.path and row.split not in (*TRAIN_NAMES, *VALIDATION_NAMES):
            raise InputError(f"{path}, line {row.line}: the split must be train, val or test, not {row.split!r}")
    present = {row.split for row in rows}
    # val, valid and validation are one split, and test serves only without it.
    scored = next((names for names in (VALIDATION_NAMES[:3], VALIDATION_NAMES[3:]) if present & set(names)), ())
    train = [row for row in rows if row.split in TRAIN_NAMES or not row.path]
    validation = [row for row in rows if row.split in scored and row.path]
    if unused := len(rows) - len(train) - len(validation):
        logger.info("%s: not reading the %d test row(s)", path, unused)
    return train, validation or None


def _entries(path: Path, rows: list[Row], images: str | None, catalogue: Catalogue) -> list[Entry]:
    files = ListedFiles(images or str(path.parent), catalogue.medium)
    seen: dict[str, Row] = {}
    entries: list[Entry] = []
    repeats = 0
    for row in rows:
        where = f"{path}, line {row.line}"
        if not row.path or not row.label:
            catalogue.problems.append(f"{where}: {f'{row.path} has no label' if row.path else 'no file is named'}")
        elif not (found := files.find(row.path)):
            hint = "" if images or entries else f" (data.{catalogue.medium.plural}=DIR says where the paths start)"
            catalogue.problems.append(f"{where}: there is no file {row.path} in {files.folder}{hint}")
        elif len(found) > 1:
            raise InputError(f"{where}: {row.path} could be {' or '.join(found)}; give its suffix")
        elif (earlier := seen.setdefault(file := found[0], row)) is not row:
            if earlier.label != row.label:
                raise InputError(f"{where} labels {row.path} {row.label!r}, but line {earlier.line} {earlier.label!r}")
            repeats += 1
        elif catalogue.usable(file):
            entries.append(Entry(file, row.label))
    if repeats:
        logger.info("%s: %d repeated row(s) count once", path, repeats)
    return entries
