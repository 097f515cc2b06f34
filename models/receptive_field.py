"""The effective receptive field: how much each pixel moves the centre of a model's last feature map."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import moves
from ..errors import InputError
from .devices import true_float32


def effective_receptive_field(model: nn.Module, images: Iterable[Tensor]) -> Tensor:
    """An (H, W) map on the CPU that sums to 1. `images` are preprocessed (C, H, W) samples of one size.

    Each adds the magnitude of the gradient of the centre's positive features, summed over the channels.
    """
    like, total = next(model.parameters()), torch.zeros((), dtype=torch.float64)
    with torch.enable_grad(), true_float32():
        for image in images:
            image = image[None].to(like).detach().requires_grad_()
            features = _last_feature_map(model, image)
            centre = features[..., features.shape[-2] // 2, features.shape[-1] // 2]
            (gradient,) = torch.autograd.grad(centre.relu().sum(), image)
            total = total + gradient[0].abs().sum(0).cpu().double()
    if not 0 < total.sum() < torch.inf:
        raise InputError("the gradient of the model's features is zero, NaN or Inf, so there is no field to show")
    return total / total.sum()


def holding_square(field: Tensor, fraction: float) -> tuple[int, int, int]:
    """Top, left and side of the smallest square around the field's centre of mass that holds `fraction` of it."""
    rows, columns = (torch.arange(size) for size in field.shape)
    row, column = round((field.sum(1) @ rows.to(field)).item()), round((field.sum(0) @ columns.to(field)).item())
    distance = torch.maximum((rows - row).abs()[:, None], (columns - column).abs())
    within = torch.bincount(distance.flatten(), field.flatten()).cumsum(0)
    radius = int((within < fraction * within[-1]).sum())
    return row - radius, column - radius, 2 * radius + 1


def cloud_images(count: int, size: int) -> Iterator[Tensor]:
    """Repeatable RGB noise in [0, 1] with as much contrast at each scale as at any other, as photographs have."""
    generator = torch.Generator().manual_seed(0)
    for _ in range(count):
        grids = [
            torch.randn(1, 3, 2 << octave, 2 << octave, generator=generator) for octave in range(size.bit_length() - 1)
        ]
        noise = torch.cat([F.interpolate(grid, (size, size), mode="bicubic") for grid in grids]).sum(0)
        yield (0.5 + 0.2 * noise / noise.std()).clamp(0, 1)


def _last_feature_map(model: Any, image: Tensor) -> Tensor:
    if hasattr(model, "forward_intermediates"):  # also brings tokens and channels-last maps into (N, C, H, W)
        return model.forward_intermediates(image, indices=1, intermediates_only=True)[0]
    features = model.forward_features(image) if hasattr(model, "forward_features") else _last_output_map(model, image)
    if features is None or features.ndim != 4:
        raise InputError(f"{type(model).__name__} gives no feature map whose centre could be followed")
    return features.movedim(-1, 1) if getattr(model, "output_fmt", None) == "NHWC" else features


def _last_output_map(model: nn.Module, image: Tensor) -> Tensor | None:
    """Of a plain module: the last output of any of its parts that has not been pooled to a point."""
    last: list[Tensor] = []

    def keep(_part: nn.Module, _inputs: Any, output: Any) -> None:
        if isinstance(output, Tensor) and output.ndim == 4 and min(output.shape[2:]) > 1:
            last[:] = [output.clone()]  # a later layer may work in place

    with ExitStack() as hooks:
        for part in model.modules():
            hooks.enter_context(part.register_forward_hook(keep))
        model(image)
    return last[0] if last else None


__getattr__ = moves.attributes_of(__name__)
