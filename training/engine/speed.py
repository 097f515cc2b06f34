"""Settles the `trainer` keys that change only a step's speed, and runs a loss under them."""

import logging
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ...models.image.classifier import StagedClassifier
from ...models.memory import is_out_of_memory
from ...ops.backends import WITH_OUR_KERNELS
from ..config.schema import TrainConfig
from .graphs import GraphedLoss

logger = logging.getLogger(__name__)


def uses_channels_last(config: TrainConfig, model: nn.Module, device: torch.device, precision: str) -> bool:
    """Unless told, only where it is faster. On PyTorch's depthwise kernels it takes twice as long."""
    if config.trainer.channels_last is not None:
        return config.trainer.channels_last
    gains = isinstance(model, StagedClassifier) and model.gains_from_channels_last
    return gains and device.type == "cuda" and "16" in precision and config.backend in WITH_OUR_KERNELS


def graph_obstacle(config: TrainConfig, on_cuda: bool, precision: str) -> str | None:
    if not on_cuda:
        return "the run is not on a CUDA GPU"
    if precision == "16-mixed":
        return "trainer.precision=16-mixed scales the loss before its backward pass, which a graph has already run"
    if config.model.grad_checkpointing:
        return "model.grad_checkpointing=true recomputes outside the graph"
    if config.trainer.syncs_batchnorm:
        return "trainer.sync_batchnorm=true waits for the other GPUs"
    return None


def uses_graph(config: TrainConfig, device: torch.device, precision: str, by_default: bool) -> bool:
    wanted = by_default if config.trainer.cuda_graph is None else config.trainer.cuda_graph
    return wanted and not graph_obstacle(config, device.type == "cuda", precision)


def suits_graph(config: TrainConfig, model: nn.Module) -> bool:
    """A replay skips the model's Python, so a classifier that is not ours might silently lose a random choice.

    On several GPUs, gradients could no longer be exchanged during the backward pass.
    """
    return isinstance(model, StagedClassifier) and config.backend in WITH_OUR_KERNELS and config.trainer.ranks == 1


class FastLoss:
    """Runs `objective` compiled, as a CUDA graph, or both on whole batches, and as it is on an epoch's smaller last."""

    def __init__(self, objective: nn.Module, batch_size: int, graph: bool, compile: bool) -> None:
        self.objective, self._batch_size, self._wants_graph = objective, batch_size, graph
        self.graph: GraphedLoss | None = None
        if compile:
            objective.compile(dynamic=False)

    def __call__(self, *inputs: Tensor) -> Tensor:
        if len(inputs[0]) != self._batch_size:
            self.make_room()
            return self.objective.forward(*inputs)
        if self._wants_graph and self.graph is None:
            self._capture(inputs)
        return (self.graph or self.objective)(*inputs)

    def make_room(self) -> None:
        """Before other work: gives up the graph, until the next whole batch, unless as much memory again is free."""
        if self.graph and not self.graph.leaves_room():
            self.graph = None

    def _capture(self, inputs: Sequence[Tensor]) -> None:
        try:
            graph = GraphedLoss(self.objective, inputs)
            self.graph = graph if graph.leaves_room_for_optimizer() else None
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
        if self.graph is None:
            logger.warning("a CUDA graph of the step does not fit in memory, so training goes on without one")
            self._wants_graph = False
