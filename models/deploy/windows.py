"""Segments an image of any size: whole, or in overlapping windows, with one row of them in memory at a time."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

_BATCH_PIXELS = 2**20  # of the windows that go through the model together
_RESIZED_VALUES = 2**26  # of the logits that are enlarged together

Logits = Callable[[Tensor], Tensor]  # from windows (batch, channels, height, width) to their logits


def likeliest_classes(bands: Iterable[Tensor], image_size: Sequence[int], size: Sequence[int]) -> Tensor:
    """Of each pixel, as int16, once the logits of an image of `image_size` are brought to `size`."""
    if tuple(size) == tuple(image_size):
        return torch.cat([band.max(0).indices.short() for band in bands])
    return _enlarged_argmax(torch.cat([band.clone() for band in bands], 1), size)


def logit_bands(
    logits_of: Logits, image: Tensor, window: Sequence[int], overlap: float, batch_size: int | None = None
) -> Iterator[Tensor]:
    """The blended logits (classes, rows, width) of an image, from the top down. Each band overwrites the last."""
    height, width = image.shape[1:]
    rows, columns = min(window[0], height), min(window[1], width)
    if (rows, columns) == (height, width):
        yield logits_of(image[None])[0].float()
        return
    tops, row_weights = _lay_out(height, rows, overlap, image.device)
    lefts, column_weights = _lay_out(width, columns, overlap, image.device)
    together = batch_size or max(1, _BATCH_PIXELS // (rows * columns))
    strip = None
    for top, next_top, down in zip(tops, [*tops[1:], height], row_weights, strict=True):
        for start in range(0, len(lefts), together):
            chosen = lefts[start : start + together]
            logits = logits_of(torch.stack([image[:, top : top + rows, left : left + columns] for left in chosen]))
            if strip is None:
                strip = torch.zeros(logits.shape[1], rows, width, device=logits.device)
            for left, across, each in zip(chosen, column_weights[start:], logits, strict=False):
                strip[:, :, left : left + columns].addcmul_(each, down[:, None] * across)
        assert strip is not None
        done = next_top - top
        yield strip[:, :done]
        for plane in strip:  # one at a time, or the copy would double the memory
            plane[: rows - done] = plane[done:].clone()
        strip[:, rows - done :] = 0


def _lay_out(length: int, window: int, overlap: float, device: torch.device) -> tuple[list[int], list[Tensor]]:
    """Where the windows start along one axis, and their weights, which sum to one and fade towards their edges."""
    stride = max(1, round(window * (1 - overlap)))
    starts = [*range(0, length - window, stride), length - window]
    places = torch.arange(window, device=device) + 0.5
    tent, total = torch.minimum(places, window - places), torch.zeros(length, device=device)
    for start in starts:
        total[start : start + window] += tent
    return starts, [tent / total[start : start + window] for start in starts]


def _enlarged_argmax(logits: Tensor, size: Sequence[int]) -> Tensor:
    """A few classes at a time: 150 of them at 8000x8000 would take 38 GB."""
    best = torch.full(tuple(size), -torch.inf, device=logits.device)
    labels = torch.zeros(tuple(size), dtype=torch.int16, device=logits.device)
    together = max(1, _RESIZED_VALUES // best.numel())
    for first in range(0, len(logits), together):
        resized = F.interpolate(logits[None, first : first + together], tuple(size), mode="bilinear")[0]
        for label, plane in enumerate(resized, first):
            labels.masked_fill_(plane > best, label)
            torch.maximum(best, plane, out=best)
    return labels
