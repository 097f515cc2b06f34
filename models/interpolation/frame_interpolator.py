"""A trained interpolator, ready for use: any time between two frames, on any device, in the memory that there is."""

import logging
import os
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from timm.models import get_arch_name
from torch import Tensor

from ... import ops
from ...errors import InputError, UnavailableError
from ...ops.backends import requested
from .. import memory
from ..checkpoints.checkpoint import read_checkpoint
from ..devices import usable_device
from ..factory import create_model
from . import tiling
from .frames import check_frames
from .interpolators import INTERPOLATORS, is_interpolator
from .replay import Replay

logger = logging.getLogger(__name__)

DEFAULT_MODEL, DEFAULT_GPU_MODEL = "sepconv_lite", "sepconv_base"
HALVINGS = 4  # by a model that makes only midpoints
_MEMORY_FRACTION = 0.7  # of the free memory
_BRIGHTEST = 4  # out-of-gamut video converts to RGB values of up to 2.2
_MAX_PIXELS = 4096 * 4096  # at once: some of PyTorch's CUDA kernels count a feature map's elements in 32 bits


class FrameInterpolator:
    """`interpolate(first, second, time=0.5)` is the frame at `time` between two others.

    Frames are floating-point RGB in [0, 1], shaped (3, H, W) or (N, 3, H, W). The result has their shape, dtype and
    device, and stays within [0, 1] unless they leave it.

    Args:
        model: An interpolator's name. It defaults to the one that `checkpoint` names, or `sepconv_lite` for a file that
            names none. With no checkpoint, it is `sepconv_base` on a CUDA GPU and `sepconv_lite` elsewhere.
        checkpoint: A file of weights. Without one, the model's pretrained weights are used.
        device: Where the model runs. The default is a GPU if there is one.
        backend: For the operators. None follows `ops.use_backend`.
        tile: Work in tiles of about this side, in pixels. By default, only frames too large for memory are tiled.

    Attributes:
        backends: Those that have really run.
        tile_used: The side of the last frame's tiles, or None if it was made whole.
    """

    def __init__(
        self,
        model: str | None = None,
        *,
        checkpoint: str | os.PathLike[str] | None = None,
        device: torch.device | str | None = None,
        backend: str | None = None,
        tile: int | None = None,
    ) -> None:
        if backend is not None and backend not in ops.BACKENDS:
            raise InputError(f"backend must be one of {', '.join(ops.BACKENDS)}, not {backend!r}")
        if tile is not None and (not isinstance(tile, int) or tile < 1):
            raise InputError(f"tile must be a positive number of pixels, not {tile!r}")
        self.device = usable_device(device)
        if model is None and checkpoint is None and self.device.type == "cuda":
            model = DEFAULT_GPU_MODEL
        self.name, network = _trained(model, checkpoint)
        self.model: Any = network.to(self.device).eval().requires_grad_(False)
        self.backend, self.tile = backend, tile
        self.backends: set[str] = set()
        self.tile_used: int | None = None
        self._range_checked = False
        self._any_time = getattr(network, "any_time", False)
        # Only our networks are made for fp16 and for graphs. The authors' were published in fp32.
        self.replay = Replay(self.model.half()) if self._any_time and self.device.type == "cuda" else None
        bytes_per_pixel = INTERPOLATORS[get_arch_name(self.name)].bytes_per_pixel
        affordable = memory.free_bytes(self.device) * _MEMORY_FRACTION / bytes_per_pixel
        self._pixels = min(int(affordable), _MAX_PIXELS)  # that the model may see at once

    def __call__(self, first: Tensor, second: Tensor, time: float = 0.5) -> Tensor:
        [frame] = self.frames(first, second, [time])
        return frame

    def frames(self, first: Tensor, second: Tensor, times: Iterable[float]) -> Iterator[Tensor]:
        """Yield the frame for each of `times`, from 0 to 1. In rising order, they share their halvings."""
        batched = not isinstance(first, Tensor) or first.dim() != 3
        pair = [frame[None] if isinstance(frame, Tensor) and not batched else frame for frame in (first, second)]
        check_frames(*pair)
        start, end = (frames.detach().to(self.device, torch.float32) for frames in pair)
        made = {0.0: start, 1.0: end}
        same = (start == end).flatten(1).all(1).view(-1, 1, 1, 1)
        # Video can hold colours beyond black and white. Clipping them in the new frames alone would flicker.
        lowest = torch.minimum(start.amin((1, 2, 3), keepdim=True), end.amin((1, 2, 3), keepdim=True)).clamp(max=0)
        highest = torch.maximum(start.amax((1, 2, 3), keepdim=True), end.amax((1, 2, 3), keepdim=True)).clamp(min=1)
        if self.device.type == "cpu" or not self._range_checked:  # each check makes the host wait for a GPU
            if (highest > _BRIGHTEST).any():
                raise InputError(f"frames must be scaled to [0, 1], but reach {float(highest.max()):g}")
            self._range_checked = True
        for time in map(float, times):
            if not 0 <= time <= 1:
                raise InputError(f"time must lie from 0 to 1, not {time}")
            if time in (0, 1) or not len(start):
                frame = end if time == 1 else start
            elif self._any_time:
                frame = self._make(start, end, time=time)
            else:
                frame = self._by_halving(made, time)
            frame = torch.where(same, start, frame.clamp(lowest, highest)).to(first.device, first.dtype)
            yield frame if batched else frame[0]

    def _by_halving(self, made: dict[float, Tensor], time: float) -> Tensor:
        """Halve towards `time`, and cross-fade within the last interval. `made` keeps the frames on the way there."""
        low, high = 0.0, 1.0
        path = {low, high}
        for _ in range(HALVINGS):
            middle = (low + high) / 2
            if middle not in made:
                made[middle] = self._make(made[low], made[high])
            path.add(middle)
            low, high = (low, middle) if time < middle else (middle, high)
            if time == middle:
                break
        for passed in [moment for moment in made if moment < time and moment not in path]:
            del made[passed]
        return made[low].lerp(made[high], (time - low) / (high - low))

    def _make(self, first: Tensor, second: Tensor, **arguments: float) -> Tensor:
        with (
            torch.no_grad(),
            torch.autocast(self.device.type, enabled=False),
            ops.use_backend(requested(self.backend)),
            ops.record_backends() as ran,
        ):
            samples = [
                self._within_memory(*pair, arguments) for pair in zip(first.split(1), second.split(1), strict=True)
            ]
        self.backends |= ran
        return torch.cat(samples) if len(samples) > 1 else samples[0]

    def _within_memory(self, first: Tensor, second: Tensor, arguments: dict[str, float]) -> Tensor:
        height, width = first.shape[2:]
        while True:
            tried, smallest = height * width, False
            try:
                if tried <= self._pixels and (self.tile is None or self.tile >= max(height, width)):
                    self.tile_used = None
                    return (self.replay or self.model)(first, second, **arguments)
                if self.replay:
                    self.replay.forget()
                smallest = True  # if the whole frame's part of the work fails, no tile helps
                tiles = tiling.prepare(self.model, first, second, **arguments)
                side = self.tile_used = min(tiles.side_for(self._pixels), self.tile or max(height, width))
                outer = side + 2 * tiles.margin
                tried, smallest = min(outer, height) * min(outer, width), side <= tiles.multiple
                return tiles.make(side)
            except (RuntimeError, MemoryError) as error:
                if not memory.is_out_of_memory(error):
                    raise
                if smallest:
                    raise UnavailableError(
                        f"{self.device} has too little memory for {width}x{height} frames, even in the smallest tiles"
                    ) from error
            # Outside the handler, whose traceback holds the failed attempt's tensors.
            self._pixels = min(self._pixels, tried) // 2
            logger.warning("%s ran out of memory; trying smaller tiles", self.device)
            if self.device.type == "cuda":
                torch.cuda.empty_cache()


def _trained(name: str | None, file: str | os.PathLike[str] | None) -> tuple[str, torch.nn.Module]:
    """The model's name and its network, which never has random weights."""
    checkpoint = None if file is None else read_checkpoint(file)
    described = checkpoint.description.model_name if checkpoint and checkpoint.description else None
    chosen = name or described or DEFAULT_MODEL
    if not is_interpolator(chosen):
        subject = f"model {chosen!r}" if name else f"checkpoint {file} holds {chosen}, which"
        raise InputError(f"{subject} is no frame interpolator; those are {', '.join(INTERPOLATORS)}")
    try:
        return chosen, create_model(chosen, pretrained=checkpoint is None, checkpoint=checkpoint)
    except UnavailableError as error:
        if checkpoint is not None:
            raise
        raise UnavailableError(f"{error}, or --model {chosen} --checkpoint FILE") from error
    except InputError as error:
        if checkpoint is None or name or described:
            raise
        raise InputError(f"{error}. If the file is for another model, name that with --model") from error
