"""Finds a root's training and validation folders, or decides what to hold out where it has none."""

import hashlib
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from ... import moves
from ...errors import InputError
from ...media.files.listing import list_entries

logger = logging.getLogger(__name__)

# "train" reads both splits. The others read only what is scored: "validate" the split that training scored, and
# "score" the same, except that a root with no split is taken whole.
Purpose = Literal["train", "validate", "score"]

TRAIN_NAMES = ("train", "training")
VALIDATION_NAMES = ("val", "valid", "validation", "test", "testing")  # in order of preference
HELD_OUT_FRACTION = 0.1


def existing_root(root: str | Path | None) -> Path:
    if not root:
        raise InputError("say where the data is: data.root=PATH")
    path = Path(os.path.expanduser(root))
    if not path.exists():
        raise FileNotFoundError(f"data.root {path} does not exist")
    return path


def find_split_folders(root: Path) -> tuple[Path | None, Path | None]:
    """The training and the validation folder. With neither, `root` itself holds the data."""
    folders = {name.lower(): root / name for name in list_entries(root)[0]} if root.is_dir() else {}
    train, validation = (
        next((folders[name] for name in names if name in folders), None) for names in (TRAIN_NAMES, VALIDATION_NAMES)
    )
    if train is None and folders.keys() - set(VALIDATION_NAMES):
        return None, None  # "valid" beside "invalid" is a class
    if unused := [path.name for path in folders.values() if path not in (train, validation)]:
        logger.info("%s: not reading %s", root, ", ".join(unused))
    return train, validation


def hold_out(names: Sequence[str], fraction: float = HELD_OUT_FRACTION) -> set[int]:
    """The positions of that fraction of the names. Of two or more, at least one is held out and one is left.

    The draw is a hash of each name, so it is the same for any seed, order and machine.
    """
    count = min(max(1, round(len(names) * fraction)), len(names) - 1) if len(names) > 1 else 0
    draws = [hashlib.blake2b(name.encode(errors="surrogateescape"), digest_size=8).digest() for name in names]
    return set(sorted(range(len(names)), key=draws.__getitem__)[:count])


__getattr__ = moves.attributes_of(__name__)
