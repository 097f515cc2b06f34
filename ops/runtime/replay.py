"""A replayed call in autograd's graph: a chain of nodes, one for each stage of its backward pass."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import backends, torch_internals
from ..binding import Gradients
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
        self._changed, self._stages = captured.changed, captured.stages
        self._later_stage: Callable[[int], Gradients]
        self._backend = backends.requested(None)
        self._autocast = torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled("cuda")
        self.captured: CapturedCall | None = captured  # while the graph's memory holds this call's activations

    def __call__(self, inputs: Sequence[Tensor]) -> Any:
        captured = self.captured
        assert captured is not None
        outputs = captured.forward(inputs)  # first, so that the GPU works while the nodes are made
        self._random_state, leaves, link = captured.random_state, [*inputs, *captured.parameters], None
        for stage in range(len(self._stages) - 1, 0, -1):
            link = _LaterStage.apply(self, stage, outputs, link, *(leaves[place] for place in self._stages[stage]))
        first = [leaves[place] for place in self._stages[0]]
        return captured.rebuild(_FirstStage.apply(self, len(inputs), outputs, link, *inputs, *first))

    def first_stage(self, inputs: Sequence[Tensor], grad_outputs: Gradients) -> Gradients:
        captured, self.captured = self.captured, None
        given = {place: gradient for place, gradient in enumerate(grad_outputs) if gradient is not None}
        is_replayable = captured is not None and not torch.is_grad_enabled()
        if captured is not None and is_replayable and list(given) == captured.differentiated:
            self._later_stage = captured.backward
            gradients = captured.backward(0, list(given.values()))
        else:
            found: list = [None] * (len(inputs) + len(self._parameters))
            if given:
                self._on_recompute(list(given) if is_replayable else None)
                found = self._recompute(inputs, given)
            by_stage = {stage: [found[place] for place in places] for stage, places in enumerate(self._stages)}
            self._later_stage, gradients = by_stage.pop, by_stage.pop(0)
        return self._finishing(0, gradients)

    def later_stage(self, stage: int) -> Gradients:
        return self._finishing(stage, self._later_stage(stage))

    def _finishing(self, stage: int, gradients: Gradients) -> Gradients:
        if stage == len(self._stages) - 1:
            del self._later_stage  # or an output that the user keeps would keep the graphs' memory
        return gradients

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


class _FirstStage(torch.autograd.Function):
    """Gives the outputs their history. It takes the inputs once more than its own leaves, to save them."""

    @staticmethod
    def forward(
        ctx: Any, replay: Replay, input_count: int, outputs: list[Tensor], link: Any, *tensors: Tensor
    ) -> tuple:
        assert replay.captured is not None
        ctx.replay, differentiable = replay, replay.captured.differentiable
        ctx.save_for_backward(*tensors[:input_count])
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(each for at, each in enumerate(outputs) if at not in differentiable))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        return *[None] * (4 + len(inputs)), *ctx.replay.first_stage(inputs, grad_outputs)


class _LaterStage(torch.autograd.Function):
    """Its output is only a link, by which autograd runs it after the stage before."""

    @staticmethod
    def forward(ctx: Any, replay: Replay, stage: int, outputs: list[Tensor], link: Any, *leaves: Tensor) -> Tensor:
        ctx.replay, ctx.stage = replay, stage
        ctx.set_materialize_grads(False)
        return outputs[0].new_empty(0, dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[Tensor | None, ...]:
        return None, None, None, None, *ctx.replay.later_stage(ctx.stage)
