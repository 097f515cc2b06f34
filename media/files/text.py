"""Decodes the text files that users give: class names, label lists and their like."""

import json
from pathlib import Path

from ...errors import InputError


def read_text(path: Path) -> str:
    return decode_text(path.read_bytes(), str(path))


def decode_text(content: bytes, name: str) -> str:
    """UTF-8 with or without a byte order mark, or the UTF-16 that Windows calls Unicode. `name` is for errors."""
    advice = 'is not UTF-8 text: save it as UTF-8 ("CSV UTF-8" in a spreadsheet)'
    try:
        text = content.decode(json.detect_encoding(content))  # as `json.loads` decodes bytes
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise InputError(f"{name}, line {line} {advice}") from None
    if "\0" in text:
        raise InputError(f"{name} {advice}")
    return text
