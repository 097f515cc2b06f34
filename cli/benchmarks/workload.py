"""A whole model to time: its random weights and batch, and how its results are checked."""

from typing import NamedTuple

import timm
import torch
import torch.nn.functional as F
from timm.layers import DropPath
from timm.models import get_arch_name
from torch import Tensor, nn

from ... import models, ops
from ...models.deploy.outputs import main_output
from ...models.video.clips import CLIP_FORMATS, takes_clips
from ...ops.layout import memory_format
from . import volumes
from .agreement import relative_error
from .cells import DTYPES, Measurement, in_layout

LOSS_BOUND = 0.02
# A deep network magnifies rounding by an amount that only a run can tell, so plain PyTorch's error sets the bound.
LOGITS_FACTOR, LOGITS_FLOOR = 3, 1e-3

_CLIP_BATCH_SIZES = {"replknet3d_31b": 4, "csn_r101": 8}

METHOD = (
    "Random weights and images, without dropout; DCNv4's offsets are of about a pixel. The loss must be within "
    f"{LOSS_BOUND:.0%} of plain PyTorch's in the same dtype. Against fp32, the logits must be within {LOGITS_FLOOR:g} "
    f"or {LOGITS_FACTOR} times the error of plain PyTorch in the same dtype. The first step includes compiling or "
    "loading kernels and, early in a process, starting PyTorch's libraries."
)


class Saved(NamedTuple):
    """What a batch needs to know of a checkpoint's model."""

    architecture: str
    input_size: tuple[int, ...]
    classes: int

    @classmethod
    def read(cls, path: str) -> "Saved":
        description = models.load_classifier(models.read_checkpoint(path)).description
        return cls(description.model_name, tuple(description.preprocessing["input_size"]), len(description.class_names))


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
    kernel_size: int | tuple[int, ...] | None = None  # to grow to
    saved: Saved | None = None  # if `model` names a checkpoint

    @property
    def settings(self) -> dict[str, object]:
        return {name: value for name, value in self._asdict().items() if name not in ("model", "saved") and value}

    @property
    def _takes_volumes(self) -> bool:
        return volumes.is_model(self.model)

    def create_model(self, device: torch.device) -> nn.Module:
        """As its library builds it, with the same weights at every call."""
        torch.manual_seed(0)
        if self.saved:
            model = models.load_model(self.model).train()
        else:
            with device:
                model = volumes.create_model(self.model) if self._takes_volumes else timm.create_model(self.model)
            _scatter_points(model)
        if self.kernel_size:
            self._grow(model.to(device), self.kernel_size)
        for layer in model.to(device).modules():
            # Their masks depend on the dtype, the compiler and the step, which would hide any error in the logits.
            if isinstance(layer, (nn.Dropout, DropPath)):
                layer.eval()
        return model

    def _grow(self, model: nn.Module, size: int | tuple[int, ...]) -> None:
        """As training does. The new taps get small weights, since zeros would hide an error in them."""
        input_size = self._sample_shape if isinstance(size, int) else None
        for name in models.grow_kernels(model, size, input_size=input_size, volumetric=self._takes_volumes):
            weight = model.get_parameter(f"{name}.weight").detach()
            weight += 0.1 * weight.std() * torch.randn_like(weight)

    @property
    def _sample_shape(self) -> tuple[int, ...]:
        if self._takes_volumes:
            return 1, *[self.image_size] * 3
        channels = self.saved.input_size[0] if self.saved else 3
        return channels, *filter(None, [self.frames]), self.image_size, self.image_size

    def in_layout(self, model: nn.Module) -> nn.Module:
        if self.layout == "channels_last":
            model.to(memory_format=memory_format(5 if self.frames or self._takes_volumes else 4, channels_last=True))
        return model

    def batch(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """Images and labels, the same at every call."""
        generator = torch.Generator(device).manual_seed(1)
        images = torch.randn(self.batch_size, *self._sample_shape, generator=generator, device=device)
        labels = (images[:, 0] > 0).long() if self._takes_volumes else torch.arange(self.batch_size, device=device)
        return in_layout(images, self.layout), labels % self.saved.classes if self.saved else labels


class Outputs(NamedTuple):
    logits: Tensor
    loss: Tensor


class Reference:
    """What plain PyTorch computes, in fp32 and in `dtype`."""

    def __init__(self, model: nn.Module, images: Tensor, labels: Tensor, dtype: str) -> None:
        with ops.use_backend("torch"):
            exact, rounded = (forward(model, images, labels, each) for each in ("fp32", dtype))
        self._logits, self._loss = exact.logits.cpu(), rounded.loss.cpu()
        self._logits_bound = max(LOGITS_FLOOR, LOGITS_FACTOR * relative_error(rounded.logits, exact.logits))

    def judge(self, outputs: Outputs, measurement: Measurement) -> None:
        judge("logits", relative_error(outputs.logits.cpu(), self._logits), self._logits_bound, measurement)
        judge("loss", relative_error(outputs.loss.cpu(), self._loss), LOSS_BOUND, measurement)


def judge(name: str, error: float, bound: float, measurement: Measurement) -> None:
    measurement.errors[name] = error
    if not error <= bound:
        opening = f"{measurement.failure};" if measurement.failure else "disagrees with plain PyTorch:"
        measurement.failure = f"{opening} {name} off by {error:.1e}, over {bound:.1e}"


def default_frames(model: str) -> int | None:
    return CLIP_FORMATS[get_arch_name(model)].frames if takes_clips(model) else None


def default_batch_size(model: str, on_gpu: bool) -> int:
    if volumes.is_model(model):
        return 2
    if not on_gpu:
        return 2 if takes_clips(model) else 8
    return _CLIP_BATCH_SIZES.get(get_arch_name(model), 16) if takes_clips(model) else 64


def autocast(device: torch.device, dtype: str) -> torch.autocast:
    return torch.autocast(device.type, DTYPES[dtype] if dtype != "fp32" else None, enabled=dtype != "fp32")


def criterion(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.float(), labels % logits.shape[1])


@torch.no_grad()
def forward(model: nn.Module, images: Tensor, labels: Tensor, dtype: str) -> Outputs:
    with autocast(images.device, dtype):
        logits = main_output(model(images))
    return Outputs(logits, criterion(logits, labels))


@torch.no_grad()
def _scatter_points(model: nn.Module) -> None:
    """A fresh DCNv4 weights a regular grid by zero, which would flatter its time and leave nothing to check."""
    for layer in model.modules():
        if isinstance(layer, ops.DCNv4):
            layer.offset_mask.weight.normal_(std=0.5 / layer.channels**0.5)
            layer.offset_mask.bias.uniform_(-1, 1)
