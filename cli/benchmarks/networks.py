"""Checks and times a whole model's training step or inference."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import NamedTuple

import torch
import torch.nn.functional as F
from timm.layers import DropPath
from timm.models import get_arch_name
from timm.utils import reparameterize_model
from torch import nn
from torch.optim.swa_utils import update_bn

from ... import models, ops
from ...models.video.clips import CLIP_FORMATS, takes_clips
from ...ops.backends import WITH_OUR_KERNELS
from ...ops.layout import memory_format
from ...training.engine.speed import FastLoss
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
# Of RepLKNet-31B channels-last with a CUDA graph, as train.py and FastInference run it, by mode and batch size.
_GRAPH_TARGETS = {("training", 64): Target(45), ("inference", 64): Target(9), ("inference", 1): Target(2)}

METHOD = (
    "Random weights and images; DCNv4's offsets are of about a pixel. "
    "Training is forward and backward under autocast, without an optimizer or dropout. Inference is "
    "under autocast, after the model's own merging of branches and folding of BatchNorm; with a CUDA graph or "
    "compiled it is `FastInference`, which also casts the weights once. The first step includes "
    "compiling or loading kernels and, for the first backend, starting PyTorch's libraries. Against plain PyTorch in "
    f"the same dtype, the loss must be within {LOSS_BOUND:.0%}, and each depthwise or DCNv4 layer within twice the "
    "operators' error bound on the same input; the table shows the worst layer. Against fp32, the logits must be "
    f"within {LOGITS_FLOOR:g} or {LOGITS_FACTOR} times the error of plain PyTorch in the same dtype. "
    "Peak memory is what PyTorch allocated or, with a CUDA graph, reserved. It includes the fp32 model."
)


class Workload(NamedTuple):
    model: str
    mode: str  # "training" or "inference"
    batch_size: int
    image_size: int
    dtype: str
    layout: str
    frames: int | None = None  # of a clip, for video models
    cuda_graph: bool = False
    compile: bool = False

    def targets(self, device: str) -> dict[str, Target]:
        target = _TRAINING_TARGETS.get((self.model, self.batch_size, self.frames)) if self.mode == "training" else None
        if self.model == "replknet_31b" and self.cuda_graph and self.layout == "channels_last":
            target = _GRAPH_TARGETS.get((self.mode, self.batch_size))
        if target is None or (device, self.image_size, self.dtype) != ("cuda", 224, "bf16"):
            return {}
        return dict.fromkeys(WITH_OUR_KERNELS, target)


def default_frames(model: str) -> int | None:
    return CLIP_FORMATS[get_arch_name(model)].frames if takes_clips(model) else None


def default_batch_size(model: str, on_gpu: bool) -> int:
    if not on_gpu:
        return 2 if takes_clips(model) else 8
    return _CLIP_BATCH_SIZES.get(get_arch_name(model), 16) if takes_clips(model) else 64


class _Outputs(NamedTuple):
    logits: torch.Tensor
    loss: torch.Tensor


class _Objective(nn.Module):
    """Keeps the logits, to check them. A graph's replay refills that tensor."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        logits = self.model(images)
        self.logits = logits.detach()
        return _loss(logits, labels)


def _worst(errors: list[float]) -> float:
    return torch.tensor(errors).max().item()  # unlike Python's max, this keeps a NaN


def _loss(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(logits.float(), labels % logits.shape[1])


class _Network:
    """One model and batch for all backends. With no optimizer, every step computes the same."""

    def __init__(self, workload: Workload, device: torch.device) -> None:
        self.workload = workload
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
            # On a GPU their masks depend on the dtype or on the compiler, which would hide any error in the logits.
            if isinstance(layer, (nn.Dropout, DropPath) if workload.compile else nn.Dropout):
                layer.eval()
        if workload.layout == "channels_last":
            self.model.to(memory_format=memory_format(1 + len(image_shape), channels_last=True))
        self.parameters = list(self.model.parameters())
        self.images = in_layout(torch.randn(workload.batch_size, *image_shape, device=device), workload.layout)
        self.labels = torch.arange(workload.batch_size, device=device)

    def _autocast(self, dtype: str) -> torch.autocast:
        return torch.autocast(self.device.type, DTYPES[dtype] if dtype != "fp32" else None, enabled=dtype != "fp32")

    @torch.no_grad()
    def _forward(self, dtype: str) -> _Outputs:
        with self._autocast(dtype):
            logits = self.model(self.images)
        return _Outputs(logits, _loss(logits, self.labels))

    def make_step(self) -> Callable[[], _Outputs]:
        """For the present backend. A graph holds its memory for as long as the step is kept."""
        return self._training_step() if self.training else self._inference_step()

    def _training_step(self) -> Callable[[], _Outputs]:
        objective = _Objective(self.model)
        fast = FastLoss(objective, len(self.images), self.workload.cuda_graph, self.workload.compile)

        def step() -> _Outputs:
            for parameter in self.parameters:  # as an optimizer does it; the model's own zero_grad walks every module
                parameter.grad = None
            with self._autocast(self.dtype):
                loss = fast(self.images, self.labels)
            if self.workload.cuda_graph and fast.graph is None:
                raise MemoryError("a CUDA graph of the step does not fit")
            loss.backward()
            return _Outputs(objective.logits.clone(), loss.detach())

        return step

    def _inference_step(self) -> Callable[[], _Outputs]:
        work = self.workload
        if not (work.cuda_graph or work.compile):
            return lambda: self._forward(self.dtype)
        fast = models.FastInference(
            self.model,
            self.images,
            dtype=DTYPES[self.dtype],
            channels_last=work.layout == "channels_last",
            cuda_graph=work.cuda_graph,
            compile=work.compile,
        )
        return lambda: _Outputs(logits := fast(self.images), _loss(logits, self.labels))

    def first_step(self, backend: str, measurement: Measurement) -> _Outputs:
        outputs: list[_Outputs] = []
        torch.manual_seed(1)  # the same stochastic depth for every backend
        # To record it would compile another program than the one that is timed.
        unrecorded = self.workload.compile and backend == "torch"
        with ops.use_backend(backend), nullcontext({backend}) if unrecorded else ops.record_backends() as ran:
            measurement.first_step_seconds = timing.wall_seconds(
                lambda: outputs.append(self.make_step()()), self.device
            )
        measurement.ran = sorted(ran)
        return outputs[0]

    def in_plain_pytorch(self, dtype: str) -> _Outputs:
        torch.manual_seed(1)
        with ops.use_backend("torch"):
            return self._forward(dtype)

    def worst_layer_error(self, backend: str) -> float:
        """The sharp check. In bf16, rounding alone can move a deep random network's logits by half their size."""
        errors = [0.0]

        def compare(layer: nn.Module, inputs: tuple[torch.Tensor, ...], output: torch.Tensor) -> None:
            with ops.use_backend("torch"):
                errors.append(relative_error(output, layer.forward(*inputs)))

        layers = [layer for layer in self.model.modules() if isinstance(layer, _CHECKED_LAYERS)]
        with ExitStack() as hooks, ops.use_backend(backend):
            for layer in layers:
                hooks.enter_context(layer.register_forward_hook(compare))
            self._forward(self.dtype)
        return _worst(errors)

    def time(self, backend: str, budget_seconds: float, measurement: Measurement) -> _Outputs:
        """Returns what the timed step computes, since that is another graph than the first step's."""
        on_gpu, graphed = self.device.type == "cuda", self.workload.cuda_graph
        if on_gpu:
            torch._C._cuda_clearCublasWorkspaces()  # each earlier capture's stream has left one
        torch.manual_seed(1)
        with ops.use_backend(backend):
            step = self.make_step()
            outputs = step()  # the allocator settles after another backend's steps
            if on_gpu:
                gc.collect()  # earlier cells' compiled models
                if graphed:
                    torch.cuda.empty_cache()
                torch.cuda.reset_peak_memory_stats(self.device)
            result = timing.wall_time(step, self.device, budget_seconds)
        measurement.milliseconds["step"], measurement.repeats["step"] = result.milliseconds, result.repeats
        if on_gpu:  # what a graph keeps counts as reserved only
            peak = torch.cuda.max_memory_reserved if graphed else torch.cuda.max_memory_allocated
            measurement.peak_bytes = peak(self.device)
        return outputs


def measure_network(workload: Workload, backends: Sequence[str], device: torch.device, budget_seconds: float) -> Cell:
    measurements = {backend: Measurement() for backend in backends}
    try:
        with _compiling_afresh() if workload.compile else nullcontext():
            _measure(_Network(workload, device), budget_seconds, measurements)
    except Exception as error:  # whatever went wrong, the other cells are still wanted
        for measurement in measurements.values():
            if not measurement.failure:
                measurement.fail(error)
    settings = {name: value for name, value in workload._asdict().items() if name != "model" and value}
    return Cell(workload.model, settings, measurements, workload.targets(device.type))


@contextmanager
def _compiling_afresh() -> Iterator[None]:
    """After eight versions of one function, PyTorch would run the next ones uncompiled."""
    torch.compiler.reset()
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        yield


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
            layers = network.worst_layer_error(backend)
            steps = output, network.time(backend, budget_seconds, measurement)
            errors = measurement.errors = {
                "layers": layers,
                "logits": _worst([relative_error(step.logits, reference.logits) for step in steps]),
                "loss": _worst([relative_error(step.loss, baseline.loss) for step in steps]),
            }
            excesses = [
                f"{name} off by {errors[name]:.1e}, over {bound:.1e}"
                for name, bound in bounds.items()
                if not errors[name] <= bound
            ]
            if excesses:
                measurement.failure = f"disagrees with plain PyTorch: {'; '.join(excesses)}"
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
