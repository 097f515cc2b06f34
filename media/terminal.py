"""Makes the names of files and classes safe to print. Commands and logs escape through this module alone."""

import logging
import re
import sys
from typing import TextIO

# Control characters, line separators, overrides of the writing direction, and bytes of a name that is not UTF-8.
_NOT_TEXT = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(name: str) -> str:
    """Spell out, as Python does, each character that a terminal would obey or could not be sent."""
    return _NOT_TEXT.sub(lambda found: repr(found[0])[1:-1], name)


def printable_lines(message: str, encoding: str | None = None) -> str:
    """The same for a message that keeps its line breaks, and for whatever a stream of this encoding lacks."""
    return encodable("\n".join(map(printable, message.split("\n"))), encoding)


def encodable(text: str, encoding: str | None) -> str:
    """Spell out only what the encoding lacks. For output that a program reads."""
    encoding = encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def show(message: str, stream: TextIO | None = None) -> None:
    """Print a message that may hold names, by default on standard output."""
    stream = stream or sys.stdout
    print(printable_lines(message, getattr(stream, "encoding", None)), file=stream, flush=True)


class PrintableFormatter(logging.Formatter):
    def __init__(self, layout: str, encoding: str | None) -> None:
        super().__init__(layout)
        self.encoding = encoding

    def format(self, record: logging.LogRecord) -> str:
        return printable_lines(super().format(record), self.encoding)
