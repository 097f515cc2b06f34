"""Reads one label list as a spreadsheet saves it, and settles which columns hold the paths, labels and splits."""

import csv
import io
import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ...errors import InputError
from ...media.files.text import read_text
from .catalogue import IMAGES, Medium, class_name
from .listed_files import ListedFiles

logger = logging.getLogger(__name__)

_DELIMITERS = ",;\t|"
_SAMPLED_ROWS = 200
# Headings, without case and punctuation.
_LABEL_HEADINGS = ("label", "labels", "labelname", "class", "classname", "category", "target")
_SPLIT_HEADINGS = ("split", "set", "subset", "partition")
_ROW_NUMBER_HEADINGS = ("", "id", "index", "imageid", "unnamed0")
_NO_LABEL = ("", "#N/A", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!")  # a failed lookup is not a class
_LIKE_A_PATH = re.compile(r"\w[/\\]\w|\w\.[A-Za-z]\w{1,3}$")

IsSample = Callable[[str], bool]


@dataclass(frozen=True)
class Row:
    line: int
    path: str
    label: str
    split: str | None
    has_label_cell: bool = False
    label_cells: tuple[str, ...] = ()  # as typed: the label, and those of `more_columns`


class _Record(NamedTuple):
    line: int
    cells: list[str]  # without the empty ones at the end
    width: int  # with them
    fault: str  # in its quotes

    def __call__(self, column: int | None) -> str:
        return self.cells[column] if column is not None and column < len(self.cells) else ""


@dataclass(frozen=True)
class _Columns:
    path: Path
    header: list[str] | None
    count: int

    def heading(self, column: int) -> str:
        return re.sub(r"[\W_]", "", self.header[column]).casefold() if self.header else ""

    def name(self, column: int) -> str:
        return f"column {column + 1}" + (f" ({self.header[column]})" if self.header and self.header[column] else "")

    def chosen(self, key: str, value: str) -> int:
        named = [column for column, cell in enumerate(self.header or ()) if cell.casefold() == value.casefold()]
        if named:
            return self.only(key, named)
        if value.isdecimal() and 1 <= int(value) <= self.count:
            return int(value) - 1
        has = f"its columns are {', '.join(self.header)}" if self.header else f"it has {self.count} and no header"
        raise InputError(f"{self.path} has no data.{key}_column {value!r}: {has}")

    def only(self, key: str, candidates: list[int]) -> int:
        if len(candidates) > 1:
            raise InputError(
                f"{self.path}: say which column holds the {key}s with data.{key}_column=NAME_OR_NUMBER; "
                f"it could be {' or '.join(map(self.name, candidates))}"
            )
        return candidates[0]


def parse_list(
    path: Path,
    label_column: str | None = None,
    medium: Medium = IMAGES,
    path_column: str | None = None,
    folder: str | None = None,
    more_columns: Sequence[str] = (),
) -> list[Row]:
    """`folder` is where the paths start, if not beside the list. In a list of nothing but paths, no row has a label."""
    text, files = read_text(path), ListedFiles(folder or str(path.parent), medium)
    for is_sample in (medium.is_sample, files.lacks_only_its_suffix):
        table = _read_table(path, text, is_sample)
        start = next((index for index, record in enumerate(table) if any(map(is_sample, record.cells))), None)
        if start is not None:
            break
    else:
        raise InputError(
            f"{path} names no {medium.noun}s: each row needs a file name such as {medium.example}, and a label; "
            f"a name without its suffix is looked for in {files.folder}, or in data.{medium.plural}=DIR"
        )
    with_files = _columns_with_files(table[start : start + _SAMPLED_ROWS], is_sample)
    while start and _LIKE_A_PATH.search(table[start - 1](with_files[0])):  # data, though its file is of another kind
        start -= 1
    # Titles and notes above the header fill a single cell.
    header = next((record.cells for record in reversed(table[:start]) if sum(map(bool, record.cells)) > 1), None)
    body = [record for record in table[start:] if record.cells != header]
    width = len(header) if header else min((len(record.cells) for record in body if len(record.cells) > 1), default=1)
    _check_rows(path, body, width, most=max(width, with_files[-1] + 1))

    columns = _Columns(path, header and header + [""] * (with_files[-1] + 1 - width), max(width, with_files[-1] + 1))
    label = None if label_column is None else columns.chosen("label", label_column)
    if path_column is None:
        file = columns.only("path", [column for column in with_files if column != label] or with_files)
    else:
        file = columns.chosen("path", path_column)
    if file == label:
        raise InputError(f"{path}: {columns.name(file)} cannot hold both the paths and the labels")
    free = [column for column in range(columns.count) if column not in (file, label, *with_files)]
    split = next((column for name in _SPLIT_HEADINGS for column in free if columns.heading(column) == name), None)
    if label is None:
        label = _label_column(columns, [column for column in free if column != split])

    taken = {role: at for role, at in (("paths", file), ("labels", label), ("splits", split)) if at is not None}
    more = [columns.chosen("label", name) for name in more_columns]
    if short := next((record for record in body if record.width <= max([*taken.values(), *more])), None):
        raise InputError(
            f"{path}, line {short.line} has {short.width} cell(s) where other rows have {columns.count}: "
            "check its separators, or remove it if it is a note"
        )
    logger.info("%s: %s", path, ", ".join(f"{role} from {columns.name(at)}" for role, at in taken.items()))
    return [
        Row(
            record.line,
            record(file),
            "" if record(label) in _NO_LABEL else class_name(record(label)),
            None if split is None else record(split).casefold(),
            label is not None,
            tuple(record(column) for column in (label, *more)),
        )
        for record in body
    ]


def _columns_with_files(sample: list[_Record], is_sample: IsSample) -> list[int]:
    """Those that name at least half as many files as any other."""
    width = max(len(record.cells) for record in sample)
    counts = [sum(is_sample(record(column)) for record in sample) for column in range(width)]
    return [column for column, count in enumerate(counts) if 2 * count >= max(counts)]


def _label_column(columns: _Columns, free: list[int]) -> int | None:
    named = [column for column in free if columns.heading(column) in _LABEL_HEADINGS]
    others = [column for column in free if not columns.header or columns.heading(column) not in _ROW_NUMBER_HEADINGS]
    return columns.only("label", named or others) if named or others else None


def _check_rows(path: Path, body: list[_Record], width: int, most: int) -> None:
    for record in body:
        if record.fault:
            raise InputError(f"{path}, line {record.line} {record.fault}")
        if len(record.cells) > most:
            raise InputError(
                f"{path}, line {record.line} has {len(record.cells)} cells where other rows have {width}: "
                "put quotes around a path or label that holds the separator, and a heading over each column"
            )


def _read_table(path: Path, text: str, is_sample: IsSample) -> list[_Record]:
    """The rows that hold anything."""
    lines = io.StringIO(text, newline="").readlines()

    def records(delimiter: str, limit: int | None) -> list[_Record]:
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        table, above = [], 0
        try:
            for row in islice(reader, limit):
                cells = [cell.strip() for cell in row]
                while cells and not cells[-1]:
                    cells.pop()
                if cells:
                    fault = _quoting_fault("".join(lines[above : reader.line_num]), delimiter)
                    table.append(_Record(above + 1, cells, len(row), fault))
                above = reader.line_num
        except csv.Error as error:
            if limit is None:
                raise InputError(
                    f"{path}, line {above + 1} cannot be read as CSV; is a quote unclosed? {error}"
                ) from error
        return table

    def fit(delimiter: str) -> int:
        sample = records(delimiter, _SAMPLED_ROWS)
        return sum(len(record.cells) > 1 and any(map(is_sample, record.cells)) for record in sample)

    if not fit(delimiter := max(_DELIMITERS, key=fit)) and (table := _split_at_last_space(lines, is_sample)):
        return table
    table = records(delimiter, None)
    for record in table:
        if any("\n" in cell and any(map(is_sample, re.split(f"[\r\n{_DELIMITERS}]", cell))) for cell in record.cells):
            raise InputError(f"{path}, line {record.line} opens a quote that runs over the rows below it")
    return table


def _split_at_last_space(lines: list[str], is_sample: IsSample) -> list[_Record]:
    """A list of `cat/1.jpg 3`, as Caffe's and OpenMMLab's are. Empty if the lines are not of that form."""
    rows = [(number, line.strip()) for number, line in enumerate(lines, 1) if line.strip()]
    if not any(not is_sample(row) and is_sample(row.rsplit(None, 1)[0]) for _, row in rows[:_SAMPLED_ROWS]):
        return []
    split = [(number, [row] if is_sample(row) else row.rsplit(None, 1)) for number, row in rows]
    return [_Record(number, cells, len(cells), "") for number, cells in split]


def _quoting_fault(row: str, delimiter: str) -> str:
    """A lenient reader would drop such a quote in silence. A strict one also refuses spaces after a quote."""
    if '"' not in row:
        return ""
    tidy = re.sub(rf'" +(?=[{re.escape(delimiter)}\r\n]|$)', '"', row)
    try:
        list(csv.reader(io.StringIO(tidy, newline=""), delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        return 'has a quote that is not closed at the end of its cell; inside quotes, write a quote as ""'
    return ""
