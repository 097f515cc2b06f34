"""Warns of labels that are probably no classes, and matches the two spellings of a whole number."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from .problems import first_few

logger = logging.getLogger(__name__)

# What R, NumPy, pandas, SQL and spreadsheets in any language write for a missing value.
_MISSING = re.compile(r"(?i:na|n/a|nan|null|<na>|\\N)|None|NaT|\?|-|#[^\W\d_][\w/ .]*[!?]|#(NV|N/[A-Z]|NB|SAKNAS)")
_QUANTITY = re.compile(
    r"(?P<currency>[$€£]?)(?P<number>[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?) ?(?P<unit>[^\d\s.,]{0,5})"
)
_WHOLE_NUMBER = re.compile(r"(-?[0-9]+)(?:[.,]0+)?")
_FEW_CLASSES = 10  # up to this many, decimals may be grades, and a class for each sample a small trial


def warn_of_odd_classes(names: Sequence[str], samples: int) -> None:
    if missing := [name for name in names if _MISSING.fullmatch(name)]:
        logger.warning(
            "%s: taken for a class; if it marks a missing label, empty those cells or remove the rows",
            first_few(missing),
        )
    quantities = [found for name in names if (found := _QUANTITY.fullmatch(name))]
    units = {(found["currency"], found["unit"]) for found in quantities}
    numbers = [found["number"] for found in quantities if len(units) == 1]  # 1a and 1b are names
    sparse = len(names) > max(_FEW_CLASSES, samples // 2)
    decimals = len(numbers) > _FEW_CLASSES and not all(map(_WHOLE_NUMBER.fullmatch, numbers))
    if len(numbers) + len(missing) == len(names) and (sparse or decimals):
        logger.warning(
            "the labels look like measurements (%s), but each value is a class: %d classes for %d samples",
            *(first_few(numbers[:3]), len(names), samples),
        )
    elif tagged := _with_several_tags(names):
        logger.warning(
            "labels that look like several tags are each one class: %s; see task=multi_label", first_few(tagged)
        )
    elif sparse:
        logger.warning("there are %d classes for %d samples; are these the right labels?", len(names), samples)


def _with_several_tags(names: Sequence[str]) -> list[str]:
    """A separator alone does not tell: "big dog" and "Ford, Focus" are names."""
    if listed := [name for name in names if re.search(r"[^;|][;|]+[^;|]|^\[.+,.+\]$", name)]:
        return listed
    for separator in (r" *[,+&/] *", " +"):
        tags = {name: re.split(separator, name) for name in names}
        uses = Counter(tag for parts in tags.values() for tag in set(parts))
        combined = [name for name, parts in tags.items() if len(parts) > 1]
        of_classes = [name for name in combined if all(tag in tags for tag in tags[name])]
        if 2 * len(of_classes) >= len(combined) > 0 or len(combined) > len(uses):
            return of_classes or combined
    return []


def respellings(labels: Iterable[str], known: Collection[str]) -> dict[str, str]:
    """The `known` class for each other label that is the same whole number: pandas saves 1 as 1.0 beside a gap."""

    def number(name: str) -> str | None:
        return found[1] if (found := _WHOLE_NUMBER.fullmatch(name)) else None

    spellings = Counter(map(number, known))
    classes = {key: name for name in known if (key := number(name)) and spellings[key] == 1}
    changes = {label: classes[key] for label in sorted(set(labels) - set(known)) if (key := number(label)) in classes}
    if changes:
        logger.info("matching labels to classes: %s", first_few([f"{old} is {new}" for old, new in changes.items()]))
    return changes
