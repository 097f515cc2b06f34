"""Replays a loss and its backward pass as one CUDA graph, for steps so short that the host could not keep up."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ...models.deploy.capture import capturing
from ...models.memory import free_bytes

_WARM_UPS = 2  # kernels compile and libraries allocate on first use, which a capture forbids


class GraphedLoss:
    """Stands in for `objective`, a module that maps tensors of fixed shapes to a loss without waiting for the GPU."""

    def __init__(self, objective: nn.Module, examples: Sequence[Tensor]) -> None:
        named = {name: parameter for name, parameter in objective.named_parameters() if parameter.requires_grad}
        self._parameters = list(named.values())
        self._inputs = tuple(example.clone() for example in examples)
        # The parameters' own gradient hooks, such as DDP's, must stay out of the graph.
        aliases = {name: parameter.detach().requires_grad_() for name, parameter in named.items()}
        precision = {"dtype": torch.get_autocast_dtype("cuda"), "enabled": torch.is_autocast_enabled("cuda")}

        def step() -> tuple[Tensor, Sequence[Tensor]]:
            with torch.autocast("cuda", cache_enabled=False, **precision):  # type: ignore[arg-type]
                loss = torch.func.functional_call(objective, aliases, self._inputs)
            with torch.autocast("cuda", enabled=False):
                return loss.detach(), torch.autograd.grad(loss, list(aliases.values()), materialize_grads=True)

        with _leaving_no_trace(objective):
            stream = torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                for _ in range(_WARM_UPS):
                    step()
            self._graph = torch.cuda.CUDAGraph()
            with capturing(self._graph, stream):
                reserved = torch.cuda.memory_reserved()
                self._loss, gradients = step()
                self._gradients = list(map(_with_strides_of, self._parameters, gradients))
        self._bytes = torch.cuda.memory_reserved() - reserved

    def __call__(self, *inputs: Tensor) -> Tensor:
        """The loss, whose `backward` must come before the next call."""
        for held, given in zip(self._inputs, inputs, strict=True):
            held.copy_(given)
        self._graph.replay()
        return _KnownGradients.apply(self._loss, self._gradients, *self._parameters)

    def leaves_room(self) -> bool:
        """Whether a step without the graph would fit beside it. A graph keeps its memory between replays."""
        return self._spare_bytes() > self._bytes

    def leaves_room_for_optimizer(self) -> bool:
        """Whether the gradients' copies and Adam's two moments fit beside the graph."""
        return self._spare_bytes() > 3 * sum(parameter.nbytes for parameter in self._parameters)

    def _spare_bytes(self) -> int:
        return free_bytes(self._loss.device) - self._bytes  # PyTorch counts the graph's memory as cached


@contextmanager
def _leaving_no_trace(objective: nn.Module) -> Iterator[None]:
    """Restores BatchNorm's statistics and the random state, so that a resumed run equals an unbroken one."""
    buffers = [(buffer, buffer.clone()) for buffer in objective.buffers()]
    random_state = torch.cuda.get_rng_state()
    try:
        yield
    finally:
        torch.cuda.synchronize()
        for buffer, before in buffers:
            buffer.copy_(before)
        torch.cuda.set_rng_state(random_state)


def _with_strides_of(parameter: Tensor, gradient: Tensor) -> Tensor:
    """Or autograd would copy each gradient again on every step."""
    if parameter.is_contiguous() and gradient.is_contiguous():  # they may still differ on axes of length 1
        return gradient.as_strided(parameter.shape, parameter.stride())
    return gradient if gradient.stride() == parameter.stride() else torch.empty_like(parameter).copy_(gradient)


class _KnownGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: list[Tensor], *parameters: Tensor) -> Tensor:
        ctx.gradients = gradients
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        # New tensors, since the next replay overwrites the graph's and gradients may be accumulating.
        return None, None, *torch._foreach_mul(ctx.gradients, scale)
