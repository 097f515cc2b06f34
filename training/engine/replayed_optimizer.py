"""Replays the step of timm's Muon as a CUDA graph: its 35 launches for each matrix would hold up the host."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ...ops import torch_internals
from ...ops.runtime.capture import release_workspaces


class ReplayedStep:
    """Stands in for `optimizer.step`. Between steps the groups hold plain numbers, as schedules and checkpoints expect.

    A step is captured when it comes twice in a row with the same weights and the same settings, the rates aside.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer, self._step = optimizer, optimizer.step
        self._key: object = None
        self._state = optimizer.state  # loading a checkpoint replaces it
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        groups = self._optimizer.param_groups
        weights = [weight for group in groups for weight in group["params"] if weight.grad is not None]
        if not weights:
            return loss
        settings = [{name: value for name, value in group.items() if name not in ("lr", "params")} for group in groups]
        key = settings, [weight.data_ptr() for weight in weights]
        is_new = key != self._key or self._state is not self._optimizer.state
        self._key, self._state = key, self._optimizer.state
        if is_new:
            self.graph = None
            self._gradients = [torch.empty_like(weight) for weight in weights]
            self._rates = [torch.empty((), device=weights[0].device) for _ in groups]
        torch_internals.foreach_copy_(self._gradients, [weight.grad for weight in weights])
        for rate, group in zip(self._rates, groups, strict=True):
            rate.fill_(group["lr"])
        if is_new:
            with self._on_own_tensors(weights):
                self._step()
            return loss
        if self.graph is None:
            self.graph = self._capture(weights)
        self.graph.replay()
        return loss

    def _capture(self, weights: list[Tensor]) -> torch.cuda.CUDAGraph:
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            release_workspaces()
        # A loader's thread may pin memory meanwhile.
        with self._on_own_tensors(weights), torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            self._step()
        return graph

    @contextmanager
    def _on_own_tensors(self, weights: list[Tensor]) -> Iterator[None]:
        groups = self._optimizer.param_groups
        settings, gradients = [dict(group) for group in groups], [weight.grad for weight in weights]
        for group, rate in zip(groups, self._rates, strict=True):
            group.update(lr=rate, capturable=True)
        for weight, gradient in zip(weights, self._gradients, strict=True):
            weight.grad = gradient
            if "step" in (state := self._optimizer.state[weight]):  # a checkpoint leaves it on the CPU
                state["step"] = state["step"].to(weight.device)
        try:
            yield
        finally:
            for group, before in zip(groups, settings, strict=True):
                group.update(before)
            for weight, given in zip(weights, gradients, strict=True):
                weight.grad = given
