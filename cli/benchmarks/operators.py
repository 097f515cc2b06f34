"""Checks and times the three passes of a depthwise convolution."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F

from ... import ops
from .cells import DTYPES, Cell, Measurement, in_layout
from .passes import judge, measure_passes
from .rows import Row

# The axis of each pass's result that holds the channels.
PASSES = {"forward": 1, "input_gradient": 1, "weight_gradient": 0}
CHECKED_CHANNELS = 4

METHOD = (
    "Random normal data, no bias, padding of half the dilated kernel. Each pass is timed alone, the gradients through "
    f"autograd, after a run whose first, last and {CHECKED_CHANNELS - 2} other channels are compared with float64."
)


class _Problem:
    """One cell's tensors, and the float64 results for a few of their channels."""

    def __init__(self, row: Row, dtype: str, layout: str, device: torch.device) -> None:
        self.row, self.dtype, self.device = row, dtype, device
        self.function_name = f"conv{'_transpose' * row.transposed}{len(row.kernel)}d"
        geometry, channels = row.geometry(), row.shape[1]
        output_shape = geometry.input_shape if row.transposed else geometry.output_shape

        generator = torch.Generator(device).manual_seed(0)

        def random(*shape: int) -> torch.Tensor:
            return torch.randn(shape, generator=generator, dtype=DTYPES[dtype], device=device)

        self.input = in_layout(random(*row.shape), layout)
        self.weight = random(channels, 1, *row.kernel) / torch.Size(row.kernel).numel() ** 0.5
        self.output_gradient = in_layout(random(*output_shape), layout)
        checked = sorted({(channels - 1) * step // (CHECKED_CHANNELS - 1) for step in range(CHECKED_CHANNELS)})
        self.checked = torch.tensor(checked, device=device)
        self.reference = self._in_float64()

    def _in_float64(self) -> dict[str, torch.Tensor]:
        input = self.input[:, self.checked].double().contiguous().requires_grad_()
        weight = self.weight[self.checked].double().requires_grad_()
        convolve = getattr(F, self.function_name)
        # In float64 the CPU unfolds its whole input, which for a large kernel takes gigabytes.
        parts = input.split(1) if self.device.type == "cpu" else (input,)
        output = torch.cat([convolve(x, weight, groups=len(weight), **self.row.options) for x in parts])
        output_gradient = self.output_gradient[:, self.checked].double().contiguous()
        gradients = torch.autograd.grad(output, (input, weight), output_gradient)
        return dict(zip(PASSES, (output.detach(), *gradients), strict=True))

    def prepare(self, name: str, backend: str) -> Callable[[], torch.Tensor]:
        """A function that runs one pass and nothing else."""
        operator, options = getattr(ops, f"depthwise_{self.function_name}"), self.row.options
        input = self.input.detach().requires_grad_(name == "input_gradient")
        weight = self.weight.detach().requires_grad_(name == "weight_gradient")

        def forward() -> torch.Tensor:
            return operator(input, weight, backend=backend, **options)

        if name == "forward":
            return forward
        output, wanted = forward(), input if input.requires_grad else weight
        return lambda: torch.autograd.grad(output, wanted, self.output_gradient, retain_graph=True)[0]

    def check(self, name: str, result: torch.Tensor, measurement: Measurement) -> None:
        sample = result.index_select(PASSES[name], self.checked)
        judge(name, result, sample, self.reference[name], self.dtype, measurement)


def measure_operator(
    row: Row, dtype: str, layout: str, backends: Sequence[str], device: torch.device, budget_seconds: float
) -> Cell:
    settings: dict[str, object] = {
        "shape": row.shape,
        "kernel": row.kernel,
        "stride": row.stride,
        "dtype": dtype,
        "layout": layout,
    }
    if max(dilation := row.options["dilation"]) > 1:
        settings["dilation"] = dilation
    if row.transposed:
        settings["transposed"] = True
    measurements = measure_passes(lambda: _Problem(row, dtype, layout, device), PASSES, backends, budget_seconds)
    return Cell(row.name, settings, measurements)
