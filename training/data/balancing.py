"""Makes up for rare classes: by the weight of their loss, or by how often their samples are drawn."""

import logging
from typing import Any

import numpy as np

from ...errors import InputError
from .config import LabelledDataConfig
from .problems import first_few

logger = logging.getLogger(__name__)


def read_labels(source: Any) -> np.ndarray:
    """A class number for each sample, or a row of zeros and ones."""
    labels = getattr(source, "labels", None)
    return np.array([source[index][1] for index in range(len(source))]) if labels is None else np.asarray(labels)


def sampling_weights(labels: np.ndarray) -> np.ndarray:
    """Each class is then drawn as often. A sample of several counts as its rarest, and those of none as a class."""
    if labels.ndim == 1:
        return 1 / np.bincount(labels)[labels]
    rarest = np.where(labels > 0, labels.sum(0), np.inf).min(1)
    return 1 / np.where(np.isinf(rarest), np.isinf(rarest).sum(), rarest)


def class_weights(config: LabelledDataConfig, names: list[str], labels: np.ndarray) -> np.ndarray:
    """Scaled to a mean of 1 over the samples, so that the rate keeps its meaning.

    With several labels, they weigh a class's positives against its negatives, and are not scaled.
    """
    counts = np.bincount(labels, minlength=len(names)) if labels.ndim == 1 else labels.sum(0)
    given = config.class_weights
    if given == "balanced":
        weights = (1 if labels.ndim == 1 else np.maximum(len(labels) - counts, 1)) / np.maximum(counts, 1)
    elif isinstance(given, dict):
        given = {str(name): weight for name, weight in given.items()}
        if unknown := [name for name in given if name not in names]:
            raise InputError(f"data.class_weights names {first_few(unknown)}, but the classes are {first_few(names)}")
        weights = np.array([given.get(name, 1.0) for name in names], float)
    elif len(given) == len(names):
        weights = np.array(given, float)
    else:
        raise InputError(f"data.class_weights has {len(given)} values for {len(names)} classes: {first_few(names)}")
    if not (total := weights @ counts):
        raise InputError("data.class_weights gives every training sample a weight of 0")
    weights = weights * len(labels) / total if labels.ndim == 1 else weights
    logger.info(
        "class weights: %s", first_few([f"{name} {each:.3g}" for name, each in zip(names, weights, strict=True)])
    )
    return weights
