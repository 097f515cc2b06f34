"""Checks and times DCNv4: its forward, or its backward to the values, offsets and weights."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ... import ops
from .cells import DTYPES, Cell, Measurement
from .passes import judge, measure_passes
from .rows import DeformableRow

RESULTS = {"forward": ("forward",), "backward": ("value_gradient", "offset_gradient")}
NEAR_A_JUMP = 1e-5

METHOD = (
    "DCNv4: random normal values and weights, uniform offsets. Forward and backward are timed alone, the backward "
    "through autograd to both inputs, after a run whose first and last samples are compared with float64. Offset "
    f"gradients within {NEAR_A_JUMP:g} of a jump are left out of the comparison."
)


class Problem:
    def __init__(self, row: DeformableRow, dtype: str, device: torch.device) -> None:
        self.dtype, self.device, self.geometry = dtype, device, row.geometry
        geometry, generator = row.geometry, torch.Generator(device).manual_seed(0)

        def random(shape: tuple[int, ...]) -> torch.Tensor:
            return torch.randn(shape, generator=generator, dtype=DTYPES[dtype], device=device)

        self.value, self.output_gradient = random(geometry.value_shape), random(geometry.output_shape)
        self.offset_mask = random(geometry.offset_mask_shape)
        self._offsets(self.offset_mask).uniform_(-row.offset_range, row.offset_range, generator=generator)
        self.samples = sorted({0, geometry.batch - 1})
        self.reference = self._in_float64()
        below, above = (self._in_float64(nudge)["offset_gradient"] for nudge in (-NEAR_A_JUMP, NEAR_A_JUMP))
        self.jumps = (above - below).abs() > 1e-3 * above.square().mean().sqrt()

    def _offsets(self, offset_mask: torch.Tensor) -> torch.Tensor:
        groups, points = self.geometry.groups, self.geometry.points
        return offset_mask[..., : 3 * points * groups].unflatten(-1, (groups, 3 * points))[..., : 2 * points]

    def _dcnv4(self, value: torch.Tensor, offset_mask: torch.Tensor, backend: str) -> torch.Tensor:
        g = self.geometry
        named: dict[str, Any] = {"groups": g.groups, "offset_scale": g.offset_scale, "remove_center": g.remove_center}
        return ops.dcnv4(value, offset_mask, g.kernel, g.stride, g.padding, g.dilation, **named, backend=backend)

    def _in_float64(self, nudge: float = 0.0) -> dict[str, torch.Tensor]:
        value, offset_mask = self.value[self.samples].double(), self.offset_mask[self.samples].double()
        self._offsets(offset_mask).add_(nudge)
        output = self._dcnv4(value.requires_grad_(), offset_mask.requires_grad_(), "torch")
        gradients = torch.autograd.grad(output, (value, offset_mask), self.output_gradient[self.samples].double())
        return {"forward": output.detach(), **dict(zip(RESULTS["backward"], gradients, strict=True))}

    def prepare(self, name: str, backend: str) -> Callable[[], Sequence[torch.Tensor]]:
        value, offset_mask = (t.detach().requires_grad_(name == "backward") for t in (self.value, self.offset_mask))
        if name == "forward":
            return lambda: (self._dcnv4(value, offset_mask, backend),)
        output = self._dcnv4(value, offset_mask, backend)
        return lambda: torch.autograd.grad(output, (value, offset_mask), self.output_gradient, retain_graph=True)

    def check(self, name: str, result: Sequence[torch.Tensor], measurement: Measurement) -> None:
        for part, tensor in zip(RESULTS[name], result, strict=True):
            self.check_part(part, tensor, measurement)

    def check_part(self, part: str, result: torch.Tensor, measurement: Measurement) -> None:
        sample, reference = result[self.samples].double(), self.reference[part]
        if part == "offset_gradient":
            sample = torch.where(self.jumps, reference, sample)
        judge(part, result, sample, reference, self.dtype, measurement)


def measure_pass(
    row: DeformableRow, name: str, dtype: str, backends: Sequence[str], device: torch.device, budget_seconds: float
) -> Cell:
    settings = {"pass": name, **row.geometry._asdict(), "offset_range": row.offset_range}
    settings |= {"dtype": dtype, "layout": "channels_last"}
    measurements = measure_passes(lambda: Problem(row, dtype, device), (name,), backends, budget_seconds)
    return Cell(row.name, settings, measurements)
