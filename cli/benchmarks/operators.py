"""Checks and times the three passes of a depthwise convolution."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F

from ... import ops
from . import timing
from .agreement import broken_promise, relative_error
from .cells import DTYPES, Cell, Measurement, in_layout
from .rows import Row

# The axis of each pass's result that holds the channels.
PASSES = {"forward": 1, "input_gradient": 1, "weight_gradient": 0}
CHECKED_CHANNELS = 4

METHOD = (
    "Random normal data, no bias, padding of half the kernel. Each pass is timed alone, the gradients through "
    f"autograd, after a run whose first, last and {CHECKED_CHANNELS - 2} other channels are compared with float64."
)


class _Problem:
    """One cell's tensors, and the float64 results for a few of their channels."""

    def __init__(self, row: Row, dtype: str, layout: str, device: torch.device) -> None:
        self.row, self.dtype, self.device = row, dtype, device
        self.padding = tuple(size // 2 for size in row.kernel)
        batch, channels, *sizes = row.shape
        axes = zip(sizes, row.kernel, row.stride, self.padding, strict=True)
        output_sizes = [(size + 2 * padding - kernel) // stride + 1 for size, kernel, stride, padding in axes]

        generator = torch.Generator(device).manual_seed(0)

        def random(*shape: int) -> torch.Tensor:
            return torch.randn(shape, generator=generator, dtype=DTYPES[dtype], device=device)

        self.input = in_layout(random(*row.shape), layout)
        self.weight = random(channels, 1, *row.kernel) / torch.Size(row.kernel).numel() ** 0.5
        self.output_gradient = in_layout(random(batch, channels, *output_sizes), layout)
        checked = sorted({(channels - 1) * step // (CHECKED_CHANNELS - 1) for step in range(CHECKED_CHANNELS)})
        self.checked = torch.tensor(checked, device=device)
        self.reference = self._in_float64()

    def _in_float64(self) -> dict[str, torch.Tensor]:
        input = self.input[:, self.checked].double().contiguous().requires_grad_()
        weight = self.weight[self.checked].double().requires_grad_()
        convolve = F.conv2d if input.ndim == 4 else F.conv3d
        # In float64 the CPU unfolds its whole input, which for a large kernel takes gigabytes.
        parts = input.split(1) if self.device.type == "cpu" else (input,)
        output = torch.cat([convolve(x, weight, None, self.row.stride, self.padding, 1, len(weight)) for x in parts])
        output_gradient = self.output_gradient[:, self.checked].double().contiguous()
        gradients = torch.autograd.grad(output, (input, weight), output_gradient)
        return dict(zip(PASSES, (output.detach(), *gradients), strict=True))

    def prepare(self, name: str, backend: str) -> Callable[[], torch.Tensor]:
        """A function that runs one pass and nothing else."""
        operator = ops.depthwise_conv2d if self.input.ndim == 4 else ops.depthwise_conv3d
        input = self.input.detach().requires_grad_(name == "input_gradient")
        weight = self.weight.detach().requires_grad_(name == "weight_gradient")

        def forward() -> torch.Tensor:
            return operator(input, weight, None, self.row.stride, self.padding, backend=backend)

        if name == "forward":
            return forward
        output, wanted = forward(), input if input.requires_grad else weight
        return lambda: torch.autograd.grad(output, wanted, self.output_gradient, retain_graph=True)[0]

    def check(self, name: str, result: torch.Tensor, measurement: Measurement) -> None:
        sample = result.index_select(PASSES[name], self.checked)
        measurement.errors[name] = relative_error(sample, self.reference[name])
        problem = broken_promise(sample, self.reference[name], self.dtype)
        if not result.isfinite().all():
            problem = "is not finite"
        if problem and not measurement.failure:
            measurement.failure = f"disagrees with float64: {name} {problem}"


def measure_operator(
    row: Row, dtype: str, layout: str, backends: Sequence[str], device: torch.device, budget_seconds: float
) -> Cell:
    settings = {"shape": row.shape, "kernel": row.kernel, "stride": row.stride, "dtype": dtype, "layout": layout}
    measurements = {backend: Measurement() for backend in backends}
    problem = None
    for backend, measurement in measurements.items():
        try:
            problem = problem or _Problem(row, dtype, layout, device)
            _measure(problem, backend, budget_seconds, measurement)
        except Exception as error:  # whatever went wrong, the other cells are still wanted
            measurement.fail(error)
    return Cell(row.name, settings, measurements, row.targets(device.type, dtype, layout))


def _measure(problem: _Problem, backend: str, budget_seconds: float, measurement: Measurement) -> None:
    for name in PASSES:
        with ops.record_backends() as ran:
            work = problem.prepare(name, backend)
            problem.check(name, work(), measurement)  # also the warm-up
        measurement.ran = sorted({*measurement.ran, *ran})
        if problem.device.type == "cuda":
            result = timing.device_time(work, budget_seconds)
            if result.includes_host_time:
                measurement.notes.append(f"{name} could not be queued ahead of the GPU, so it includes host time")
        else:
            result = timing.wall_time(work, problem.device, budget_seconds)
        measurement.milliseconds[name], measurement.repeats[name] = result.milliseconds, result.repeats
