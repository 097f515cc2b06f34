"""A replayed call as one node of autograd's graph."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import backends, torch_internals
from .capture import CapturedCall


class Replay:
    """One call through `captured`, which stands in for `function`.

    A graph's backward can run once, right after its forward, for a fixed set of outputs. Any other backward calls
    `function` again, as a checkpoint would, and tells `on_recompute` which outputs had a gradient.
    """

    def __init__(
        self,
        captured: CapturedCall,
        function: Callable[..., Any],
        state: Sequence[Tensor],
        on_recompute: Callable[[list[int] | None], None],
    ) -> None:
        self._function, self._on_recompute = function, on_recompute
        self._model_state, self._parameters = captured.state, captured.parameters
        self._before = {id(tensor): tensor.detach().clone() for tensor in state}
        self._changed = captured.changed
        self._backend = backends.requested(None)
        self._autocast = torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled("cuda")
        self.captured: CapturedCall | None = captured  # while the graph's memory holds this call's activations

    def __call__(self, inputs: Sequence[Tensor]) -> Any:
        captured = self.captured
        assert captured is not None
        outputs = _Replayed.apply(self, len(inputs), *inputs, *captured.parameters)
        self._random_state = captured.random_state
        return captured.rebuild(outputs)

    def backward(self, inputs: Sequence[Tensor], grad_outputs: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        captured, self.captured = self.captured, None
        given = {place: gradient for place, gradient in enumerate(grad_outputs) if gradient is not None}
        if not given:
            return [None] * (len(inputs) + len(self._parameters))
        if captured is None or torch.is_grad_enabled():
            self._on_recompute(None)
        elif list(given) == captured.differentiated:
            return captured.backward(list(given.values()))
        else:
            self._on_recompute(list(given))
        return self._recompute(inputs, given)

    def _recompute(self, inputs: Sequence[Tensor], given: dict[int, Tensor]) -> list[Tensor | None]:
        again, device = torch.is_grad_enabled(), inputs[0].device
        # Copies, so that running statistics count the batch once.
        substitutes = {id(each): self._before.get(id(each), each).detach().clone() for each in self._changed}
        with torch.enable_grad():
            # Views, so that the hooks of the tensors themselves run once.
            views = [each.view_as(each) for each in (*inputs, *self._parameters)]
        substitutes |= dict(zip(map(id, self._parameters), views[len(inputs) :], strict=True))
        wanted = [view for view in views if view.requires_grad]
        with self._model_state.reinstated(substitutes), torch.random.fork_rng([device]):
            torch.cuda.set_rng_state(self._random_state, device)
            with torch.enable_grad(), backends.use_backend(self._backend), torch.autocast("cuda", *self._autocast):
                leaves = torch_internals.pytree.tree_leaves(self._function(*views[: len(inputs)]))
            outputs = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
            chosen, gradients = [outputs[place] for place in given], list(given.values())
            found = iter(torch.autograd.grad(chosen, wanted, gradients, create_graph=again, allow_unused=True))
        return [next(found) if view.requires_grad else None for view in views]


def state_that_outputs_read(model: nn.Module, changed: Sequence[Tensor]) -> list[Tensor]:
    """Of the tensors that a call changes, those a recomputation needs as they were. BatchNorm only writes its own."""
    norms = [layer for layer in model.modules() if isinstance(layer, nn.modules.batchnorm._BatchNorm)]
    statistics = {id(buffer) for norm in norms for buffer in norm.buffers(recurse=False)}
    return [tensor for tensor in changed if id(tensor) not in statistics]


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, replay: Replay, input_count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        captured = replay.captured
        assert captured is not None
        ctx.replay = replay
        ctx.save_for_backward(*tensors[:input_count])
        ctx.set_materialize_grads(False)
        outputs = captured.forward(tensors[:input_count])
        ctx.mark_non_differentiable(*(each for at, each in enumerate(outputs) if at not in captured.differentiable))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.replay.backward(ctx.saved_tensors, grad_outputs)
