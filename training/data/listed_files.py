"""Finds the files that a label list names."""

import functools
import os
import unicodedata
from collections import defaultdict

from ...media.files.listing import list_entries
from .catalogue import Medium


class ListedFiles:
    """Lists made on Windows have backslashes, macOS spells accents with two characters, and some omit the suffix."""

    def __init__(self, folder: str, medium: Medium) -> None:
        self.folder, self._medium = folder, medium
        self._by_stem = functools.cache(self._index)

    def find(self, name: str) -> list[str]:
        """Several files fit only a name without a suffix."""
        forward = name.replace("\\", "/")
        for spelling in (name, unicodedata.normalize("NFC", forward), unicodedata.normalize("NFD", forward)):
            file = os.path.join(self.folder, spelling)
            if os.path.isfile(file) or (os.path.isdir(file) and self._medium.is_sample_folder(list_entries(file)[1])):
                return [_tidy(file)]
        return self._with_suffix(name)

    def lacks_only_its_suffix(self, name: str) -> bool:
        return bool(self._with_suffix(name))

    def _with_suffix(self, name: str) -> list[str]:
        parent, stem = os.path.split(os.path.join(self.folder, name.replace("\\", "/")))
        found = self._by_stem(parent).get(unicodedata.normalize("NFC", stem), ())
        return [_tidy(os.path.join(parent, file)) for file in found]

    def _index(self, folder: str) -> dict[str, list[str]]:
        names = defaultdict(list)
        for name in list_entries(folder)[1] if os.path.isdir(folder) else ():
            if self._medium.is_sample(name):
                names[unicodedata.normalize("NFC", os.path.splitext(name)[0])].append(name)
        return names


def _tidy(file: str) -> str:
    return file if ".." in file else os.path.normpath(file)  # behind a link, `..` is not the folder above
