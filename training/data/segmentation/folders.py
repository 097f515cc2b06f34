"""Reads a folder of images and masks. Every mask is checked before training, and what cannot be used is named."""

import logging
import os
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ....errors import InputError
from ....media.image.images import UnreadableImage, opened_image, read_image
from ....media.image.masks import COLOURS, count_codes, describe_code, grey_code, is_grey, read_mask, read_palette
from ....media.image.samples import orientation
from ....media.terminal import printable
from ...engine.loaders import UnreadableSample
from ..labelled import IGNORED
from ..problems import first_few, nothing_left, report_unreadable
from ..splitting import existing_root, hold_out
from .class_lists import ClassList, find_class_list
from .coding import Coding, choose_coding
from .config import MaskDataConfig
from .layouts import Layout, Pair, find_layout

logger = logging.getLogger(__name__)

_MOST_THREADS = 16
_MOST_CODES = 8192  # in one mask; more are those of a photograph


class MaskedImages(Protocol):
    sizes: list[tuple[int, int]]  # the height and width of each

    def name(self, index: int) -> str: ...

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> tuple[Image.Image, NDArray[np.int16]]:
        """An RGB image, and the class of each of its pixels or `IGNORED`."""


@dataclass(frozen=True)
class MaskSplits:
    train: MaskedImages  # empty when read for evaluation
    validation: MaskedImages
    class_names: list[str]
    colours: list[list[int]] | None = None  # the data's own, for each class
    ignored_value: int | None = None
    unreadable: list[str] = field(default_factory=list)


class _Checked(NamedTuple):
    pair: Pair
    size: tuple[int, int]  # upright
    pixels: dict[int, int]
    orientation: int  # the image's, from EXIF
    is_as_stored: bool | None  # whether the mask was drawn on the pixels before they are turned; None: either fits
    palette: dict[int, int] | None  # of one whose indices are read: the index of each colour that the mask shows


class _Files:
    def __init__(self, checked: Sequence[_Checked], coding: Coding, by_colour: bool) -> None:
        self.files = [(each.pair, each.orientation if each.is_as_stored else 1) for each in checked]
        self.sizes = [each.size for each in checked]
        self.coding, self.by_colour = coding, by_colour

    def name(self, index: int) -> str:
        return self.files[index][0].name

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[Image.Image, NDArray[np.int16]]:
        pair, turn = self.files[index]
        try:
            image = read_image(pair.image)
            labels = _upright(self.coding.apply(read_mask(pair.masks[0], self.by_colour)), turn)
        except UnreadableImage as error:
            raise UnreadableSample(str(error)) from error
        except KeyError as error:
            raise UnreadableSample(f"{pair.masks[0]} has changed, and now holds {error.args[0]}") from error
        if labels.shape != image.size[::-1]:
            raise UnreadableSample(_other_size(pair, labels.shape, image.size[::-1]))
        return image, labels


def read_folder(config: MaskDataConfig, for_training: bool, model_classes: list[str] | None = None) -> MaskSplits:
    root = existing_root(config.root)
    layout = find_layout(root)
    listed = find_class_list(layout.root, config.classes) or find_class_list(root, None)
    by_colour = bool(listed and listed.colours)
    train, validation = _split(layout, config, for_training)
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as threads:
        results = list(threads.map(partial(_check, by_colour=by_colour), [*train, *validation]))
    report_unreadable(problems := [each for each in results if isinstance(each, str)])
    usable = {each.pair: each for each in _settle_turns([each for each in results if not isinstance(each, str)])}
    splits = [[usable[pair] for pair in pairs if pair in usable] for pairs in (train, validation)]
    for checked, name in list(zip(splits, ("training", "validation"), strict=True))[not for_training :]:
        if not checked:
            raise nothing_left(f"{layout.root} has no {name} image with a mask", problems)

    _check_palettes(list(usable.values()), layout.root)
    pixels: Counter[int] = Counter()
    examples: dict[int, Path] = {}
    for each in usable.values():
        pixels.update(each.pixels)
        examples |= dict.fromkeys(each.pixels.keys() - examples.keys(), each.pair.masks[0])
    coding = choose_coding(pixels, examples, layout, listed, config, model_classes)
    for checked, name in zip(splits, ("training", "validation"), strict=True):
        present = {coding.labels[code] for each in checked for code in each.pixels} - {IGNORED}
        if checked and not present:
            raise InputError(f"every pixel of the {name} masks in {layout.root} is ignored")
        absent = [
            each for at, each in enumerate(coding.class_names) if at not in present and each != config.ignore_label
        ]
        if checked and name == "training" and absent:
            logger.warning("no training mask has %s", first_few(absent))
    sources = (_Files(checked, coding, by_colour) for checked in splits)
    colours = _own_colours(listed, coding.class_names)
    return MaskSplits(next(sources), next(sources), coding.class_names, colours, coding.ignored_value, problems)


def renumbered(splits: MaskSplits, class_names: list[str]) -> MaskSplits:
    """With the validation masks under the numbers that their classes have in `class_names`."""
    files = splits.validation
    assert isinstance(files, _Files)
    numbers = [*map(class_names.index, splits.class_names), IGNORED]
    files.coding = Coding(class_names, {code: numbers[label] for code, label in files.coding.labels.items()})
    return replace(splits, class_names=class_names, colours=None)


def _split(layout: Layout, config: MaskDataConfig, for_training: bool) -> tuple[list[Pair], list[Pair]]:
    if layout.validation is not None:
        return layout.train if for_training else [], layout.validation
    if not (for_training or config.held_out):
        return [], layout.train
    labelled = [pair for pair in layout.train if pair.masks]
    held = {labelled[place] for place in hold_out([pair.name for pair in labelled], config.val_fraction)}
    if held:
        logger.info(
            "%s has no validation split: holding out %d of %d images, by a fixed draw from their names",
            *(printable(str(layout.root)), len(held), len(labelled)),
        )
    train = [pair for pair in layout.train if pair not in held]
    return train if for_training else [], [pair for pair in labelled if pair in held]


def _check(pair: Pair, by_colour: bool) -> _Checked | str:
    """Or why the pair cannot be used. Of the image, only the header is read."""
    if len(pair.masks) > 1:
        return f"{pair.image} has several masks: {', '.join(mask.name for mask in pair.masks)}"
    if not pair.masks:
        return f"{pair.image} has no mask" if pair.image.exists() else f"{pair.image} does not exist"
    try:
        codes = read_mask(pair.masks[0], by_colour)
        with opened_image(pair.image) as image:
            stored = image.size[::-1]
            is_plain = image.format == "PNG" and "exif" not in image.info and stored == codes.shape
            turn = 1 if is_plain else orientation(image)  # which would decode a PNG
            if image.format == "TIFF" and turn > 4:  # Pillow gives its upright size
                stored = stored[::-1]
        palette = None if by_colour else read_palette(pair.masks[0])
        if turn > 1:
            with opened_image(pair.masks[0]) as mask:
                has_own_turn = orientation(mask) > 1
    except UnreadableImage as error:
        return str(error)
    upright = stored[::-1] if turn > 4 else stored
    if codes.shape not in (upright, stored):
        return _other_size(pair, codes.shape, upright)
    if len(pixels := count_codes(codes)) > _MOST_CODES:
        return f"{pair.masks[0]} holds {len(pixels):,} different values, so it is no mask"
    is_as_stored = False if turn == 1 or has_own_turn else None if upright == stored else codes.shape == stored
    shown = None
    if palette:  # a colour that fills several entries says nothing about their order
        shown = {code: at for at, code in enumerate(palette) if at in pixels and palette.count(code) == 1}
    return _Checked(pair, upright, pixels, turn, is_as_stored, shown)


def _check_palettes(checked: Sequence[_Checked], root: Path) -> None:
    """GIF writers and PNG optimisers give each file a palette of its own, whose indices are then no class numbers."""
    masks = [(each.pair.masks[0], each.palette) for each in checked if each.palette]
    if masks and all(is_grey(code) for _, palette in masks for code in palette):  # an optimiser leaves some files grey
        greys = (each for each in checked if each.palette is None)
        masks += [(each.pair.masks[0], {grey_code(at): at for at in each.pixels if 0 <= at < 256}) for each in greys]
    first: dict[int, tuple[Path, int]] = {}
    for mask, palette in masks:
        for code, index in palette.items():
            other, usual = first.setdefault(code, (mask, index))
            if index != usual:
                raise InputError(
                    f"the masks' palettes differ: the colour {describe_code(code)} is number {usual} in {other}, and "
                    f"{index} in {mask}. List each class with its colour in {root / 'classes.txt'}, "
                    "as in `road 128 64 128`"
                )


def _settle_turns(checked: list[_Checked]) -> list[_Checked]:
    """Some labelling tools obey EXIF and some do not. Where a mask's size does not tell, the other masks do."""
    turned = [each for each in checked if each.orientation > 1]
    votes = Counter(each.is_as_stored for each in turned)
    usual = votes[True] > votes[False]
    if turned:
        logger.warning(
            "%d image(s) are turned upright by their EXIF tag: %s. Of their masks, %d are taken as drawn on the stored "
            "pixels and turned with them, and the rest as upright already",
            *(len(turned), first_few([each.pair.name for each in turned]), votes[True] + usual * votes[None]),
        )
    return [each._replace(is_as_stored=usual) if each.is_as_stored is None else each for each in checked]


def _upright(labels: NDArray, orientation: int) -> NDArray:
    turned = labels.T if orientation > 4 else labels
    turned = turned[::-1] if orientation in (3, 4, 7, 8) else turned
    return np.ascontiguousarray(turned[:, ::-1] if orientation in (2, 3, 6, 7) else turned)


def _other_size(pair: Pair, mask: Sequence[int], image: Sequence[int]) -> str:
    return f"{pair.masks[0]} is {mask[1]}x{mask[0]}, and its image {pair.image.name} is {image[1]}x{image[0]}"


def _own_colours(listed: ClassList | None, names: list[str]) -> list[list[int]] | None:
    """Greys would not show on an overlay."""
    if not listed or all(map(is_grey, listed.colours)):
        return None
    codes = {name: code for code, name in listed.colours.items()}
    return [list((codes[name] - COLOURS).to_bytes(3)) for name in names] if codes.keys() >= set(names) else None
