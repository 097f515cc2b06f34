"""WebDataset shards, laid out as timm reads them.

timm's own reader is a stream: it repeats or misses validation samples across ranks, passes over damaged ones without
counting them, and cannot resume. Indexing the shards instead lets them be read like any folder.
"""

import json
import logging
import os
import re
import tarfile
from collections import defaultdict
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

import yaml

from ....errors import InputError
from ....media.files.listing import is_data, walk
from ....media.files.text import decode_text, read_text
from ....media.image.images import is_image
from ....ops.runtime import cache
from ..catalogue import Catalogue, Entry, class_name
from ..problems import first_few
from ..splitting import TRAIN_NAMES, VALIDATION_NAMES, Purpose

logger = logging.getLogger(__name__)

_CACHED_FROM = 64 * 2**20  # bytes of a shard whose index is worth keeping
_INDEX_VERSION = 2
_INFO_FILES = ("_info.json", "info.json", "_info.yaml", "info.yaml")
_TIMMS_IMAGES = ("jpg", "png", "webp")  # in its order of preference
_Sample = tuple[str, str, int, int]  # the image's name, its label, offset and size


def read_shards(root: Path, purpose: Purpose) -> Catalogue:
    shards, json_keys = _find_shards(root)
    train, validation = (
        next((name for name in names if name in shards), None) for names in (("", *TRAIN_NAMES), VALIDATION_NAMES)
    )
    if train is None and (validation is None or purpose == "train"):
        raise InputError(f"data.root {root} has no training shards, only {first_few(sorted(shards))}")
    if unused := [name for name in shards if name not in (train, validation)]:
        logger.info("%s: not reading the shards of %s", root, ", ".join(unused))
    catalogue = Catalogue(root)

    def entries(split: str) -> list[Entry]:
        logger.info("indexing %d shard(s)", len(shards[split]))
        found = []
        for shard in shards[split]:
            samples, problems = _cached_index(shard, json_keys.get(split))
            found += [Entry(shard, label, name, offset, size) for name, label, offset, size in samples]
            catalogue.problems += problems
        return found

    if train is not None and (purpose == "train" or validation is None):
        catalogue.train = entries(train)
    if validation is not None:
        catalogue.validation = entries(validation)
    return catalogue


def _find_shards(root: Path) -> tuple[dict[str, list[str]], dict[str, str]]:
    """Each split's shards, with "" for those of none, and the JSON field that a split takes its labels from."""
    if not root.is_dir():
        return {"": [str(root)]}, {}
    for info in (root / name for name in _INFO_FILES):
        if info.is_file():
            text = read_text(info)
            try:
                splits = (json.loads if info.suffix == ".json" else yaml.safe_load)(text)["splits"]
                return (
                    {name: [str(root / file) for file in split["filenames"]] for name, split in splits.items()},
                    {name: split["alt_label"] for name, split in splits.items() if split.get("alt_label")},
                )
            except (ValueError, KeyError, TypeError, AttributeError, yaml.YAMLError) as error:
                cause = " ".join(str(error).split())
                raise InputError(f"{info} must list each split's shards as splits.NAME.filenames: {cause}") from error
    shards = defaultdict(list)
    for folder, names in walk(root):
        for path in (os.path.join(folder, name) for name in names):
            if path.lower().endswith((".tar", ".tar.gz", ".tgz")):
                words = re.findall("[a-z]+", os.path.relpath(path, root).lower())
                shards[next((word for word in words if word in (*TRAIN_NAMES, *VALIDATION_NAMES)), "")].append(path)
    if not shards:
        raise InputError(f"data.root {root} holds no .tar shards")
    if "" in shards and shards.keys() & set(TRAIN_NAMES):
        raise InputError(f"data.root {root} has training shards, and others of no split: {first_few(shards[''])}")
    return shards, {}


def _cached_index(shard: str, json_key: str | None) -> tuple[list[_Sample], list[str]]:
    if shard.lower().endswith((".gz", ".tgz")):
        raise InputError(f"{shard} is compressed, so its samples cannot be reached at random: gunzip the shards")
    try:
        status = os.stat(shard)
        if status.st_size < _CACHED_FROM:
            return _index(shard, json_key)
        identity = (_INDEX_VERSION, os.path.abspath(shard), status.st_size, status.st_mtime_ns, json_key)
        return json.loads(cache.fetch("shard-index", identity, lambda: json.dumps(_index(shard, json_key)).encode()))
    except OSError as error:
        return [], [f"{shard}: {error.strerror}"]


def _index(shard: str, json_key: str | None) -> tuple[list[_Sample], list[str]]:
    samples: list[_Sample] = []
    problems = []
    groups: list[dict[str, tarfile.TarInfo]] = []
    with open(shard, "rb") as file:
        length = os.fstat(file.fileno()).st_size
        try:
            with tarfile.open(fileobj=file, mode="r:") as archive:
                last_key = None
                for member in archive:
                    parts = [part for part in member.name.split("/") if part not in (".", "..")]
                    if not member.isfile() or not all(map(is_data, parts)) or member.offset_data + member.size > length:
                        continue
                    stem, _, suffix = parts[-1].partition(".")  # a sample's files follow each other, and share the stem
                    if (key := (*parts[:-1], stem)) != last_key:
                        groups.append({})
                    groups[-1][suffix.lower()], last_key = member, key
                file.seek(archive.offset)
                whole = file.read(tarfile.BLOCKSIZE) == bytes(tarfile.BLOCKSIZE)  # tarfile mistakes damage for the end
        except tarfile.TarError:
            whole = False

        for group in groups:
            # A second dot usually marks a mask or a depth map, as in 1.seg.png.
            images = sorted((suffix for suffix in group if is_image(f".{suffix}")), key=lambda name: "." in name)
            image = next((group[suffix] for suffix in (*_TIMMS_IMAGES, *images) if suffix in group), None)
            sidecar = group.get("json") if json_key or "cls" not in group else group["cls"]
            label = None
            if sidecar is not None:
                file.seek(sidecar.offset_data)
                label = _label(file.read(sidecar.size), None if sidecar is group.get("cls") else json_key or "label")
            if image is not None and label is not None:
                samples.append((image.name, label, image.offset_data, image.size))
            elif image is not None:
                problems.append(f"{image.name} in {shard} has no label in a .cls file or a .json file beside it")
            elif label is not None and sidecar is not None:
                problems.append(f"{sidecar.name} in {shard} has no image beside it")
    if not whole:
        problems.append(f"{shard} is truncated, damaged or no tar file: it ends after {len(samples)} sample(s)")
    return samples, problems


def _label(content: bytes, json_key: str | None) -> str | None:
    """Numbers are read as timm reads them: 007 and 7.0 are the class 7, and a negative one marks no label."""
    try:
        text = decode_text(content, "the label")
        value = text if json_key is None else _field(json.loads(text), json_key)
    except (ValueError, KeyError, TypeError):
        return None
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if not isinstance(value, str | int):
        return None
    if isinstance(value, int) or re.fullmatch(r"\s*[+-]?[0-9]{1,18}\s*", value):
        return str(int(value)) if int(value) >= 0 else None
    return class_name(value.strip()) or None


def _field(record: Any, key: str) -> Any:
    """A slash leads into a nested object, unless it is part of a field's name."""
    return record[key] if key in record else reduce(getitem, key.split("/"), record)
