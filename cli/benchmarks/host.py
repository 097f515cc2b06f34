"""Times a layer so small that the host, not the device, sets the pace."""

from collections.abc import Callable, Iterator

import torch
from torch import nn

from ... import ops
from . import timing
from .cells import Cell, Measurement
from .workload import autocast

SHAPE, KERNEL = (2, 32, 16, 16), 7
NAME = f"{'x'.join(map(str, SHAPE))}-k{KERNEL}x{KERNEL}"

METHOD = (
    "Host time: forward under autocast and backward of one small layer with a bias. On the backend `torch` it is "
    f"`nn.Conv2d`, else `ops.DepthwiseConv2d`. {timing.ROUNDS_METHOD} The backends take turns."
)


def measure_host_time(dtype: str, device: torch.device, budget_seconds: float) -> Iterator[Cell]:
    measurements = {backend: Measurement() for backend in ("auto", "custom", "torch")}
    cell = Cell(NAME, {"mode": "host", "dtype": dtype, "layout": "contiguous"}, measurements)
    timers = []
    for backend, measurement in measurements.items():
        with measurement.recording_failure():
            run = _layer_steps(backend, dtype, device)
            with ops.record_backends() as ran:
                run(1)
            measurement.ran = sorted(ran)
            run(10)
            timers.append(timing.RoundTimer(run, device, budget_seconds, measurement))
    yield cell
    for _ in timing.in_turns(timers):
        yield cell


def _layer_steps(backend: str, dtype: str, device: torch.device) -> Callable[[int], None]:
    kind, channels = nn.Conv2d if backend == "torch" else ops.DepthwiseConv2d, SHAPE[1]
    layer = kind(channels, channels, KERNEL, padding=KERNEL // 2, groups=channels, device=device)
    with torch.no_grad(), ops.use_backend("torch"), autocast(device, dtype):
        gradient = layer(torch.randn(SHAPE, device=device))
    input = torch.randn_like(gradient, requires_grad=True)  # in the dtype that a layer before it would give

    def run(steps: int) -> None:
        with ops.use_backend(backend):
            for _ in range(steps):
                input.grad = layer.weight.grad = layer.bias.grad = None  # type: ignore[union-attr]
                with autocast(device, dtype):
                    output = layer(input)
                output.backward(gradient)

    return run
