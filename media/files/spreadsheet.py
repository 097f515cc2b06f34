"""Writes CSV in which a spreadsheet shows each name as it is, and calculates nothing."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_INTERPRETED = re.compile(
    r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20].*|[\t\r\n'].*"  # formulas, and the mark for text itself
    r"|[\s($]*\.?\d[\d\s.,:/%)+\-e]*([ap]m)?"  # 007, 1e5, 1-2, 3:30
    rf"|true|false|{_MONTH}[\s\-/]?\d+|\d+[\s\-/]?{_MONTH}",
    re.IGNORECASE | re.DOTALL,
)
_SHOWN_UNCHANGED = re.compile(r"0|[1-9][0-9]{0,10}")


def as_text(name: str) -> str:
    """Put an apostrophe before what would become a formula, a date or another number."""
    return f"'{name}" if _INTERPRETED.fullmatch(name) and not _SHOWN_UNCHANGED.fullmatch(name) else name


def write_csv(rows: Iterable[Sequence[str | float]]) -> str:
    """Strings are quoted, because some locales would split them at a semicolon."""
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerows([as_text(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
    return text.getvalue()
