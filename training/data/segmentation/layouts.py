"""Finds a data set's images, the mask of each, and its split: in plain folders, or as public sets come."""

import logging
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from torchvision.datasets import Cityscapes
from torchvision.models.segmentation import FCN_ResNet50_Weights

from ....errors import InputError
from ....media.files.listing import list_entries, walk
from ....media.files.text import read_text
from ....media.image.images import is_image, list_images
from ..problems import first_few
from ..splitting import VALIDATION_NAMES, find_split_folders

logger = logging.getLogger(__name__)

# In lower case and in order of preference.
IMAGE_FOLDERS = ("images", "image", "imgs", "img", "img_dir", "jpegimages", "leftimg8bit")
MASK_FOLDERS = ("masks", "mask", "segmentationclass", "gtfine", "labels", "label", "annotations", "ann_dir")
_MASK_ENDING = re.compile(r"[_.-](masks?|labels?|seg|segmentation|gt|ann|l|m)$")
_IMAGE_ENDING = re.compile(r"[_.-](image|img|sat|leftimg8bit)$")
_CITYSCAPES_ENDINGS = ("_gtfine_labelids", "_gtfine_labeltrainids")
_ADE20K_CLASSES = 150


@dataclass(frozen=True)
class Pair:
    name: str  # the image's path under the root
    image: Path
    masks: tuple[Path, ...]  # one, unless it is missing or in doubt


@dataclass(frozen=True)
class Layout:
    root: Path
    train: list[Pair]  # all of them, if there is no split
    validation: list[Pair] | None
    # What a public set says of itself:
    title: str | None = None
    class_names: list[str] | None = None
    first_label: int = 0
    labels: dict[int, int] = field(default_factory=dict)  # from its masks' values, if those are not the classes'


def find_layout(root: Path) -> Layout:
    if not root.is_dir():
        raise NotADirectoryError(f"data.root {root} is not a folder")
    if both := _image_and_mask_folders(root):
        return _recognised(_split_below(root, *both), both[1])
    train, validation = (folder and _image_and_mask_folders(folder) for folder in find_split_folders(root))
    if train or validation:
        pairs = [_pairs(root, *both) if both else None for both in (train, validation)]
        return Layout(root, pairs[0] or [], pairs[1])
    inner = list_entries(root)[0]  # an archive unpacks into a folder, or two
    inner = [name for name in inner if re.fullmatch(r"VOC20\d\d", name)][-1:] or inner
    if len(inner) == 1 and not (root / inner[0]).is_symlink() and inner[0].lower() not in IMAGE_FOLDERS:
        return find_layout(root / inner[0])
    raise InputError(
        f"{root} needs images/ beside masks/, labels/ or annotations/ with image files in it, and may have train/ and "
        f"val/ above or below those; it has {first_few(inner) or 'no folders'}"
        + (". For NIfTI volumes, use experiment=segment_volumes" if "imagesTr" in inner else "")
    )


def _image_and_mask_folders(parent: Path) -> tuple[Path, Path] | None:
    """Folders of the same names hold boxes as text in other kinds of set."""
    folders = {name.lower(): parent / name for name in list_entries(parent)[0]}
    images, masks = (
        next((folders[name] for name in names if name in folders and _has_images(folders[name])), None)
        for names in (IMAGE_FOLDERS, MASK_FOLDERS)
    )
    return (images, masks) if images and masks else None


def _has_images(folder: Path) -> bool:
    return any(is_image(name) for _, names in walk(folder) for name in names)


def _split_below(root: Path, images: Path, masks: Path) -> Layout:
    pairs = _pairs(root, images, masks)
    lists = root / "ImageSets" / "Segmentation"
    if (lists / "train.txt").is_file() or (lists / "val.txt").is_file():
        train, validation = (_listed(lists / f"{split}.txt", images, pairs) for split in ("train", "val"))
        return Layout(root, train or [], validation)
    folders = find_split_folders(images)
    if not any(folders):
        return Layout(root, pairs, None)
    train, validation = ([pair for pair in pairs if folder in pair.image.parents] for folder in folders)
    if loose := [pair.name for pair in pairs if pair.image.parent == images]:
        logger.warning("not reading %d image(s) that are in no split's folder: %s", len(loose), first_few(loose))
    if folders[1] and folders[1].name.lower() in VALIDATION_NAMES[3:] and not any(pair.masks for pair in validation):
        validation = []  # a test set, whose masks are not public
    return Layout(root, train, validation or None)


def _listed(file: Path, images: Path, pairs: list[Pair]) -> list[Pair] | None:
    if not file.is_file():
        return None
    known = {pair.image.relative_to(images).with_suffix("").as_posix(): pair for pair in pairs}
    names = dict.fromkeys(filter(None, map(str.strip, read_text(file).splitlines())))
    absent = {name: images / f"{name}.jpg" for name in names if name not in known}
    return [known.get(name) or Pair(f"{images.name}/{name}.jpg", absent[name], ()) for name in names]


def _pairs(root: Path, images: Path, masks: Path) -> list[Pair]:
    """A mask is in its image's subfolder, or else directly in `masks`."""
    exact: dict[tuple[str, str], list[Path]] = defaultdict(list)
    ending: dict[tuple[str, str], list[Path]] = defaultdict(list)
    files, sources = list_images(masks), list_images(images)
    owned = {_place_and_stem(image, images) for image in sources}  # `a_l.png` is the mask of `a_l.jpg` before `a.jpg`
    cityscapes = _cityscapes_ending(files)
    for mask in files:
        place, stem = _place_and_stem(mask, masks)
        exact[place, stem].append(mask)
        if (place, stem) not in owned:
            ending[place, stem.removesuffix(cityscapes) if cityscapes else _MASK_ENDING.sub("", stem)].append(mask)
    pairs = []
    for image in sources:
        place, stem = _place_and_stem(image, images)
        places, stems = (place, "."), (stem, stem + image.suffix.lower(), _IMAGE_ENDING.sub("", stem))
        matches = (index.get((place, stem)) for place in places for stem in stems for index in (exact, ending))
        found = next(filter(None, matches), [])
        # Where case tells files apart, it also tells whose mask is whose.
        found = [mask for mask in found if mask.stem.startswith(image.stem)] or found
        pairs.append(Pair(image.relative_to(root).as_posix(), image, tuple(found)))
    return pairs


def _place_and_stem(file: Path, folder: Path) -> tuple[str, str]:
    """In one case, and with accents spelt one way: macOS writes them apart from their letters."""
    place, stem = file.parent.relative_to(folder).as_posix(), file.stem
    return unicodedata.normalize("NFC", place).lower(), unicodedata.normalize("NFC", stem).lower()


def _cityscapes_ending(masks: Iterable[Path]) -> str | None:
    stems = [mask.stem.lower() for mask in masks]
    return next((end for end in _CITYSCAPES_ENDINGS if any(stem.endswith(end) for stem in stems)), None)


def _recognised(layout: Layout, masks: Path) -> Layout:
    """By their files' names, since people keep their own data in these layouts too."""
    pairs = [*layout.train, *(layout.validation or ())]
    if ending := _cityscapes_ending(mask for pair in pairs for mask in pair.masks):
        scored = [each for each in Cityscapes.classes if not each.ignore_in_eval]
        labels = {each.id: -1 if each.ignore_in_eval else each.train_id for each in Cityscapes.classes}
        names = [each.name for each in sorted(scored, key=lambda each: each.train_id)]
        return replace(layout, title="Cityscapes", class_names=names, labels={} if "train" in ending else labels)
    information = layout.root / "objectInfo150.txt"
    if information.is_file() or (
        pairs and all(re.fullmatch(r"ADE_(train|val)_\d+", pair.image.stem) for pair in pairs)
    ):
        return replace(layout, title="ADE20K", class_names=_ade20k_names(information), first_label=1)
    is_voc = re.fullmatch(r"VOC20\d\d", layout.root.name) or any(
        re.fullmatch(r"20(0[7-9]|1[0-2])_\d{6}", pair.image.stem) for pair in pairs
    )
    if is_voc and masks.name == "SegmentationClass":
        names = [name.strip("_") for name in FCN_ResNet50_Weights.DEFAULT.meta["categories"]]
        return replace(layout, title="Pascal VOC", class_names=names)
    return layout


def _ade20k_names(information: Path) -> list[str]:
    """Each row has a number, three statistics and a list of synonyms."""
    rows = [line.split(None, 4) for line in read_text(information).splitlines()] if information.is_file() else []
    names = [row[4].strip() for row in rows if len(row) == 5 and row[0].isdecimal()]
    short = [name.partition(",")[0] for name in names]
    unique = [first if short.count(first) == 1 else name for first, name in zip(short, names, strict=True)]
    return unique or [str(number) for number in range(_ADE20K_CLASSES)]
