"""Checks and times separable convolution: its forward, or its backward to both filters."""

from collections.abc import Callable, Sequence

import torch

from ... import ops
from .cells import DTYPES, Cell, Measurement, in_layout
from .passes import judge, measure_passes
from .rows import SeparableRow

RESULTS = {"forward": ("forward",), "backward": ("vertical_gradient", "horizontal_gradient")}
CHECKED_BANDS, BAND_ROWS = 4, 4

METHOD = (
    "Separable convolution: random normal data. Forward and backward are timed alone, the backward through autograd "
    f"to both filters, after a run whose first, last and {CHECKED_BANDS - 2} other bands of {BAND_ROWS} rows are "
    "compared with float64."
)


class _Problem:
    def __init__(self, row: SeparableRow, dtype: str, layout: str, device: torch.device) -> None:
        self.dtype, self.device, self.taps = dtype, device, row.taps
        batch, channels, height, width = row.shape
        generator = torch.Generator(device).manual_seed(0)

        def random(*shape: int) -> torch.Tensor:
            return in_layout(torch.randn(shape, generator=generator, dtype=DTYPES[dtype], device=device), layout)

        self.input = random(batch, channels, height + row.taps - 1, width + row.taps - 1)
        self.filters = [random(batch, row.taps, height, width) / row.taps**0.5 for _ in range(2)]
        self.output_gradient = random(*row.shape)
        self.bands = [  # each a sample and its first row
            ((batch - 1) * step // (CHECKED_BANDS - 1), (height - BAND_ROWS) * step // (CHECKED_BANDS - 1))
            for step in range(CHECKED_BANDS)
        ]
        self.reference = self._in_float64()

    def _checked_part(self, tensor: torch.Tensor, rows: int = BAND_ROWS) -> torch.Tensor:
        return torch.stack([tensor[sample, :, top : top + rows] for sample, top in self.bands]).double()

    def _in_float64(self) -> dict[str, torch.Tensor]:
        filters = [self._checked_part(tensor).requires_grad_() for tensor in self.filters]
        output = ops.sepconv(self._checked_part(self.input, BAND_ROWS + self.taps - 1), *filters, backend="torch")
        gradients = torch.autograd.grad(output, filters, self._checked_part(self.output_gradient))
        return {"forward": output.detach(), **dict(zip(RESULTS["backward"], gradients, strict=True))}

    def prepare(self, name: str, backend: str) -> Callable[[], Sequence[torch.Tensor]]:
        filters = [tensor.detach().requires_grad_(name == "backward") for tensor in self.filters]

        def forward() -> Sequence[torch.Tensor]:
            return (ops.sepconv(self.input, *filters, backend=backend),)

        if name == "forward":
            return forward
        output = forward()
        return lambda: torch.autograd.grad(output, filters, self.output_gradient, retain_graph=True)

    def check(self, name: str, result: Sequence[torch.Tensor], measurement: Measurement) -> None:
        for part, tensor in zip(RESULTS[name], result, strict=True):
            judge(part, tensor, self._checked_part(tensor), self.reference[part], self.dtype, measurement)


def measure_pass(
    row: SeparableRow,
    name: str,
    dtype: str,
    layout: str,
    backends: Sequence[str],
    device: torch.device,
    budget_seconds: float,
) -> Cell:
    settings = {"pass": name, "shape": row.shape, "taps": row.taps, "dtype": dtype, "layout": layout}
    measurements = measure_passes(lambda: _Problem(row, dtype, layout, device), (name,), backends, budget_seconds)
    return Cell(row.name, settings, measurements)
