"""Reads the names of a data set's classes, and the colours that stand for them in its masks."""

import csv
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from ....errors import InputError
from ....media.files.listing import list_entries
from ....media.files.text import read_text
from ....media.image.masks import colour_code, describe_code

MAX_CLASSES = 4096
BACKGROUND = "background"
# Under the names that common data sets and labelling tools give them. The first that is found sets the classes' order.
FILE_NAMES = (
    *("classes.txt", "class_names.txt", "classes.csv", "class_dict.csv", "labelmap.txt", "label_colors.txt"),
    *(f"{stem}.{suffix}" for stem in ("colors", "colours", "palette", "colormap") for suffix in ("txt", "csv")),
)

_APART = r"""[\s,;:|="']"""
_PART = r"(\d{1,3})(?:\.0+)?"
_TRIPLE = rf"(?:rgb)?[(\[]?\s*{_PART}{_APART}+{_PART}{_APART}+{_PART}\s*[)\]]?"
_HEX = r"#([0-9a-f]{2})([0-9a-f]{2})([0-9a-f]{2})"
_COLOUR_FORMS = [
    (re.compile(form, re.IGNORECASE), base)
    for colour, base in ((_HEX, 16), (_TRIPLE, 10))
    for form in (rf"(?P<rest>^|.*{_APART}){colour}{_APART}*", rf"{_APART}*{colour}(?P<rest>{_APART}.*)")
]
_NUMBERED = (
    re.compile(rf"(?P<number>\d{{1,5}})(?:\.0+|[.)])?{_APART}+(?P<name>.+)"),
    re.compile(r"(?P<name>.+)[,;:=\t]\s*(?P<number>\d{1,5})"),
)
_UNLABELLED = re.compile("void|ignore|unlabel|unknown", re.IGNORECASE)
# Of ITK-SNAP, and of 3D Slicer and FreeSurfer. Their colours are only for display.
_VIEWER_LINES = (
    re.compile(r'(\d{1,5})(?:\s+[\d.]+){6}\s+"(.+)"'),
    re.compile(r"(\d{1,5})\s+([^\d\s]\S*)(?:\s+\d{1,3}){4}"),
)
_WHOLE = re.compile(r"[0-9]{1,5}(\.0+)?")
_NO_ENTRY = rf"{_APART}*|#+(\s.*)?|sep=.|```.*"
_LONGEST_LINE, _HEADER_LINES = 1000, 5
_COLUMNS = {
    **dict.fromkeys(("id", "idx", "index", "number", "value", "pixel"), "number"),
    **dict.fromkeys(("class", "classes", "label", "category"), "class"),
    **dict.fromkeys(("name", "names"), "name"),
    **dict.fromkeys(("rgb", "hex", "color", "colour"), "colour"),
    **{word: word[0] for word in ("r", "g", "b", "red", "green", "blue")},
}


class _Row(NamedTuple):
    line: int
    name: str
    number: int | None
    colour: int | None


@dataclass(frozen=True)
class ClassList:
    path: Path | None
    names: list[str]  # in the order of their numbers
    colours: dict[int, str] = field(default_factory=dict)  # each one's code, and the name that it stands for
    first_number: int = 0  # as the file counts
    numbered: dict[int, str] = field(default_factory=dict)  # if the file gives the numbers

    @property
    def has_levels(self) -> bool:
        """Whether its numbers are levels of grey, as in 0, 128 and 255. Then `names` has no gaps."""
        return _are_levels(self.numbered)


def find_class_list(root: Path, given: str | None) -> ClassList | None:
    """Names and colours may be in one file or in two."""
    files = {name.lower(): root / name for name in list_entries(root)[1]}
    paths = [Path(given)] if given else [files[name] for name in FILE_NAMES if name in files]
    if not paths:
        return None
    first = read_class_list(paths[0])
    colours = first.colours or next(filter(None, (read_class_list(path).colours for path in paths[1:])), {})
    if colours and not set(colours.values()) & set(first.names):
        if len(colours) != len(first.names) or not all(name.isdecimal() for name in colours.values()):
            raise InputError(
                f"the colour table beside {paths[0]} has none of its classes; choose one with data.classes"
            )
        colours = dict(zip(colours, first.names, strict=True))  # a table of colours alone
    return replace(first, colours=colours)


def read_class_list(path: Path) -> ClassList:
    """Either a table with a header, or a class a line: its name, with or without its number and its colour."""
    if not path.is_file():
        raise FileNotFoundError(f"data.classes {path} is not a file")
    rows = _read_rows(path)
    if not 0 < len(rows) <= MAX_CLASSES:
        raise InputError(f"{path} must list from 1 to {MAX_CLASSES} classes, one a line, and has {len(rows)}")
    has_colours = any(row.colour is not None for row in rows)
    colours: dict[int, str] = {}
    named: dict[int, str] = {}
    for line, name, number, colour in rows:
        if has_colours and colour is None:
            raise InputError(f"{path}, line {line}: {name!r} has no colour such as 128,64,0, as other lines do")
        if colour is not None and colours.setdefault(colour, name) != name:
            raise InputError(f"{path}, line {line}: {describe_code(colour)} is {colours[colour]!r} already")
        if name not in named.values():
            if named.setdefault(len(named) if number is None else number, name) != name:
                raise InputError(f"{path}, line {line}: the number {number} is taken already")
        elif not has_colours:  # a class may have several colours
            raise InputError(f"{path}, line {line}: the class {name!r} is listed twice")
    if _are_levels(named) and len(named) > 1:
        follows_a_run = len(named) > 2 and sorted(named)[-2] < len(named)
        if follows_a_run or _UNLABELLED.search(named[255]):
            del named[255]  # the usual value of unlabelled pixels
    if max(named) >= MAX_CLASSES:
        raise InputError(f"{path} has the class number {max(named)}, and the limit is {MAX_CLASSES - 1}")
    first = min(*named, 1)
    numbered = dict(sorted(named.items())) if rows[0].number is not None else {}
    numbers = numbered if _are_levels(numbered) else range(first, max(named) + 1)
    return ClassList(path, [named.get(at, str(at)) for at in numbers], colours, first, numbered)


def _are_levels(named: dict[int, str]) -> bool:
    return max(named, default=0) == 255 and 254 not in named


def _read_rows(path: Path) -> list[_Row]:
    numbered = enumerate(map(str.strip, read_text(path).splitlines()), 1)
    lines = [(at, line) for at, line in numbered if not re.fullmatch(_NO_ENTRY, line)]
    if long := [at for at, line in lines if len(line) > _LONGEST_LINE]:
        raise InputError(f"{path}, line {long[0]} is too long for a class; write one a line")
    for form in _VIEWER_LINES:
        entries = [(at, line) for at, line in lines if not line.startswith("#")]
        rows = [_Row(at, found[2], int(found[1]), None) for at, line in entries if (found := form.fullmatch(line))]
        if rows and len(rows) == len(entries):
            return rows
    for place, (_, line) in enumerate(lines[:_HEADER_LINES]):  # a title may be above a header
        below = lines[place + 1 :]
        for delimiter in ",;\t|":
            columns = [_column(cell) for cell in _cells(line, delimiter)]
            if len(set(columns) - {None}) > 1:
                return [_table_row(path, at, columns, _cells(text, delimiter), n) for n, (at, text) in enumerate(below)]
        # In a plain list, "red label" is a class.
        if " " in line and all(map(_column, line.split())) and below and all(re.search(r"\d", row) for _, row in below):
            lines = below
            break
    parts = [_take_colour(path, at, line) for at, line in lines]
    texts = [text or str(place) for place, (_, text) in enumerate(parts)]
    classes = _take_numbers(texts) or [(text, None) for text in texts]
    return [_Row(at, *each, colour) for (at, _), each, (colour, _) in zip(lines, classes, parts, strict=True)]


def _cells(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]


def _column(heading: str) -> str | None:
    """Its last word decides, so that "class id" is a number."""
    kinds = [_COLUMNS.get(word) for word in re.findall(r"[^\W_]+", heading.lower())]
    return kinds[-1] if kinds and all(kinds) else None


def _table_row(path: Path, line: int, columns: list[str | None], cells: list[str], place: int) -> _Row:
    row = dict(reversed(list(zip(columns, [*cells, *[""] * len(columns)], strict=False))))
    if "name" in row and "number" not in row and _WHOLE.fullmatch(row.get("class", "")):
        row["number"] = row["class"]
    if "number" in row and not _WHOLE.fullmatch(row["number"]):
        raise InputError(f"{path}, line {line}: {row['number']!r} is no class number")
    number = int(float(row["number"])) if "number" in row else None
    written = ",".join(row.get(channel, "") for channel in "rgb") if "r" in row else row.get("colour")
    colour, rest = (None, "") if written is None else _take_colour(path, line, written)
    if written is not None and (colour is None or rest):
        raise InputError(f"{path}, line {line}: {written!r} is no colour such as 128,64,0 or #804000")
    name = row.get("name") or row.get("class") or row.get(None)  # None: the first column with an unknown heading
    return _Row(line, name or str(place if number is None else number), number, colour)


def _take_colour(path: Path, number: int, line: str) -> tuple[int | None, str]:
    for form, base in _COLOUR_FORMS:
        if found := form.fullmatch(line):
            parts = [int(found[group], base) for group in range(1, 5) if group != form.groupindex["rest"]]
            if max(parts) > 255:
                raise InputError(f"{path}, line {number}: a colour's parts run from 0 to 255, got {parts}")
            return colour_code(*parts), _tidy(found["rest"])
    return None, _tidy(line)


def _take_numbers(texts: list[str]) -> list[tuple[str, int | None]] | None:
    """None unless every line has a number of its own, from 0 or 1. "10 cent" is a name."""
    for form in _NUMBERED:
        found = [match for text in texts if (match := form.fullmatch(text))]
        names, numbers = [_tidy(each["name"]) for each in found], [int(each["number"]) for each in found]
        if len(set(numbers)) == len(set(names)) == len(texts) and min(numbers, default=0) <= 1:
            return list(zip(names, numbers, strict=True))
    return None


def _tidy(text: str) -> str:
    """Without separators and quotes at its ends."""
    return re.sub(r"""^[\s,;:|="]+|[\s,;:|="]+$""", "", text)
