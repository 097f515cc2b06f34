"""Replays a loss and its backward pass as one CUDA graph, for steps so short that the host could not keep up."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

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

        random_state = torch.cuda.get_rng_state()
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(_WARM_UPS):
                step()
        torch.cuda.current_stream().wait_stream(stream)
        self._graph = torch.cuda.CUDAGraph()
        # A loader's thread may pin memory meanwhile.
        with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
            self._loss, gradients = step()
            # In the parameters' layouts, or autograd would copy each one again on every step.
            self._gradients = [
                gradient if gradient.stride() == parameter.stride() else torch.empty_like(parameter).copy_(gradient)
                for gradient, parameter in zip(gradients, self._parameters, strict=True)
            ]
        torch.cuda.set_rng_state(random_state)  # so that a resumed run's first step draws what an unbroken run's does

    def __call__(self, *inputs: Tensor) -> Tensor:
        """The loss, whose `backward` must come before the next call."""
        for held, given in zip(self._inputs, inputs, strict=True):
            held.copy_(given)
        self._graph.replay()
        return _KnownGradients.apply(self._loss, self._gradients, *self._parameters)


class _KnownGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: list[Tensor], *parameters: Tensor) -> Tensor:
        ctx.gradients = gradients
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        # New tensors, since the next replay overwrites the graph's and gradients may be accumulating.
        return None, None, *torch._foreach_mul(ctx.gradients, scale)
