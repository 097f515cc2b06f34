"""Lists the data under a folder, in an order that is the same on every machine."""

import os
import re
from collections.abc import Iterator
from os import PathLike

_LEFT_BY_SYSTEMS = frozenset(
    {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "Thumbs.db", "desktop.ini"}
)
VIDEO_SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".wmv", ".flv", ".ogv", ".3gp"),
    *(".mpg", ".mpeg", ".ts", ".mts", ".m2ts", ".mxf", ".y4m"),
)
CLIP_SUFFIXES = (*VIDEO_SUFFIXES, ".gif")
_NUMBER = re.compile(r"([0-9]+)")


def numeric_order(name: str) -> tuple[list[int | str], str]:
    """A sort key that puts 2 before 10 and ignores case."""
    parts = _NUMBER.split(name.lower())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


def is_data(name: str) -> bool:
    """False for the name of a hidden file or folder, and of what systems and archivers leave behind."""
    return not name.startswith(".") and name not in _LEFT_BY_SYSTEMS


def is_video(name: str) -> bool:
    return name.lower().endswith(CLIP_SUFFIXES)


def list_entries(folder: str | PathLike[str]) -> tuple[list[str], list[str]]:
    """The names of the subfolders and of the files that are data, in numeric order."""
    folders: list[str] = []
    files: list[str] = []
    with os.scandir(folder) as entries:
        for entry in entries:
            if is_data(entry.name):
                (folders if entry.is_dir() else files).append(entry.name)
    return sorted(folders, key=numeric_order), sorted(files, key=numeric_order)


def walk(folder: str | PathLike[str], parents: tuple[str, ...] = ()) -> Iterator[tuple[str, list[str]]]:
    """Yield each folder from `folder` down with the names of its files. Links are followed, except in a circle."""
    real = os.path.realpath(folder)
    if real in parents:
        return
    folders, files = list_entries(folder)
    yield os.fspath(folder), files
    for name in folders:
        yield from walk(os.path.join(folder, name), (*parents, real))
