"""Separable convolution in plain PyTorch: the specification, and the backend `torch`.

    output[n, c, y, x] = sum over i, j of vertical[n, i, y, x] * horizontal[n, j, y, x] * input[n, c, y + i, x + j]

All windows of a 1080p frame at 51 taps would take 65 GB. So the passes take one vertical tap at a time, on one band of
pixels at a time. They multiply and sum, where a matrix product might round to TF32. Each fills its last argument.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

# Elements of a band's products. A CPU wants them in its cache, and other devices want few launches.
_CPU_BAND, _ACCELERATOR_BAND = 2**20, 2**25


def sepconv(input: Tensor, vertical: Tensor, horizontal: Tensor) -> Tensor:
    """The whole formula as one band, which tracers and transforms can follow."""
    total = _widened(input.new_zeros(()))
    for taps, sums in zip(_widened(vertical).unbind(1), _row_sums(input, horizontal), strict=True):
        total = total + taps[:, None] * sums
    return total.to(input.dtype)


def forward(input: Tensor, vertical: Tensor, horizontal: Tensor, output: Tensor) -> None:
    for band, reach in _bands(input, horizontal):
        output[band] = sepconv(input[reach], vertical[band], horizontal[band])


def vertical_gradient(grad_output: Tensor, input: Tensor, horizontal: Tensor, grad_vertical: Tensor) -> None:
    for band, reach in _bands(input, horizontal):
        grad = _widened(grad_output[band])
        for tap, sums in enumerate(_row_sums(input[reach], horizontal[band])):
            grad_vertical[band][:, tap] = (grad * sums).sum(1)


def horizontal_gradient(grad_output: Tensor, input: Tensor, vertical: Tensor, grad_horizontal: Tensor) -> None:
    for band, reach in _bands(input, grad_horizontal):
        grad = _widened(grad_output[band])
        windows = _windows(input[reach], *grad.shape[2:])
        column_sums = grad.new_zeros(windows[0].shape)
        for taps, window in zip(_widened(vertical[band]).unbind(1), windows, strict=True):
            column_sums.addcmul_(taps[:, None, None], window)
        grad_horizontal[band] = (grad[:, :, None] * column_sums).sum(1)


def input_gradient(grad_output: Tensor, vertical: Tensor, horizontal: Tensor, grad_input: Tensor) -> None:
    total = _widened(grad_input.zero_())  # bands overlap here, so a half-precision result is rounded only at the end
    for band, reach in _bands(grad_input, horizontal):
        weighted = _widened(grad_output[band])[:, :, None] * _widened(horizontal[band])[:, None]
        *leading, height, width = weighted.shape
        spread = weighted.new_zeros(*leading, height + vertical.shape[1] - 1, width)
        for i, taps in enumerate(_widened(vertical[band]).unbind(1)):
            spread[..., i : i + height, :].addcmul_(taps[:, None, None], weighted)
        for j, part in enumerate(spread.unbind(2)):
            total[reach][..., j : j + width].add_(part)
    grad_input.copy_(total)


def _widened(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def _windows(input: Tensor, height: int, width: int) -> list[Tensor]:
    """For each vertical tap i, a view whose [n, c, j, y, x] is input[n, c, y + i, x + j]."""
    input = _widened(input).contiguous()
    if torch.compiler.is_compiling():  # `unfold` would tie the graph to one width
        taps, columns = (torch.arange(count, device=input.device) for count in (input.shape[3] - width + 1, width))
        shifted = input[..., taps[:, None] + columns].transpose(2, 3)
    else:
        shifted = input.unfold(3, width, 1).transpose(2, 3)
    # Slices, since the gradient of a second `unfold` would hold all windows at once.
    return [shifted[:, :, :, i : i + height] for i in range(input.shape[2] - height + 1)]


def _row_sums(input: Tensor, horizontal: Tensor) -> Iterator[Tensor]:
    """For each vertical tap, its row of every window under the horizontal filter."""
    filters = _widened(horizontal).contiguous()[:, None]
    for window in _windows(input, *horizontal.shape[2:]):
        yield (filters * window).sum(2)


class _Band(NamedTuple):
    pixels: tuple[slice, ...]  # of the output and the filters
    reach: tuple[slice, ...]  # of the input


def _bands(input: Tensor, horizontal: Tensor) -> Iterator[_Band]:
    """Several whole samples if they are small, else some rows of one."""
    batch, taps, height, width = horizontal.shape
    budget = _CPU_BAND if input.device.type == "cpu" else _ACCELERATOR_BAND
    rows = max(1, budget // (input.shape[1] * taps * width))
    samples = max(1, rows // input.shape[2])
    margin = input.shape[2] - height
    for first in range(0, batch, samples):
        planes = (slice(first, first + samples), slice(None))
        for top in range(0, height, rows):
            yield _Band((*planes, slice(top, top + rows)), (*planes, slice(top, top + rows + margin)))
