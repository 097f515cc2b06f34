"""The names of NIfTI files, and nnU-Net's way to spread a volume over one file for each channel."""

import os
import re
from collections.abc import Container
from pathlib import Path

from ..files.listing import walk

_SUFFIX = re.compile(r"\.nii(\.gz)?$", re.IGNORECASE)
_CHANNEL = re.compile(r"(.+)_[0-9]{4}", re.DOTALL)


def is_volume(name: str) -> bool:
    return _SUFFIX.search(name) is not None


def stem(path: Path) -> str:
    return _SUFFIX.sub("", path.name) if is_volume(path.name) else path.stem


def without_channel(name: str) -> str:
    """The stem `liver_7_0001` is a channel of `liver_7`."""
    return found[1] if (found := _CHANNEL.fullmatch(name)) else name


def channel_stems(name: str, stems: Container[str]) -> list[str]:
    """Those of `name_0000`, `name_0001` and so on that there are, up to the first gap."""
    found: list[str] = []
    while (following := f"{name}_{len(found):04}") in stems:
        found.append(following)
    return found


def list_volumes(folder: str | os.PathLike[str]) -> list[Path]:
    """At any depth."""
    return [Path(parent, name) for parent, names in walk(folder) for name in names if is_volume(name)]
