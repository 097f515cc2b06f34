"""Reads the `dataset.json` of the Medical Decathlon and of nnU-Net, in both of its forms."""

import json
import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ....errors import InputError
from ....media.files.text import read_text
from ....media.volume.names import is_volume

logger = logging.getLogger(__name__)

Listed = tuple[list[Path], Path]  # an image's files, and its labels


@dataclass(frozen=True)
class DatasetFacts:
    """Whatever the file leaves out is empty."""

    class_names: dict[int, str] = field(default_factory=dict)  # by the value in the label files
    ignored: int | None = None
    modalities: list[str] = field(default_factory=list)
    training: list[Listed] = field(default_factory=list)
    validation: list[Listed] = field(default_factory=list)


def read_dataset_json(path: Path) -> DatasetFacts:
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno} is not valid JSON: {error.msg}") from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply") from None
    if not isinstance(content, dict):
        raise InputError(f'{path} must hold an object with keys such as "labels"')
    content = {key.strip().lower(): value for key, value in content.items()}
    if not is_volume(ending := f".{str(content.get('file_ending') or 'nii').strip().lstrip('.')}"):
        raise InputError(f"{path} is of {ending} files; convert them to NIfTI (.nii.gz)")
    names = _class_names(path, content)
    ignored = next((value for value, name in names.items() if name == "ignore"), None)
    modalities = _numbered(path, content, "channel_names" if "channel_names" in content else "modality")
    return DatasetFacts(
        {value: name for value, name in names.items() if value != ignored},
        ignored,
        list(modalities.values()),
        *(_listed(path, content, key) for key in ("training", "validation")),
    )


def _class_names(path: Path, content: dict[str, Any]) -> dict[int, str]:
    """The Decathlon and nnU-Net 1 give the name of each value. nnU-Net 2 gives the value, or values, of each name."""
    labels = content.get("labels")
    if not isinstance(labels, dict) or all(_whole(key) is not None for key in labels):
        return _numbered(path, content, "labels")
    regions = {}
    for name, given in labels.items():
        values = [_whole(each) for each in (given if isinstance(given, list) else [given])]
        if None in values:
            raise InputError(f'{path}: under "labels", {name!r} needs a whole number, and has {given!r}')
        regions[name.strip()] = {value for value in values if value is not None}
    by_size, names = sorted(regions, key=lambda name: len(regions[name])), dict[int, str]()
    for name in by_size:
        if not (own := regions[name] - names.keys()) and len(regions[name]) == 1:
            raise InputError(f'{path}: under "labels", {name!r} has the value of {names[min(regions[name])]!r}')
        names |= {value: name if len(regions[name]) == 1 else f"{name} ({value})" for value in own}
    if by_size and len(regions[by_size[-1]]) > 1:
        logger.warning("%s joins labels into regions; each label is trained and scored as a class of its own", path)
    return dict(sorted(names.items()))


def _numbered(path: Path, content: dict[str, Any], key: str) -> dict[int, str]:
    given = content.get(key) or {}
    given = [given] if isinstance(given, str) else given
    entries = given.items() if isinstance(given, dict) else enumerate(given) if isinstance(given, list) else [("", "")]
    names = {}
    for text, name in entries:
        if (number := _whole(text)) is None or isinstance(name, dict | list):
            raise InputError(f'{path}: "{key}" must pair numbers with names, as in {{"0": "name"}}')
        names[number] = str("" if name is None else name).strip() or str(number)
    return dict(sorted(names.items()))


def _whole(value: Any) -> int | None:
    try:
        return int(float(value)) if float(value).is_integer() else None
    except (TypeError, ValueError, OverflowError):
        return None


def _listed(path: Path, content: dict[str, Any], key: str) -> list[Listed]:
    entries, pairs = content.get(key) or [], []
    for number, entry in enumerate(entries if isinstance(entries, list) else [None], 1):
        image, label = (entry.get("image"), entry.get("label")) if isinstance(entry, dict) else (None, None)
        names = [*(image if image and isinstance(image, list) else [image]), label]
        if not all(isinstance(name, str) and name.strip() and "\0" not in name for name in names):
            raise InputError(f'{path}: entry {number} of "{key}" must name an "image" and a "label"')
        *images, labels = (path.parent / str(name).strip().replace("\\", "/") for name in names)
        pairs.append((images, labels))
    return pairs
