"""Generated volumes of balls and rods, so that a model can be tried with no download."""

import gzip
import json
from pathlib import Path

import nibabel
import numpy as np

from .cache import make_folder, store

_VOLUMES = 40
_NAMES = ("background", "ball", "rod")
_BRIGHTNESS = (0.0, 1.0, 1.4)  # the classes overlap in it, once each shape's own and the noise are added


def write_generated(parent: Path) -> Path:
    """A data set in nnU-Net's layout, of varied sizes and spacings. Files that are there stay."""
    root = parent / "generated-1"
    images, labels = (make_folder(root / name) for name in ("imagesTr", "labelsTr"))
    for index in range(_VOLUMES):
        files = images / f"shapes_{index:02}_0000.nii.gz", labels / f"shapes_{index:02}.nii.gz"
        if not all(file.exists() for file in files):
            for file, volume in zip(files, _draw(np.random.default_rng(index)), strict=True):
                store(file, gzip.compress(volume.to_bytes(), 1, mtime=0))
    if not (root / "dataset.json").exists():
        facts = {"channel_names": {"0": "generated"}, "labels": {name: value for value, name in enumerate(_NAMES)}}
        store(root / "dataset.json", json.dumps(facts).encode())
    return root


def _draw(generator: np.random.Generator) -> tuple[nibabel.Nifti1Image, nibabel.Nifti1Image]:
    spacing, extent = generator.uniform(0.8, 1.2, 3), generator.uniform(28, 36, 3)
    points = np.moveaxis(np.indices((extent / spacing).round().astype(int).tolist()), 0, -1) * spacing
    labels = np.zeros(points.shape[:3], np.uint8)
    image = 0.3 * np.sin(points @ generator.normal(0, 0.1, 3) + generator.uniform(0, 6))
    for label in (1, 1, 2, 2):
        offsets = points - generator.uniform(0.2, 0.8, 3) * extent
        if label == 2:  # the distance from a line, in place of a point
            direction = generator.normal(size=3)
            offsets = np.cross(offsets, direction / np.linalg.norm(direction))
        inside = np.linalg.norm(offsets, axis=-1) < (generator.uniform(5, 8) if label == 1 else generator.uniform(2, 3))
        labels[inside], image[inside] = label, _BRIGHTNESS[label] + generator.normal(0, 0.1)
    image = (image + generator.normal(0, 0.25, image.shape)) * generator.uniform(100, 1000)
    affine = np.diag([*spacing, 1])
    return nibabel.Nifti1Image(image.astype(np.int16), affine), nibabel.Nifti1Image(labels, affine)
