"""The files that a reader found, and how they become two splits with one class map."""

import io
import logging
import os
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL.Image import Image

from ... import moves
from ...errors import InputError
from ...media.files.listing import numeric_order
from ...media.image.images import UnreadableImage, is_image, read_image
from .label_checks import respellings, warn_of_odd_classes
from .labelled import LabelledImages, Splits
from .problems import first_few, nothing_left, report_unreadable
from .splitting import HELD_OUT_FRACTION, Purpose, hold_out

logger = logging.getLogger(__name__)


class Medium(NamedTuple):
    """What the samples are, and what messages call them."""

    noun: str
    plural: str  # also the `data` key that says where a list's paths start
    example: str
    is_sample: Callable[[str], bool]  # by a file's name
    is_sample_folder: Callable[[Sequence[str]], bool]  # by the names of its files
    list_suffixes: tuple[str, ...]


IMAGES = Medium("image", "images", "cat/1.jpg", is_image, lambda names: False, (".csv", ".tsv"))


class Entry(NamedTuple):
    """An image file, or `size` bytes at `offset` in an archive, where they are called `member`."""

    path: str
    label: str
    member: str = ""
    offset: int = 0
    size: int = 0


@dataclass
class Catalogue:
    """`validation` is None where the data has no split. Then `train` holds all of it."""

    root: Path
    train: list[Entry] = field(default_factory=list)
    validation: list[Entry] | None = None
    problems: list[str] = field(default_factory=list)
    medium: Medium = IMAGES

    def usable(self, path: str) -> bool:
        """Whether the file is there and has content. If not, that is recorded."""
        try:
            if os.stat(path).st_size or os.path.isdir(path):
                return True
            self.problems.append(f"{path} is empty")
        except OSError as error:
            self.problems.append(f"{path}: {error.strerror}")
        return False


class PackedNames:
    """Strings in one buffer. Reading a list of them would copy its pages into every forked loader worker."""

    def __init__(self, names: Iterable[str]) -> None:
        encoded = [name.encode(errors="surrogatepass") for name in names]
        self._buffer = b"".join(encoded)
        self._starts = np.cumsum([0, *map(len, encoded)])

    def __getitem__(self, index: int) -> str:
        return self._buffer[self._starts[index] : self._starts[index + 1]].decode(errors="surrogatepass")


class StoredImages:
    """Decodes an image when it is asked for, and raises `UnreadableImage` if that fails."""

    def __init__(self, entries: Sequence[Entry], class_numbers: Mapping[str, int]) -> None:
        self.paths = PackedNames(entry.path for entry in entries)
        self.members = PackedNames(entry.member for entry in entries)
        self.offsets = np.array([entry.offset for entry in entries], np.int64)
        self.sizes = np.array([entry.size for entry in entries], np.int64)
        self.labels = np.array([class_numbers[entry.label] for entry in entries], np.int64)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Image, int]:
        return self.read(index)

    def label(self, index: int) -> Any:
        return int(self.labels[index])

    def name(self, index: int) -> str:
        return f"{member} in {self.paths[index]}" if (member := self.members[index]) else self.paths[index]

    def read(self, index: int, sufficient_side: int | None = None) -> tuple[Image, int]:
        label, path, member = self.label(index), self.paths[index], self.members[index]
        if not member:
            return read_image(path, None, sufficient_side), label
        try:
            with open(path, "rb") as archive:
                archive.seek(int(self.offsets[index]))
                content = archive.read(int(self.sizes[index]))
        except OSError as error:
            raise UnreadableImage(f"{member} in {path}: {error.strerror}") from error
        return read_image(io.BytesIO(content), f"{member} in {path}", sufficient_side), label


def class_name(text: str) -> str:
    """macOS spells accents in folder names with two characters, and a name need not be valid UTF-8."""
    return unicodedata.normalize("NFC", text.encode(errors="surrogateescape").decode(errors="backslashreplace"))


def make_splits(
    catalogue: Catalogue,
    purpose: Purpose,
    class_names: Sequence[str] | None,
    store: Callable[[Sequence[Entry], Mapping[str, int]], LabelledImages] = StoredImages,
    val_fraction: float = HELD_OUT_FRACTION,
) -> Splits:
    """Labels are matched to `class_names` by name. Without them, the data's own classes are numbered in order."""
    root, problems, samples = catalogue.root, catalogue.problems, catalogue.medium.plural
    report_unreadable(problems)
    train, validation = catalogue.train, catalogue.validation
    if not train and (purpose == "train" or validation is None):
        use = "train on" if purpose == "train" else "score"
        raise nothing_left(f"data.root {root} has no labelled {samples} to {use}", problems)
    labels = {entry.label for entries in (train, validation or ()) for entry in entries}
    names = sorted(labels, key=numeric_order) if class_names is None else list(class_names)
    spelt = respellings(labels, set(names))
    if unknown := labels - set(names) - set(spelt):
        raise InputError(
            f"data.root {root} has {len(unknown)} class(es) that the model does not know: "
            f"{first_few(sorted(unknown, key=numeric_order))}; it knows {first_few(names)}"
        )
    if purpose == "train" and len(names) < 2:
        raise nothing_left(f"training needs two classes or more, but data.root {root} has only {names[0]!r}", problems)
    if purpose == "train":
        warn_of_odd_classes(names, len(train) + len(validation or ()))

    if validation is not None and purpose == "train" and val_fraction != HELD_OUT_FRACTION:
        logger.warning("data.val_fraction has no effect, since %s has a validation split", root)
    if validation is None and purpose == "score":
        logger.info("%s has no validation split: scoring all of it", root)
        validation = train
    elif validation is None:
        train, validation = _hold_out(train, root, samples, val_fraction)
    if not validation:
        raise nothing_left(f"data.root {root} has no validation {samples}", problems)
    if purpose == "train":
        _check_classes(train, validation, root, samples)
        logger.info("%d classes, %d training and %d validation %s", len(names), len(train), len(validation), samples)
    numbers = {name: number for number, name in enumerate(names)}
    numbers |= {label: numbers[name] for label, name in spelt.items()}
    trained = store(train if purpose == "train" else [], numbers)
    return Splits(trained, store(validation, numbers), names, problems)


def _hold_out(entries: list[Entry], root: Path, samples: str, fraction: float) -> tuple[list[Entry], list[Entry]]:
    by_class: dict[str, list[int]] = defaultdict(list)
    for index, entry in enumerate(entries):
        by_class[entry.label].append(index)
    held: set[int] = set()
    for indices in by_class.values():
        # By file name alone, so that moving the data does not change the split.
        names = [entries[index].member or os.path.basename(entries[index].path) for index in indices]
        held.update(indices[position] for position in hold_out(names, fraction))
    if not held:
        raise InputError(f"data.root {root} has no validation split, and no class with two {samples} to make one from")
    logger.info(
        "%s has no validation split: holding out %s of each class (%d of %d %s), with a fixed seed",
        *(root, "a tenth" if fraction == 0.1 else f"{100 * fraction:g}%", len(held), len(entries), samples),
    )
    return [entry for index, entry in enumerate(entries) if index not in held], [entries[i] for i in sorted(held)]


def _check_classes(train: list[Entry], validation: list[Entry], root: Path, samples: str) -> None:
    trained, scored = ({entry.label for entry in entries} for entries in (train, validation))
    untrained = first_few(sorted(scored - trained, key=numeric_order))
    if not trained & scored:
        raise InputError(f"data.root {root}: none of the validation classes has training {samples}: {untrained}")
    if untrained:
        logger.warning("classes with validation %s but none to train on: %s", samples, untrained)
    spellings = defaultdict(list)
    for name in sorted(trained | scored):
        spellings[unicodedata.normalize("NFKC", name).casefold().strip(" .")].append(name)
    if twins := [" and ".join(names) for names in spellings.values() if len(names) > 1]:
        logger.warning("classes that look alike are kept apart: %s", first_few(twins))


__getattr__ = moves.attributes_of(__name__)
