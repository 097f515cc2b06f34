"""Label lists: a row for each image or video, with its path and its class, as a spreadsheet saves them."""

import csv
import io
import logging
import os
import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from ...errors import InputError
from ...media.files.listing import list_entries
from ...media.files.text import read_text
from .catalogue import IMAGES, Catalogue, Entry, Medium, class_name
from .problems import first_few
from .splitting import TRAIN_NAMES, VALIDATION_NAMES, Purpose

logger = logging.getLogger(__name__)

_DELIMITERS = ",;\t|"
_SAMPLED_ROWS = 200
# Headings, in order of preference, without case and punctuation.
_LABEL_HEADINGS = ("label", "labels", "labelname", "class", "classname", "category", "target")
_SPLIT_HEADINGS = ("split", "set", "subset", "partition")
_ROW_NUMBER_HEADINGS = ("", "id", "index", "imageid", "unnamed0")
_NO_LABEL = ("", "#N/A", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!")  # a failed lookup is not a class
_WHOLE_NUMBER = re.compile(r"(-?[0-9]+)(?:[.,]0+)?")


@dataclass(frozen=True)
class Row:
    line: int
    path: str
    label: str
    split: str | None


def read_label_lists(
    root: Path,
    purpose: Purpose,
    images: str | None,
    label_column: str | None,
    medium: Medium = IMAGES,
    parse: Callable[[Path, str | None], list[Row]] | None = None,
) -> Catalogue:
    """`root` is a list, or a folder with one list or with train.csv and val.csv."""
    if images and not os.path.isdir(images):
        raise FileNotFoundError(f"data.{medium.plural} {images} is not a folder")
    catalogue, parse = Catalogue(root, medium=medium), parse or parse_list
    first, second = _find_lists(root, medium)
    train, validation = _divide(first, parse(first, label_column), medium)
    if second is not None and validation is None:
        validation = parse(second, label_column)
        if not any(row.label for row in validation):
            logger.warning("%s has no labels, so it cannot be scored", second)
            validation = None
    else:
        second = first
    if purpose == "train" or validation is None:
        catalogue.train = _entries(first, train, images, catalogue)
    if validation is not None:
        catalogue.validation = _entries(second, validation, images, catalogue)
        if shared := {entry.path for entry in catalogue.train} & {entry.path for entry in catalogue.validation}:
            logger.warning("%d %s(s) are in both splits: %s", len(shared), medium.noun, first_few(sorted(shared)))
    return catalogue


def parse_list(path: Path, label_column: str | None = None, medium: Medium = IMAGES) -> list[Row]:
    is_sample = medium.is_sample
    table = _read_table(path, is_sample)
    start = next((index for index, (_, cells) in enumerate(table) if any(map(is_sample, cells))), None)
    if start is None:
        raise InputError(
            f"{path} names no {medium.noun}s: each row needs a file name such as {medium.example}, and a label"
        )
    sample = [cells for _, cells in table[start : start + _SAMPLED_ROWS]]
    counts = [
        sum(column < len(cells) and is_sample(cells[column]) for cells in sample)
        for column in range(max(map(len, sample)))
    ]
    path_column = counts.index(max(counts))

    def is_row(cells: list[str]) -> bool:  # of data, though its file is of another kind
        return path_column < len(cells) and bool(re.search(r"\w[/\\]\w|\w\.[A-Za-z]\w{1,3}$", cells[path_column]))

    while start and is_row(table[start - 1][1]):
        start -= 1
    # Titles and notes above the header fill a single cell.
    header = next((cells for _, cells in reversed(table[:start]) if sum(map(bool, cells)) > 1), None)
    body = [(line, cells) for line, cells in table[start:] if cells != header]
    width = len(header) if header else min((len(cells) for _, cells in body if len(cells) > 1), default=1)
    if ragged := next(((line, cells) for line, cells in body if len(cells) > max(width, path_column + 1)), None):
        raise InputError(
            f"{path}, line {ragged[0]} has {len(ragged[1])} cells where other rows have {width}: "
            "put quotes around a path or label that holds the separator, and a heading over each column"
        )
    headings = [re.sub(r"[\W_]", "", cell).casefold() for cell in header or [""] * width]
    split = next((headings.index(name) for name in _SPLIT_HEADINGS if name in headings), None)
    others = [column for column in range(width) if column not in (path_column, split)]
    label = _label_column(path, header, headings, others, label_column)

    def cell(cells: list[str], column: int | None) -> str:
        return cells[column] if column is not None and column < len(cells) else ""

    labels = [cell(cells, label) for _, cells in body]
    labels = ["" if text in _NO_LABEL else class_name(text) for text in labels]
    if all(_WHOLE_NUMBER.fullmatch(text) for text in labels if text):  # a column with a gap is saved as 1.0
        labels = [_WHOLE_NUMBER.sub(r"\1", text) for text in labels]
    return [
        Row(line, cell(cells, path_column), text, None if split in (None, label) else cell(cells, split).casefold())
        for (line, cells), text in zip(body, labels, strict=True)
    ]


def _find_lists(root: Path, medium: Medium) -> tuple[Path, Path | None]:
    if not root.is_dir():
        return root, None
    files = [name for name in list_entries(root)[1] if name.lower().endswith(medium.list_suffixes)]
    by_stem = {Path(name).stem.lower(): root / name for name in files}
    train, validation = (
        next((by_stem[name] for name in names if name in by_stem), None) for names in (TRAIN_NAMES, VALIDATION_NAMES)
    )
    if train:
        return train, validation
    if len(files) != 1:
        raise InputError(
            f"data.root {root} must hold train.csv or a single label list, but has {first_few(files) or 'no .csv file'}"
            "; data.root can also name the list itself"
        )
    return root / files[0], None


def _read_table(path: Path, is_sample: Callable[[str], bool]) -> list[tuple[int, list[str]]]:
    """The rows that hold anything, with their line numbers, and without empty cells at their ends."""
    text = read_text(path)

    def rows(delimiter: str, limit: int | None) -> list[tuple[int, list[str]]]:
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
        table = []
        line = 1
        try:
            for cells in islice(reader, limit):
                cells = [cell.strip() for cell in cells]
                while cells and not cells[-1]:
                    cells.pop()
                if cells:
                    table.append((line, cells))
                line = reader.line_num + 1
        except csv.Error as error:
            if limit is None:
                raise InputError(f"{path}, line {line} cannot be read as CSV; is a quote unclosed? {error}") from error
        return table

    def fit(delimiter: str) -> int:
        return sum(len(cells) > 1 and any(map(is_sample, cells)) for _, cells in rows(delimiter, _SAMPLED_ROWS))

    table = rows(max(_DELIMITERS, key=fit), None)
    for line, cells in table:
        if any("\n" in cell and any(map(is_sample, re.split(f"[\r\n{_DELIMITERS}]", cell))) for cell in cells):
            raise InputError(f"{path}, line {line} opens a quote that runs over the rows below it")
    return table


def _label_column(
    path: Path, header: list[str] | None, headings: list[str], others: list[int], chosen: str | None
) -> int | None:
    """None if the list has nothing but paths."""
    columns = f"its columns are {', '.join(header)}" if header else f"it has {len(headings)} columns and no header"
    if chosen is not None:
        if header and chosen.casefold() in (folded := [cell.casefold() for cell in header]):
            return folded.index(chosen.casefold())
        if chosen.isdecimal() and 1 <= int(chosen) <= len(headings):
            return int(chosen) - 1
        raise InputError(f"{path} has no data.label_column {chosen!r}: {columns}")
    named = next(([i for i in others if headings[i] == name] for name in _LABEL_HEADINGS if name in headings), [])
    candidates = named or [column for column in others if not header or headings[column] not in _ROW_NUMBER_HEADINGS]
    if len(candidates) > 1:
        raise InputError(f"{path}: say which column holds the labels with data.label_column=NAME_OR_NUMBER; {columns}")
    return candidates[0] if candidates else None


def _divide(path: Path, rows: list[Row], medium: Medium) -> tuple[list[Row], list[Row] | None]:
    if not any(row.label for row in rows):
        raise InputError(
            f"{path} has no labels: each row needs a {medium.noun}'s path, a comma or semicolon, and a label"
        )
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
    folder = images or str(path.parent)
    seen: dict[str, Row] = {}
    entries: list[Entry] = []
    repeats = 0
    for row in rows:
        where = f"{path}, line {row.line}"
        if not row.path or not row.label:
            catalogue.problems.append(f"{where}: {f'{row.path} has no label' if row.path else 'no file is named'}")
        elif (file := _locate(folder, row.path, catalogue.medium)) is None:
            hint = "" if images or entries else f" (data.{catalogue.medium.plural}=DIR says where the paths start)"
            catalogue.problems.append(f"{where}: there is no file {row.path} in {folder}{hint}")
        elif (earlier := seen.setdefault(file, row)) is not row:
            if earlier.label != row.label:
                raise InputError(f"{where} labels {row.path} {row.label!r}, but line {earlier.line} {earlier.label!r}")
            repeats += 1
        elif catalogue.usable(file):
            entries.append(Entry(file, row.label))
    if repeats:
        logger.info("%s: %d repeated row(s) count once", path, repeats)
    return entries


def _locate(folder: str, name: str, medium: Medium) -> str | None:
    """Lists made on Windows have backslashes, and macOS spells accents in file names with two characters."""
    forward = name.replace("\\", "/")
    for spelling in (name, unicodedata.normalize("NFC", forward), unicodedata.normalize("NFD", forward)):
        file = os.path.join(folder, spelling)
        if os.path.isfile(file) or (os.path.isdir(file) and medium.is_sample_folder(list_entries(file)[1])):
            return os.path.normpath(file) if ".." not in spelling else file
    return None
