"""Writes small NIfTI volumes and data sets."""

import json
from pathlib import Path

import nibabel
import numpy as np
from nibabel import orientations


def save_volume(path, array, spacing=(1, 1, 1), codes="RAS", affine=None):
    """`array` has the axes x, y and z. The file stores the same volume with its axes in the order `codes`."""
    image = nibabel.Nifti1Image(array, np.diag([*spacing, 1.0]) if affine is None else affine, dtype=array.dtype)
    if codes != "RAS":
        image = image.as_reoriented(orientations.ornt_transform(*map(orientations.axcodes2ornt, ("RAS", codes))))
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(image, path)
    return Path(path)


def boxes(seed, shape=(12, 14, 10), values=(1, 2)):
    """An image and its labels: a box for each value, the later the brighter."""
    generator = np.random.default_rng(seed)
    image, labels = generator.normal(0, 0.05, shape).astype(np.float32), np.zeros(shape, np.int16)
    for place, value in enumerate(values, 1):
        box = tuple(slice(start := generator.integers(side - side // 3 + 1), start + side // 3) for side in shape)
        image[box] += place - (labels[box] > 0) * image[box]
        labels[box] = value
    return image, labels


def save_cases(root, count=3, images="images/{}.nii.gz", labels="labels/{}.nii.gz", first=0, **options):
    for seed in range(first, first + count):
        for pattern, array in zip((images, labels), boxes(seed, **options), strict=True):
            save_volume(Path(root, pattern.format(f"case{seed}")), array)
    return Path(root)


def describe(root, **facts):
    Path(root, "dataset.json").write_text(json.dumps(facts))
