"""Settles the `trainer` keys that change only a step's speed, and runs a loss under them."""

from typing import Any

import torch
from timm.models import ConvNeXt, ResNet
from torch import Tensor, nn

from ...models.image.classifier import StagedClassifier
from ...models.segmentation.mednext import AnySize
from ...models.segmentation.upernet import UPerNet
from ...ops.backends import WITH_OUR_KERNELS
from ...ops.runtime.graphs import Replayer
from ..config.schema import TrainConfig


def uses_channels_last(config: TrainConfig, model: nn.Module, device: torch.device, precision: str) -> bool:
    """Unless told, only where it is faster. On PyTorch's depthwise kernels it takes twice as long."""
    if config.trainer.channels_last is not None:
        return config.trainer.channels_last
    gains = getattr(model, "gains_from_channels_last", False)
    return gains and device.type == "cuda" and "16" in precision and config.backend in WITH_OUR_KERNELS


def graph_unsupported_reason(config: TrainConfig, on_cuda: bool) -> str | None:
    if not on_cuda:
        return "the run is not on a CUDA GPU"
    if config.trainer.syncs_batchnorm:
        return "trainer.sync_batchnorm=true waits for the other GPUs"
    return None


def uses_graph(config: TrainConfig, device: torch.device, by_default: bool) -> bool:
    wanted = by_default if config.trainer.cuda_graph is None else config.trainer.cuda_graph
    return wanted and not graph_unsupported_reason(config, device.type == "cuda")


def suits_graph(config: TrainConfig, model: nn.Module) -> bool:
    """A replay skips the model's Python, so a model that is not ours might silently lose a choice made there."""
    if isinstance(model, UPerNet):  # those two of timm's make none
        is_known = isinstance(model.backbone, StagedClassifier) or type(model.backbone) in (ConvNeXt, ResNet)
    else:
        is_known = isinstance(model, StagedClassifier | AnySize)
    return is_known and config.backend in WITH_OUR_KERNELS


class FastLoss:
    """Runs `objective` compiled, as a CUDA graph, or both on whole batches, and as it is on an epoch's smaller last."""

    def __init__(self, objective: nn.Module, batch_size: int, graph: bool, compile: bool) -> None:
        self.objective, self._batch_size = objective, batch_size
        # From the first step on, so that a resumed run equals an unbroken one.
        self.replayer = Replayer(eager_calls=0) if graph else None
        self.compiled = compile
        if compile:
            objective.compile(dynamic=False)

    def __call__(self, *inputs: Tensor) -> Any:
        if len(inputs[0]) != self._batch_size:
            self.make_room()
            return self.objective.forward(*inputs)
        return self.replayer(self.objective, self.objective, *inputs) if self.replayer else self.objective(*inputs)

    def make_room(self) -> None:
        """Before other work: gives up the graph, until the next whole batch, if memory is short."""
        if self.replayer:
            self.replayer.make_room()
