"""Chooses spacing, patch size, intensity scaling and mirroring from the training volumes.

The rules for spacing and for CT are nnU-Net's (Isensee et al., 2021).
"""

import logging
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from ....media.volume.nifti import sides
from .config import MAX_PATCH_VOXELS, VolumeData
from .plan import Plan
from .survey import Survey

logger = logging.getLogger(__name__)

THICK_SLICES = 3  # times the finest spacing
_SIDE_MULTIPLE = 16  # MedNeXt halves its maps four times
_AIR = (-3100, -800)  # in Hounsfield units, or what scanners write outside their field of view
_MOSTLY = 0.9
_SIDEWAYS = 0.02  # of the width
_DIRECTIONS = ("left-right", "back-front", "bottom-top")


def choose_plan(
    surveys: Sequence[Survey], label_values: Sequence[int], modalities: Sequence[str], config: VolumeData
) -> Plan:
    """`config` has the last word."""
    spacing = config.spacing or choose_spacing(np.array([each.spacing for each in surveys]))
    usual = np.median([np.multiply(each.shape, each.spacing) for each in surveys], axis=0) / spacing
    budget = min(config.batch_voxels // config.batch_size, MAX_PATCH_VOXELS)
    patch = config.patch_size or choose_patch(usual.round().tolist(), spacing, budget)
    channels = surveys[0].channels
    names = list(modalities) if len(modalities) == channels else []
    if modalities and not names:
        logger.warning("dataset.json names %d channel(s), and the volumes have %d", len(modalities), channels)
    intensity = [
        _choose_scaling(surveys, at, name, config.intensity) for at, name in enumerate(names or [""] * channels)
    ]
    axes = config.mirror_axes
    if axes is None:
        axes = [] if _sides_differ(surveys, label_values) else [0]
    plan = Plan([channels, *patch], list(spacing), intensity, sorted(set(axes)), list(label_values), names)
    mirroring = " and ".join(_DIRECTIONS[axis] for axis in plan.mirror_axes) or "none"
    logger.info(
        "from %d volumes, along x, y and z:\n  data.spacing      %s mm, at which the median volume is %s\n"
        "  data.patch_size   %s\n  data.intensity    %s\n  data.mirror_axes  %s",
        *(len(surveys), sides(spacing), sides(usual.round().astype(int).tolist()), sides(patch)),
        ("\n" + " " * 20).join(map(_in_words, intensity)),
        mirroring + ", since a class keeps to one side" * (not axes and config.mirror_axes is None),
    )
    return plan


def choose_spacing(spacings: np.ndarray) -> list[float]:
    """The median. Across thick slices the tenth percentile, so that the finer scans keep their detail."""
    spacing = np.median(spacings, axis=0)
    finest, middle, thickest = spacing.argsort()
    if spacing[thickest] > THICK_SLICES * spacing[finest]:
        spacing[thickest] = max(np.percentile(spacings[:, thickest], 10), spacing[middle])
    return [float(f"{each:.5g}") for each in spacing]


def choose_patch(shape: Sequence[float], spacing: Sequence[float], voxels: int) -> list[int]:
    """The whole of a volume of this shape if it fits. Otherwise the side that is longest in millimetres gives way."""
    patch = [_SIDE_MULTIPLE * math.ceil(min(max(side, 1), 4096) / _SIDE_MULTIPLE) for side in shape]
    while math.prod(patch) > voxels and (axes := [axis for axis in range(3) if patch[axis] > _SIDE_MULTIPLE]):
        patch[max(axes, key=lambda axis: patch[axis] * spacing[axis])] -= _SIDE_MULTIPLE
    return patch


def _choose_scaling(surveys: Sequence[Survey], channel: int, modality: str, method: str | None) -> dict[str, Any]:
    if method is None:
        darkest = np.median([each.darkest[channel] for each in surveys])
        words = set(re.findall("[a-z]+", modality.lower()))
        if words & {"ct", "cta"} or (_AIR[0] < darkest < _AIR[1] and not words & {"mr", "mri", "zscore"}):
            method = "ct"
        else:  # a scan that is cut out of its surroundings, as brains are
            method = "nonzero" if np.median([each.zero_share[channel] for each in surveys]) > 0.25 else "standard"
    if method != "ct":
        return {"method": method}
    labelled = [each for each in surveys if max(each.values) > 0] or surveys
    values = np.concatenate([each.foreground[channel] for each in labelled])
    low, high = np.percentile(values, [0.5, 99.5]).tolist()
    if low == high:  # clipping would leave one value
        low, high = low - 1, high + 1
    values = values.clip(low, high)
    return {"method": method, "low": low, "high": high, "mean": float(values.mean()), "std": float(values.std()) or 1.0}


def _sides_differ(surveys: Sequence[Survey], label_values: Sequence[int]) -> bool:
    """Whether a class nearly always lies to one side of another, or of the middle. A mirror would mislabel it."""
    together, rightwards = (np.zeros((len(label_values),) * 2) for _ in range(2))
    for each in surveys:
        found = dict(zip(each.values, each.centres, strict=True)) | {0: 0.5}
        centres = np.array([found.get(value, np.nan) for value in label_values])
        apart = centres[:, None] - centres
        together += np.isfinite(apart)
        rightwards += apart > _SIDEWAYS
    return bool((rightwards > _MOSTLY * together).any())


def _in_words(scaling: dict[str, Any]) -> str:
    if scaling["method"] == "ct":
        return "ct: clipped to {low:.5g} and {high:.5g}, less {mean:.5g}, over {std:.5g}".format(**scaling)
    voxels = "its voxels that are not 0" if scaling["method"] == "nonzero" else "its voxels"
    return f"{scaling['method']}: each volume by the mean and deviation of {voxels}"
