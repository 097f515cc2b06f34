"""Reads NIfTI files into one orientation, and writes masks back in their source's.

Arrays here have the axes x, y and z, which run to the patient's right, front and top (RAS). Getting there only swaps
and reverses axes, so an oblique volume stays oblique and no voxel changes.
"""

import gzip
import math
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import InputError, UnavailableError
from ..files.publishing import published
from ..limits import MAX_VOXELS
from .names import is_volume

try:
    import nibabel
    from nibabel import orientations
except ImportError as error:
    raise UnavailableError("volumes need nibabel: pip install 'widekernel[medical]'") from error

LABEL_RANGE = np.iinfo(np.int16)
_MILLIMETRES = {1: 1000.0, 3: 0.001}  # by the header's code, for metres and microns
_RAS = orientations.axcodes2ornt("RAS")
_DAMAGE = (OSError, EOFError, ValueError, OverflowError, zlib.error)


class UnreadableVolume(InputError):
    """Its message names the file."""


@dataclass(frozen=True)
class Grid:
    """Where a file's voxels lie."""

    header: Any
    turn: np.ndarray  # nibabel's orientation: for each stored axis, which of x, y and z it is, and its direction
    shape: tuple[int, ...]
    affine: np.ndarray  # from x, y and z to millimetres

    @property
    def spacing(self) -> tuple[float, ...]:
        return tuple(nibabel.affines.voxel_sizes(self.affine).tolist())

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return tuple(self.shape[int(axis)] for axis in self.turn[:, 0])

    def coincides_with(self, other: "Grid") -> bool:
        """To within half a voxel, at every corner."""
        corners = np.array([[*(np.array(corner) * self.shape), 1] for corner in np.ndindex(2, 2, 2)])
        apart = np.abs(corners @ (self.affine - other.affine).T).max()
        return self.shape == other.shape and bool(apart < min(self.spacing) / 2)


@dataclass(frozen=True)
class VolumeFile:
    """A file of which only the header has been read."""

    path: Path
    grid: Grid
    channels: int
    _voxels: Any

    @classmethod
    def open(cls, path: Path) -> "VolumeFile":
        if not is_volume(path.name):
            raise UnreadableVolume(f"{path} is no NIfTI file; convert it to .nii or .nii.gz")
        with _reading(path):
            image: Any = nibabel.load(path, mmap=False)
        if not isinstance(image, nibabel.Nifti1Image) or image.get_data_dtype().kind not in "iuf":
            raise UnreadableVolume(f"{path} holds colours, complex numbers or a surface, not a number for each voxel")
        if min(image.shape, default=0) < 1 or math.prod(image.shape) > MAX_VOXELS:
            raise UnreadableVolume(f"{path} is {sides(image.shape)}; a volume has from 1 to {MAX_VOXELS:,} values")
        affine, stored = image.affine.copy(), (*image.shape, 1, 1)[:3]
        affine[:3] *= _MILLIMETRES.get(int(image.header["xyzt_units"]) % 8, 1.0)
        if not np.isfinite(affine).all() or np.isnan(turn := orientations.io_orientation(affine)).any():
            raise UnreadableVolume(f"{path} has a damaged header: its affine gives an axis no direction or length")
        shape = tuple(stored[axis] for axis in np.argsort(turn[:, 0]))
        grid = Grid(image.header, turn, shape, affine @ orientations.inv_ornt_aff(turn, stored))
        return cls(path, grid, math.prod(image.shape[3:]), image.dataobj)

    def read(self, grid: Grid, dtype: Any = None) -> np.ndarray:
        """(channels, x, y, z) on another file's grid. If the headers disagree, voxels pair up as they are stored."""
        self.check_fits(grid)
        with _reading(self.path):
            stored = np.asarray(self._voxels, dtype).reshape((*self.grid.stored_shape, -1), order="F")
        turn = self.grid.turn if self.grid.coincides_with(grid) else grid.turn
        return np.moveaxis(orientations.apply_orientation(stored, turn), -1, 0)

    def check_fits(self, grid: Grid) -> None:
        if self.grid.stored_shape != grid.stored_shape and not self.grid.coincides_with(grid):
            raise UnreadableVolume(
                f"{self.path} is {sides(self.grid.stored_shape)}, and its image {sides(grid.stored_shape)}"
            )


def read_image(paths: Sequence[Path]) -> tuple[np.ndarray, Grid]:
    """The channels of all the files, as float32 (channels, x, y, z), and the first one's grid."""
    files = [VolumeFile.open(path) for path in paths]
    grid, channels = files[0].grid, sum(file.channels for file in files)
    if channels * math.prod(grid.shape) > MAX_VOXELS:
        raise UnreadableVolume(f"{paths[0]} and its other channels hold over {MAX_VOXELS:,} values")
    image, start = np.empty((channels, *grid.shape), np.float32), 0
    for file in files:
        image[start : start + file.channels] = file.read(grid, np.float32)
        start += file.channels
    return image, grid


def read_labels(path: Path, grid: Grid) -> np.ndarray:
    """As int16 (x, y, z), on their image's grid."""
    file = VolumeFile.open(path)
    if file.channels > 1:
        raise UnreadableVolume(f"{path} has {file.channels} channels; labels are one volume of class numbers")
    (values,) = file.read(grid)
    low, high = values.min(), values.max()
    if not LABEL_RANGE.min <= low <= high <= LABEL_RANGE.max:
        raise UnreadableVolume(f"{path} holds values from {low} to {high}, which are no class numbers")
    if values.dtype.kind != "f":
        return np.ascontiguousarray(values, np.int16)
    labels = np.ascontiguousarray(np.rint(values), np.int16)
    # A header's slope leaves whole numbers a little off.
    if any(np.abs(plane - whole).max() > 0.05 for plane, whole in zip(values, labels, strict=True)):
        raise UnreadableVolume(f"{path} holds fractions, which are no class numbers; was it interpolated?")
    return labels


def write_mask(path: Path, mask: np.ndarray, grid: Grid, overwrite: bool = False) -> None:
    """Compressed, with the shape, affines and units of the file that `grid` is of."""
    stored = orientations.apply_orientation(mask, orientations.ornt_transform(_RAS, grid.turn))
    kind = nibabel.Nifti2Image if isinstance(grid.header, nibabel.Nifti2Header) else nibabel.Nifti1Image
    header = kind.header_class()  # a new one, without the source's scaling, display range and notes on the patient
    header.set_data_dtype(mask.dtype)
    header.set_data_shape(shape := grid.header.get_data_shape()[:3])
    header.set_intent("label")
    for key in header:
        if key.startswith(("qform", "sform", "quatern", "qoffset", "srow", "pixdim", "xyzt")):
            header[key] = grid.header[key]
    with published(path, overwrite=overwrite) as partial:
        partial.write_bytes(gzip.compress(kind(stored.reshape(shape), None, header).to_bytes(), 1, mtime=0))


def sides(shape: Sequence[float]) -> str:
    return "x".join(f"{side:.3g}" if isinstance(side, float) else str(side) for side in shape)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (*_DAMAGE, nibabel.filebasedimages.ImageFileError, nibabel.spatialimages.HeaderDataError) as error:
        raise UnreadableVolume(f"cannot read {path}: {' '.join(str(error).split())}") from error
