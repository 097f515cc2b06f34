"""Makes the names of files and classes safe to print."""

import re

# Control characters, line separators, overrides of the writing direction, and bytes of a name that is not UTF-8.
_NOT_TEXT = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(name: str) -> str:
    """Spell out, as Python does, each character that a terminal would obey or could not be sent."""
    return _NOT_TEXT.sub(lambda found: repr(found[0])[1:-1], name)


def printable_lines(message: str, encoding: str | None = None) -> str:
    """The same for a message that keeps its line breaks, and for whatever a stream of this encoding lacks."""
    encoding = encoding or "utf-8"
    return "\n".join(map(printable, message.split("\n"))).encode(encoding, "backslashreplace").decode(encoding)
