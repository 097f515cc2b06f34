"""Decides which class each value in a data set's masks stands for, and says what it decided."""

import logging
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ....errors import InputError
from ....media.image.masks import COLOURS, SET, describe_code, grey_code
from ....media.terminal import printable
from ..labelled import IGNORED
from ..problems import first_few
from .class_lists import BACKGROUND, MAX_CLASSES, ClassList
from .config import MaskDataConfig
from .layouts import Layout

logger = logging.getLogger(__name__)

_WHITES = (255, 65535)
_FROM_ONE = ". If the names count from 1, list a background before them, or ignore 0 with data.first_label=1"


@dataclass(frozen=True)
class Coding:
    class_names: list[str]
    labels: dict[int, int]  # each code in the masks, and its class or `IGNORED`
    ignored_value: int | None = None  # one that was found past the last class

    def apply(self, codes: NDArray[np.integer]) -> NDArray[np.int16]:
        """Raises `KeyError` for a code that no mask had."""
        known = np.array(sorted(self.labels))
        labels = np.array([self.labels[code] for code in known.tolist()], np.int16)
        unknown = np.int16(IGNORED - 1)
        if codes.dtype == np.uint8:  # the usual case, in a third of the time
            table, fits = np.full(256, unknown), (known >= 0) & (known < 256)
            table[known[fits]] = labels[fits]
            found = table.take(codes)
        else:
            places = np.searchsorted(known, codes).clip(max=len(known) - 1)
            found = np.where(known[places] == codes, labels[places], unknown)
        if found.min() == unknown:
            raise KeyError(describe_code(int(codes[found == unknown][0])))
        return found


def choose_coding(
    pixels: Counter[int],
    examples: dict[int, Path],
    layout: Layout,
    listed: ClassList | None,
    config: MaskDataConfig,
    model_classes: list[str] | None,
) -> Coding:
    """`pixels` counts each code over the masks, and `examples` has a mask for each.

    `model_classes` are those of a trained model, for masks that come with no names.
    """
    first = layout.first_label if config.first_label is None else config.first_label
    names = _names(layout, listed, config) or model_classes
    numbers = {code for code in pixels if code < COLOURS}
    if (colours := [code for code in pixels if COLOURS <= code < SET]) and not (listed and listed.colours):
        raise InputError(
            f"{examples[colours[0]]} is in colour. List each class with its colour in {layout.root / 'classes.txt'}, "
            f"as in `road 128 64 128`; the masks have {first_few([describe_code(code) for code in colours])}"
        )
    by_user = config.ignore_label if isinstance(config.ignore_label, int) else None
    labels = {code: layout.labels.get(code, max(code - first, IGNORED)) for code in numbers} | {SET: 1}
    white = next((white for white in _WHITES if numbers - {0, by_user} == {white}), None)
    values = [code for code in pixels if code != by_user and not COLOURS <= code < SET]
    if names and listed and (greys := _named_greys(values, listed)):
        labels |= {code: _label_of(name, names) for code, name in greys.items()}
    elif white and not colours and not layout.title and len(names or "01") == 2:
        labels[white] = 1
        logger.info("the masks hold only 0 and %d, which are taken as the classes 0 and 1", white)
    if by_user is not None:
        labels[by_user] = IGNORED
    if names is None:
        names = _count_classes({code: labels[code] for code in pixels}, pixels, examples)
    for code in colours:
        labels[code] = _label_of(listed.colours.get(code) if listed else None, names)
    if isinstance(config.ignore_label, str):
        if config.ignore_label not in names:
            raise InputError(f"data.ignore_label={config.ignore_label} is none of the classes {first_few(names)}")
        labels |= {code: IGNORED for code, label in labels.items() if label == names.index(config.ignore_label)}

    past = sorted(code for code in pixels if labels[code] >= len(names))
    if len(past) > 1:
        found = first_few([f"{describe_code(code)} (in {examples[code].name})" for code in past])
        raise InputError(
            f"the masks hold {len(past)} values that are none of the {len(names)} classes: {found}. Only one such "
            "value is ignored. List the classes that are missing, or export the masks again without smoothing"
        )
    for code in past:
        labels[code] = IGNORED
        hint = _FROM_ONE if code == len(names) and not first else ""
        logger.warning(
            "ignoring the mask value %s, which is none of the %d classes: %.1f%% of the pixels%s",
            *(describe_code(code), len(names), 100 * pixels[code] / pixels.total(), hint),
        )
    return Coding(names, {code: labels[code] for code in pixels}, next((code for code in past if code < COLOURS), None))


def _label_of(name: str | None, names: list[str]) -> int:
    """With no name, one past the last class. A colour table may have more classes than the list of names beside it."""
    return len(names) if name is None else names.index(name) if name in names else IGNORED


def _names(layout: Layout, listed: ClassList | None, config: MaskDataConfig) -> list[str] | None:
    if listed is None:
        if layout.title:
            logger.info("%s: the layout and classes of %s", printable(str(layout.root)), layout.title)
        return layout.class_names
    counts_from_one = listed.first_number == 1 or len(listed.names) == 1
    if counts_from_one and not (config.first_label or layout.first_label or len(listed.colours) > 1):
        logger.info("%s names no class 0, which is taken as the %s", printable(str(listed.path)), BACKGROUND)
        return [BACKGROUND, *listed.names]
    return listed.names


def _named_greys(values: list[int], listed: ClassList) -> dict[int, str | None]:
    """The class of each value in grey masks, if the list gives them as levels of grey rather than in order."""
    if listed.has_levels:
        levels = {0: BACKGROUND} | listed.numbered | {SET: listed.numbered[255]}
        return {code: levels.get(code) for code in values}
    found = {code: listed.colours.get(grey_code(code)) if 0 <= code < 256 or code == SET else None for code in values}
    return found if all(found.values()) else {}


def _count_classes(labels: dict[int, int], pixels: Counter[int], examples: dict[int, Path]) -> list[str]:
    """A class's name is its number."""
    if pixels[254] and pixels[1] and pixels[0] + pixels[255] > 0.8 * pixels.total():
        raise InputError(
            f"the masks are black and white with grey edges, as in {examples[254]}; export them without smoothing"
        )
    unlabelled = [white for white in _WHITES if labels.get(white, 0) > 1 and white - 1 not in labels]
    used = {label for code, label in labels.items() if code not in unlabelled[-1:] and label != IGNORED}
    count = max([1, *used]) + 1
    if count > MAX_CLASSES:
        code = max(labels, key=lambda code: labels[code] * (code not in unlabelled))
        raise InputError(f"{examples[code]} holds the value {code}, and the limit is {MAX_CLASSES} classes")
    logger.info("counted %d classes in the masks; name them in classes.txt, one a line", count)
    if 2 * len(used) < count:
        logger.warning(
            "a mask's value is its class's number, and only %s occur; "
            "if they are levels of grey, list each class as in `road 128 128 128`",
            first_few([*map(str, sorted(used))]),
        )
    return [str(label) for label in range(count)]
