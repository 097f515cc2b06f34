"""The few figures of each volume from which classes and preprocessing are chosen."""

import json
import logging
import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass

import numpy as np

from ....media.volume.nifti import UnreadableVolume, VolumeFile, read_image, read_labels
from ..problems import first_few
from .cache import VolumeCache, for_each, store
from .layouts import Case

logger = logging.getLogger(__name__)

_QUANTILES = (np.arange(200) + 0.5) / 200
_MOST_SAMPLED = 2**20  # voxels


@dataclass(frozen=True)
class Survey:
    shape: list[int]
    spacing: list[float]
    values: list[int]  # that the labels hold
    centres: list[float]  # of each value, from 0 at the left edge to 1 at the right
    foreground: list[list[float]]  # for each channel, evenly spaced quantiles of its labelled voxels, or of all
    darkest: list[float]  # for each channel, the first percentile of all voxels
    zero_share: list[float]
    headers_agree: bool

    @property
    def channels(self) -> int:
        return len(self.darkest)


def survey_cases(cases: Sequence[Case], cache: VolumeCache, show: bool) -> tuple[dict[Case, Survey], list[str]]:
    """Also returns why any case cannot be used."""

    def cached(case: Case) -> Survey | str:
        try:
            entry = cache.entry(case, ".json")
        except OSError as error:
            return f"cannot read {error.filename}: {error.strerror}"
        with suppress(OSError, TypeError, ValueError):
            return Survey(**json.loads(entry.read_bytes()))
        try:
            found = survey(case)
        except UnreadableVolume as error:
            return str(error)
        store(entry, json.dumps(asdict(found)).encode())
        return found

    outcomes = dict(zip(cases, for_each(cached, cases, max(map(_size, cases)), "reading", show), strict=True))
    surveys = {case: each for case, each in outcomes.items() if isinstance(each, Survey)}
    if differing := [case.name for case, each in surveys.items() if not each.headers_agree]:
        logger.warning(
            "in %d volume(s) the headers disagree on position or direction; the first image's is used: %s",
            *(len(differing), first_few(differing)),
        )
    return surveys, [each for each in outcomes.values() if isinstance(each, str)]


def usual_channels(surveys: Sequence[Survey], named: int) -> int:
    """As many as dataset.json names, if any volume has them. A tie goes to the volumes that lack no file."""
    counts = Counter(each.channels for each in surveys)
    return named if named in counts else max(counts, key=lambda channels: (counts[channels], channels))


def survey(case: Case) -> Survey:
    image, grid = read_image(case.images)
    labels = read_labels(case.labels, grid)
    low = int(labels.min())
    bins = int(labels.max()) - low + 1
    counts, moments = np.zeros(bins), np.zeros(bins)
    for position, plane in enumerate(labels):  # by planes, since `bincount` widens its input to 64 bits
        found = np.bincount(plane.ravel().astype(np.intp) - low, minlength=bins)
        counts += found
        moments += found * (position + 0.5) / len(labels)
    present, labelled = counts.nonzero()[0], labels > 0
    sampled = [_sample(channel.ravel()) for channel in image]
    foreground = [_sample(channel[labelled]) for channel in image] if labelled.any() else sampled
    return Survey(
        list(grid.shape),
        list(grid.spacing),
        (present + low).tolist(),
        (moments[present] / counts[present]).tolist(),
        [np.quantile(each, _QUANTILES).tolist() for each in foreground],
        [float(np.quantile(each, 0.01)) for each in sampled],
        [float((each == 0).mean()) for each in sampled],
        all(VolumeFile.open(path).grid.coincides_with(grid) for path in (*case.images[1:], case.labels)),
    )


def _sample(values: np.ndarray) -> np.ndarray:
    if len(values) > _MOST_SAMPLED:
        values = values[np.random.default_rng(0).integers(len(values), size=_MOST_SAMPLED)]
    finite = values[np.isfinite(values)]
    return finite if len(finite) else np.zeros(1)


def _size(case: Case) -> int:
    try:
        first = VolumeFile.open(case.images[0])
    except UnreadableVolume:
        return 0
    return math.prod(first.grid.shape) * first.channels * len(case.images)
