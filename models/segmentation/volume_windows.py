"""Segments a volume of any size in overlapping windows, with bounded memory.

MONAI blends the windows, and holds the logits of all that it is given: for 512x512x600 voxels and 100 classes, 63 GB.
So a large volume goes to it in blocks, and of each block only the classes are kept.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ...errors import DivergenceError

BLOCK_LOGITS = 2**29  # 2 GiB in fp32
_SLAB_LOGITS = 2**25  # on the way to the mask's grid
_BATCH_VOXELS = 2**21


@dataclass(frozen=True)
class VolumeWindows:
    """
    Args:
        size: Of a window. A smaller volume is padded with zeros on all sides.
        overlap: The share of a window that its neighbour covers too. Gaussian weights blend them.
        mirror_axes: Average the logits over every way of reversing these axes.
        batch_size: Windows in one call of the model. Default: as many as make 128x128x128 voxels.
    """

    size: Sequence[int]
    overlap: float = 0.5
    mirror_axes: Sequence[int] = ()
    batch_size: int | None = None

    @torch.no_grad()
    def segment(
        self, model: Callable[[Tensor], Tensor], image: Tensor, classes: int, shape: Sequence[int], device: torch.device
    ) -> Tensor:
        """The likeliest class of each voxel, as uint8 on the CPU.

        `image` is (channels, *sides), anywhere. The mask covers the same space with a grid of `shape`, to which the
        logits are interpolated linearly.
        """
        mask, sides = torch.empty(*shape, dtype=torch.uint8), image.shape[1:]
        # Where each voxel of the mask lies in the image.
        places = [
            ((torch.arange(count, dtype=torch.float64) + 0.5) * side / count - 0.5).clamp(0, side - 1)
            for side, count in zip(sides, shape, strict=True)
        ]
        for block in itertools.product(*self._cuts(sides, shape, classes)):
            wanted = [along[cut] for along, cut in zip(places, block, strict=True)]
            box = [self._around(*each) for each in zip(wanted, sides, self.size, strict=True)]
            logits = self._logits(model, image[:, *box].to(device).float())
            x, y, z = (along - cut.start for along, cut in zip(wanted, box, strict=True))
            area = max(len(y), logits.shape[2]) * max(len(z), logits.shape[3])
            step = max(1, _SLAB_LOGITS // (classes * area))
            for result, rows in zip(mask[block].split(step), x.split(step), strict=True):
                slab = _at(_at(_at(logits, 1, rows), 2, y), 3, z)
                best, found = slab.max(0)
                if not best.isfinite().all():
                    raise DivergenceError("the model's outputs hold NaN or Inf: its weights are damaged, or diverged")
                result.copy_(found.byte())
            del logits
        return mask

    def _cuts(self, sides: Sequence[int], shape: Sequence[int], classes: int) -> list[list[slice]]:
        """Along each axis of the mask, so that a block with its margins is within the limit, if a window is."""
        parts = [1, 1, 1]

        def length(axis: int) -> int:
            return min(sides[axis], math.ceil(sides[axis] / parts[axis]) + self.size[axis] // 2 + 2)

        padding = [sum(self._margins(*pair)) for pair in zip(sides, self.size, strict=True)]
        # MONAI also keeps the image and the sum of the weights.
        while (classes + 2) * math.prod(length(axis) + padding[axis] for axis in range(3)) > BLOCK_LOGITS:
            axis = max(range(3), key=lambda axis: length(axis) / self.size[axis])
            if length(axis) <= self.size[axis] + 2:
                break
            parts[axis] += 1
        edges = [
            sorted({count * at // part for at in range(part + 1)}) for count, part in zip(shape, parts, strict=True)
        ]
        return [[slice(*pair) for pair in itertools.pairwise(each)] for each in edges]

    @staticmethod
    def _around(places: Tensor, side: int, window: int) -> slice:
        """With a quarter of a window to either side for context, and at least a window long."""
        start, stop = int(places[0]) - window // 4, int(places[-1]) + 2 + window // 4
        start, stop = max(start, 0), min(stop, side)
        return slice(max(0, min(start, stop - window)), min(side, max(stop, start + window)))

    def _logits(self, model: Callable[[Tensor], Tensor], image: Tensor) -> Tensor:
        from monai.inferers import sliding_window_inference  # late, since it is optional

        axes = [axis + 2 for axis in self.mirror_axes]
        mirrors = [each for count in range(1, len(axes) + 1) for each in itertools.combinations(axes, count)]

        def averaged(windows: Tensor) -> Tensor:
            mirrored = (model(windows.flip(each)).float().flip(each) for each in mirrors)
            return sum(mirrored, model(windows).float()) / (1 + len(mirrors))

        batch = self.batch_size or max(1, _BATCH_VOXELS // math.prod(self.size))
        margins = [
            amount for pair in zip(image.shape[:0:-1], self.size[::-1], strict=True) for amount in self._margins(*pair)
        ]
        padded = F.pad(image, margins) if any(margins) else image
        logits = sliding_window_inference(padded[None], self.size, batch, averaged, self.overlap, "gaussian")
        assert isinstance(logits, Tensor)
        for axis, start in enumerate(margins[-2::-2], 1):
            logits = logits.narrow(axis + 1, start, image.shape[axis])
        return logits[0]

    def _margins(self, side: int, window: int) -> tuple[int, int]:
        """Around a side that is shorter than the window, so that two windows overlap there too, and both hold it all.

        They lie an odd number of voxels apart: a strided network errs differently at each phase of its strides.
        """
        spare = max(window - side, 0)
        apart = min(spare // 2 | 1, spare) if self.overlap else 0
        return (spare + apart) // 2, (spare + apart + 1) // 2


def _at(logits: Tensor, axis: int, places: Tensor) -> Tensor:
    """Interpolated linearly along one axis."""
    low, shares = places.long(), places.frac().to(logits.dtype)
    below = logits.index_select(axis, low.to(logits.device))
    if not shares.any():
        return below
    above = logits.index_select(axis, (low + 1).clamp(max=logits.shape[axis] - 1).to(logits.device))
    return below.lerp_(above, shares.to(logits.device).view(-1, *[1] * (3 - axis)))
