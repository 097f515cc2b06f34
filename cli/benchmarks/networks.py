"""Checks and times a whole model's training step or inference."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

import torch
import torch.nn.functional as F
from timm.models import get_arch_name
from timm.utils import reparameterize_model
from torch import nn
from torch.optim.swa_utils import update_bn

from ... import models, ops
from ...models.clips import CLIP_FORMATS, takes_clips
from . import timing
from .agreement import ERROR_BOUNDS, relative_error
from .cells import DTYPES, Cell, Measurement, Target, in_layout

LOSS_BOUND = 0.02
# A deep network magnifies rounding by an amount that only a run can tell, so plain PyTorch's error is the yardstick.
LOGITS_FACTOR, LOGITS_FLOOR = 3, 1e-3
CALIBRATION_IMAGES = 4

_CHECKED_LAYERS = (ops.DepthwiseConv2d, ops.DepthwiseConv3d, ops.DCNv4)
_CLIP_BATCH_SIZES = {"replknet3d_31b": 4, "csn_r101": 8}
# By model, batch size and frames, for bf16 at 224 pixels on a GPU.
_TRAINING_TARGETS = {
    ("replknet_31b", 64, None): Target(times_torch=1 / 3.5, no_more_memory=True),
    ("x3d_m", 16, 16): Target(times_torch=1 / 1.5),
    ("replknet3d_31b", 4, 16): Target(times_torch=1 / 5),
}

METHOD = (
    "Random weights and images; DCNv4's offsets are of about a pixel. "
    "Training is forward and backward under autocast, without an optimizer or dropout. Inference is "
    "under autocast, after the model's own merging of branches and folding of BatchNorm. The first step includes "
    "compiling or loading kernels and, for the first backend, starting PyTorch's libraries. Against plain PyTorch in "
    f"the same dtype, the loss must be within {LOSS_BOUND:.0%}, and each depthwise or DCNv4 layer within twice the "
    "operators' error bound on the same input; the table shows the worst layer. Against fp32, the logits must be "
    f"within {LOGITS_FLOOR:g} or {LOGITS_FACTOR} times the error of plain PyTorch in the same dtype."
)


class Workload(NamedTuple):
    model: str
    mode: str  # "training" or "inference"
    batch_size: int
    image_size: int
    dtype: str
    layout: str
    frames: int | None = None  # of a clip, for video models

    def targets(self, device: str) -> dict[str, Target]:
        target = _TRAINING_TARGETS.get((self.model, self.batch_size, self.frames))
        if target is None or (device, self.mode, self.image_size, self.dtype) != ("cuda", "training", 224, "bf16"):
            return {}
        return dict.fromkeys(("custom", "auto"), target)


def default_frames(model: str) -> int | None:
    return CLIP_FORMATS[get_arch_name(model)].frames if takes_clips(model) else None


def default_batch_size(model: str, on_gpu: bool) -> int:
    if not on_gpu:
        return 2 if takes_clips(model) else 8
    return _CLIP_BATCH_SIZES.get(get_arch_name(model), 16) if takes_clips(model) else 64


class _Outputs(NamedTuple):
    logits: torch.Tensor
    loss: torch.Tensor


class _Network:
    """One model and batch for all backends. With no optimizer, every step computes the same."""

    def __init__(self, workload: Workload, device: torch.device) -> None:
        self.device, self.dtype, self.training = device, workload.dtype, workload.mode == "training"
        torch.manual_seed(0)
        with device:
            model = ops.accelerate(models.create_model(workload.model))
        _scatter_points(model)
        image_shape = (3, *filter(None, [workload.frames]), workload.image_size, workload.image_size)
        if not self.training:
            model = _for_inference(model, torch.randn(CALIBRATION_IMAGES, *image_shape, device=device))
        self.model = model.to(device).train(self.training)
        for layer in self.model.modules():
            if isinstance(layer, nn.Dropout):
                layer.eval()  # on a GPU its mask depends on the dtype, which would hide any error in the logits
        if workload.layout == "channels_last":
            self.model.to(memory_format=torch.channels_last_3d if workload.frames else torch.channels_last)
        self.parameters = list(self.model.parameters())
        self.images = in_layout(torch.randn(workload.batch_size, *image_shape, device=device), workload.layout)
        self.labels = torch.arange(workload.batch_size, device=device)

    def _forward(self, dtype: str) -> _Outputs:
        with torch.autocast(self.device.type, DTYPES[dtype] if dtype != "fp32" else None, enabled=dtype != "fp32"):
            logits = self.model(self.images)
        return _Outputs(logits, F.cross_entropy(logits.float(), self.labels % logits.shape[1]))

    def step(self) -> _Outputs:
        for parameter in self.parameters:  # as an optimizer does it; the model's own zero_grad walks every module
            parameter.grad = None
        with torch.set_grad_enabled(self.training):
            logits, loss = self._forward(self.dtype)
        if self.training:
            loss.backward()
        return _Outputs(logits.detach(), loss.detach())

    def first_step(self, backend: str, measurement: Measurement) -> _Outputs:
        outputs: list[_Outputs] = []
        torch.manual_seed(1)  # the same stochastic depth for every backend
        with ops.use_backend(backend), ops.record_backends() as ran:
            measurement.first_step_seconds = timing.wall_seconds(lambda: outputs.append(self.step()), self.device)
        measurement.ran = sorted(ran)
        return outputs[0]

    def in_plain_pytorch(self, dtype: str) -> _Outputs:
        torch.manual_seed(1)
        with ops.use_backend("torch"), torch.no_grad():
            return self._forward(dtype)

    def worst_layer_error(self, backend: str) -> float:
        """The sharp check. In bf16, rounding alone can move a deep random network's logits by half their size."""
        errors = [0.0]

        def compare(layer: nn.Module, inputs: tuple[torch.Tensor, ...], output: torch.Tensor) -> None:
            with ops.use_backend("torch"):
                errors.append(relative_error(output, layer.forward(*inputs)))

        layers = [layer for layer in self.model.modules() if isinstance(layer, _CHECKED_LAYERS)]
        with ExitStack() as hooks, ops.use_backend(backend), torch.no_grad():
            for layer in layers:
                hooks.enter_context(layer.register_forward_hook(compare))
            self._forward(self.dtype)
        return torch.tensor(errors).max().item()  # unlike Python's max, this keeps a NaN

    def time(self, backend: str, budget_seconds: float, measurement: Measurement) -> None:
        with ops.use_backend(backend):
            self.step()  # the allocator settles after another backend's steps
            if self.device.type == "cuda":
                torch.cuda.reset_peak_memory_stats(self.device)
            result = timing.wall_time(self.step, self.device, budget_seconds)
        measurement.milliseconds["step"], measurement.repeats["step"] = result.milliseconds, result.repeats
        if self.device.type == "cuda":
            measurement.peak_bytes = torch.cuda.max_memory_allocated(self.device)


def measure_network(workload: Workload, backends: Sequence[str], device: torch.device, budget_seconds: float) -> Cell:
    measurements = {backend: Measurement() for backend in backends}
    try:
        _measure(_Network(workload, device), budget_seconds, measurements)
    except Exception as error:  # whatever went wrong, the other cells are still wanted
        for measurement in measurements.values():
            if not measurement.failure:
                measurement.fail(error)
    settings = {name: value for name, value in workload._asdict().items() if name != "model" and value is not None}
    return Cell(workload.model, settings, measurements, workload.targets(device.type))


def _measure(network: _Network, budget_seconds: float, measurements: dict[str, Measurement]) -> None:
    # First steps come before the references, which would warm things up for them.
    outputs = {}
    for backend, measurement in measurements.items():
        try:
            outputs[backend] = network.first_step(backend, measurement)
        except Exception as error:
            measurement.fail(error)

    reference, baseline = network.in_plain_pytorch("fp32"), network.in_plain_pytorch(network.dtype)
    yardstick = relative_error(baseline.logits, reference.logits)
    bounds = {
        "layers": 2 * ERROR_BOUNDS[network.dtype],  # each side may be off by the bound
        "logits": max(LOGITS_FLOOR, LOGITS_FACTOR * yardstick),
        "loss": LOSS_BOUND,
    }
    for backend, output in outputs.items():
        measurement = measurements[backend]
        try:
            errors = measurement.errors = {
                "layers": network.worst_layer_error(backend),
                "logits": relative_error(output.logits, reference.logits),
                "loss": relative_error(output.loss, baseline.loss),
            }
            excesses = [
                f"{name} off by {errors[name]:.1e}, over {bound:.1e}"
                for name, bound in bounds.items()
                if not errors[name] <= bound
            ]
            if excesses:
                measurement.failure = f"disagrees with plain PyTorch: {'; '.join(excesses)}"
            network.time(backend, budget_seconds, measurement)
        except Exception as error:
            measurement.fail(error)


@torch.no_grad()
def _scatter_points(model: nn.Module) -> None:
    """A fresh DCNv4 weights a regular grid by zero, which would flatter its time and leave nothing to check."""
    for layer in model.modules():
        if isinstance(layer, ops.DCNv4):
            layer.offset_mask.weight.normal_(std=0.5 / layer.channels**0.5)
            layer.offset_mask.bias.uniform_(-1, 1)


def _for_inference(model: nn.Module, images: torch.Tensor) -> nn.Module:
    # With BatchNorm's initial statistics a deep network's activations overflow or vanish.
    with ops.use_backend("torch"):
        update_bn([images], model)
    return ops.accelerate(reparameterize_model(model.eval(), inplace=True))
