"""Checks and times a whole model's inference."""

import gc
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext

import torch
from timm.utils import reparameterize_model
from torch import nn
from torch.optim.swa_utils import update_bn

from ... import models, ops
from . import timing
from .agreement import ERROR_BOUNDS, relative_error
from .cells import DTYPES, Cell, Measurement
from .setups import compiling_every_version, release_gpu_memory
from .workload import Outputs, Reference, Workload, criterion, forward, judge

CALIBRATION_IMAGES = 4

_CHECKED_LAYERS = (ops.DepthwiseConv2d, ops.DepthwiseConv3d, ops.DepthwiseConvTranspose3d, ops.DCNv4)

METHOD = (
    "Inference is under autocast, after the model's own merging of branches and folding of BatchNorm; with a CUDA "
    "graph or compiled it is `FastInference`, which also casts the weights once. Each depthwise or DCNv4 layer must be "
    "within twice the operators' error bound of plain PyTorch on the same input. Peak memory is what PyTorch allocated "
    f"or, with a CUDA graph, reserved, the fp32 model included. {timing.WALL_METHOD}"
)


class _Network:
    """One model and batch for all backends."""

    def __init__(self, workload: Workload, device: torch.device) -> None:
        self.workload, self.device = workload, device
        self.images, self.labels = workload.batch(device)
        model = workload.create_model(device)
        with ops.use_backend("torch"):  # with BatchNorm's initial statistics, activations overflow or vanish
            update_bn([torch.randn(CALIBRATION_IMAGES, *self.images.shape[1:], device=device)], model)
        model = ops.accelerate(reparameterize_model(model.eval(), inplace=True))
        self.model = workload.in_layout(model.to(device).eval())

    def _forward(self) -> Outputs:
        return forward(self.model, self.images, self.labels, self.workload.dtype)

    def _make_step(self) -> Callable[[], Outputs]:
        """For the present backend. A graph holds its memory for as long as the step is kept."""
        work = self.workload
        if not (work.cuda_graph or work.compile):
            return self._forward
        fast = models.FastInference(
            self.model,
            self.images,
            dtype=DTYPES[work.dtype],
            channels_last=work.layout == "channels_last",
            cuda_graph=work.cuda_graph,
            compile=work.compile,
        )
        return lambda: Outputs(logits := fast(self.images), criterion(logits, self.labels))

    def first_step(self, backend: str, measurement: Measurement) -> None:
        # To record it would compile another program than the one that is timed.
        unrecorded = self.workload.compile and backend == "torch"
        with ops.use_backend(backend), nullcontext({backend}) if unrecorded else ops.record_backends() as ran:
            measurement.first_step_seconds = timing.wall_seconds(lambda: self._make_step()(), self.device)
        measurement.ran = sorted(ran)

    def check_layers(self, backend: str, measurement: Measurement) -> None:
        """The sharp check. In bf16, rounding alone can move a deep random network's logits by half their size."""
        errors = [0.0]

        def compare(layer: nn.Module, inputs: tuple[torch.Tensor, ...], output: torch.Tensor) -> None:
            with ops.use_backend("torch"):
                errors.append(relative_error(output, layer.forward(*inputs)))

        layers = [layer for layer in self.model.modules() if isinstance(layer, _CHECKED_LAYERS)]
        with ExitStack() as hooks, ops.use_backend(backend):
            for layer in layers:
                hooks.enter_context(layer.register_forward_hook(compare))
            self._forward()
        worst = torch.tensor(errors).max().item()  # unlike Python's max, this keeps a NaN
        judge("layers", worst, 2 * ERROR_BOUNDS[self.workload.dtype], measurement)  # each side may be off by the bound

    def time(self, backend: str, budget_seconds: float, measurement: Measurement) -> Outputs:
        """Returns what the timed step computes."""
        on_gpu, graphed = self.device.type == "cuda", self.workload.cuda_graph
        release_gpu_memory(self.device)
        with ops.use_backend(backend):
            step = self._make_step()
            outputs = step()
            if on_gpu:
                if graphed:
                    gc.collect()
                    torch.cuda.empty_cache()
                torch.cuda.reset_peak_memory_stats(self.device)
            result = timing.wall_time(step, self.device, budget_seconds)
        measurement.milliseconds["step"], measurement.repeats["step"] = result.milliseconds, result.repeats
        if on_gpu:  # what a graph keeps counts as reserved only
            peak = torch.cuda.max_memory_reserved if graphed else torch.cuda.max_memory_allocated
            measurement.peak_bytes = peak(self.device)
        return outputs


def measure_inference(workload: Workload, backends: Sequence[str], device: torch.device, budget_seconds: float) -> Cell:
    measurements = {backend: Measurement() for backend in backends}
    try:
        with compiling_every_version() if workload.compile else nullcontext():
            _measure(_Network(workload, device), budget_seconds, measurements)
    except Exception as error:  # whatever went wrong, the other cells are still wanted
        for measurement in measurements.values():
            if not measurement.failure:
                measurement.fail(error)
    return Cell(workload.model, workload.settings, measurements)


def _measure(network: _Network, budget_seconds: float, measurements: dict[str, Measurement]) -> None:
    # First steps come before the reference, which would warm things up for them.
    for backend, measurement in measurements.items():
        with measurement.recording_failure():
            network.first_step(backend, measurement)

    reference = Reference(network.model, network.images, network.labels, network.workload.dtype)
    for backend, measurement in measurements.items():
        if not measurement.failure:
            with measurement.recording_failure():
                network.check_layers(backend, measurement)
                reference.judge(network.time(backend, budget_seconds, measurement), measurement)
