"""Reads the names of a data set's classes, and the colours that stand for them in its masks."""

import re
from dataclasses import dataclass, field
from pathlib import Path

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
_NUMBERED = re.compile(rf"(\d{{1,5}})(?:\.0+|[.)])?{_APART}+(.+)")
_NO_ENTRY = rf"{_APART}*|#(\s.*)?|sep=."
_LONGEST_LINE, _HEADER_LINES = 1000, 5
_CHANNELS = ("r", "g", "b", "red", "green", "blue")
_COLUMNS = {
    *("id", "idx", "index", "number", "value", "pixel", "class", "classes", "label", "name", "names", "category"),
    *(*_CHANNELS, "rgb", "hex", "color", "colour"),
}


@dataclass(frozen=True)
class ClassList:
    path: Path | None
    names: list[str]  # in the order of their numbers
    colours: dict[int, str] = field(default_factory=dict)  # each one's code, and the name that it stands for
    first_number: int = 0  # as the file counts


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
    return ClassList(first.path, first.names, colours, first.first_number)


def read_class_list(path: Path) -> ClassList:
    """A line has a name, which may follow its number. In a colour table, a line also starts or ends with a colour."""
    if not path.is_file():
        raise FileNotFoundError(f"data.classes {path} is not a file")
    lines = _entries(path)
    parts = [_take_colour(path, number, line) for number, line in lines]
    codes = [code for code, _ in parts if code is not None]
    if codes and (plain := next((each for each, (code, _) in zip(lines, parts, strict=True) if code is None), None)):
        raise InputError(f"{path}, line {plain[0]}: {plain[1]!r} has no colour such as 128,64,0, as other lines do")
    texts = [text or str(place) for place, (_, text) in enumerate(parts)]
    numbers, names = _take_numbers(texts) or (None, [_tidy(text) for text in texts])
    colours: dict[int, str] = {}
    for place, ((line, _), name) in enumerate(zip(lines, names, strict=True)):
        if codes and colours.setdefault(codes[place], name) != name:
            raise InputError(f"{path}, line {line}: {describe_code(codes[place])} is {colours[codes[place]]!r} already")
        if not codes and name in names[:place]:
            raise InputError(f"{path}, line {line}: the class {name!r} is listed twice")
    if numbers is None:
        return ClassList(path, list(dict.fromkeys(names)), colours)
    named = dict(zip(numbers, names, strict=True))
    if 254 not in named:
        named.pop(255, None)  # the usual value of unlabelled pixels
    if max(named) >= MAX_CLASSES:
        raise InputError(f"{path} has the class number {max(named)}, and the limit is {MAX_CLASSES - 1}")
    return ClassList(path, [named.get(at, str(at)) for at in range(min(named), max(named) + 1)], colours, min(named))


def _entries(path: Path) -> list[tuple[int, str]]:
    """With their line numbers, and without comments, empty rows, a header and what is above that."""
    lines = enumerate(map(str.strip, read_text(path).splitlines()), 1)
    entries = [(number, line) for number, line in lines if not re.fullmatch(_NO_ENTRY, line)]
    if long := [number for number, line in entries if len(line) > _LONGEST_LINE]:
        raise InputError(f"{path}, line {long[0]} is too long for a class; write one a line")
    for place, (number, line) in enumerate(entries[:_HEADER_LINES]):
        words, below = re.findall(r"[^\W_]+", line.lower()), entries[place + 1 :]
        # Only a table has a header. In a list of names, "red label" is a class.
        if len(words) > 1 and set(words) <= _COLUMNS and all(re.search(r"\d|#", row) for _, row in below):
            if (order := "".join(word[0] for word in words if word in _CHANNELS)) not in "rgb":
                raise InputError(f"{path}, line {number}: the colours must be in the order r, g, b, not {order}")
            entries = below or entries
            break
    if not 0 < len(entries) <= MAX_CLASSES:
        raise InputError(f"{path} must list from 1 to {MAX_CLASSES} classes, one a line, and has {len(entries)}")
    return entries


def _take_colour(path: Path, number: int, line: str) -> tuple[int | None, str]:
    for form, base in _COLOUR_FORMS:
        if found := form.fullmatch(line):
            parts = [int(found[group], base) for group in range(1, 5) if group != form.groupindex["rest"]]
            if max(parts) > 255:
                raise InputError(f"{path}, line {number}: a colour's parts run from 0 to 255, got {parts}")
            return colour_code(*parts), _tidy(found["rest"])
    return None, line


def _take_numbers(texts: list[str]) -> tuple[list[int], list[str]] | None:
    """None unless every line starts with a number of its own, from 0 or 1. "10 cent" is a name."""
    found = [match for text in texts if (match := _NUMBERED.fullmatch(_tidy(text)))]
    numbers, names = [int(each[1]) for each in found], [_tidy(each[2]) for each in found]
    return (numbers, names) if len(set(numbers)) == len(set(names)) == len(texts) and min(numbers) <= 1 else None


def _tidy(text: str) -> str:
    """Without separators and quotes at its ends."""
    return re.sub(r"""^[\s,;:|="]+|[\s,;:|="]+$""", "", text)
