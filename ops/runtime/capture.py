"""Captures one call as CUDA graphs, forward and backward. Small kernels take longer to launch than to run."""

import gc
import random
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed, nn

from .. import backends, torch_internals
from ..modes import cudnn_settings
from .model_state import CONSTANTS, ModelState

# Under DDP the backward pass is cut into this many graphs, so that gradients are exchanged while the rest run.
_STAGES = 8

_rehearsing: set[int] = set()  # streams, so that it holds on autograd's threads too


def is_under_way() -> bool:
    """Whether the current stream's work is captured, or rehearsed for a capture. Host time is then no concern."""
    return torch.cuda.is_current_stream_capturing() or (
        bool(_rehearsing) and torch.cuda.current_stream().cuda_stream in _rehearsing
    )


def release_workspaces() -> None:
    """Frees cuBLAS's workspaces of the current stream, so that the next capture allocates them in its own pool.

    Anywhere else they may not last: to reset a graph frees those of its stream, though other graphs still use them
    (pytorch/pytorch#193402). That is also the only way to free them for one stream.
    """
    with _capturing(None) as empty:
        pass
    empty.reset()


class CaptureError(RuntimeError):
    """A replay could differ from the call. The message says why."""


class CapturedCall:
    """Stands in for `function` on values like `inputs`, which it keeps and overwrites. Their device must be current.

    Capturing changes neither the model nor the random state. In grad mode the backward pass is captured too.

    Args:
        search: Time cuDNN's algorithms first. Only for convolutions in 16 bits.
        model: The module whose parameters and buffers `function` uses, unless they are constant.
        differentiated: The positions of the output tensors that will get a gradient. By default all that can.
        beside: An earlier capture whose memory this one shares. No replay of either may then come between the
            other's forward and backward.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        *inputs: Tensor,
        search: bool = False,
        model: nn.Module | None = None,
        differentiated: list[int] | None = None,
        beside: "CapturedCall | None" = None,
    ) -> None:
        model = nn.Module() if model is None else model
        self._inputs, self._device = inputs, inputs[0].device
        self.state = ModelState(model)
        self._stream: torch.cuda.Stream = beside._stream if beside else torch.cuda.Stream()
        self._pool: Any = beside._pool if beside else torch.cuda.graph_pool_handle()
        self._generator = torch.cuda.default_generators[self._device.index]
        # The parameters' own gradients and hooks, such as DDP's, must stay out of the graph.
        trained = [each for each in model.parameters() if each.requires_grad]
        aliases = {id(each): nn.Parameter(each.detach()) for each in trained}
        self._leaves = [*inputs, *aliases.values()]
        self._backward: list[torch.cuda.CUDAGraph] = []
        self._last_stage: dict[int, int] = {}

        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # what another stream has cached is of no use to this one
        with ExitStack() as stack:
            stack.callback(torch.cuda.synchronize)
            stack.enter_context(torch.cuda.stream(self._stream))
            _rehearsing.add(self._stream.cuda_stream)
            stack.callback(_rehearsing.discard, self._stream.cuda_stream)
            stack.enter_context(_without_autocast_cache())
            stack.enter_context(_cudnn_search() if search else nullcontext())
            self._ran = stack.enter_context(backends.record_backends())
            with self.state.reinstated(aliases), _restoring(model) as self.changed:
                self._rehearse(function, differentiated)
            self.parameters = [each for each in trained if aliases[id(each)].grad is not None]
            for leaf in self._leaves:
                leaf.grad = None
            if any(aliases[id(each)].data_ptr() != each.data_ptr() for each in trained):
                raise CaptureError("it moves its own parameters")
            with self.state.reinstated(aliases):
                self._capture(function)
        leaves = [*inputs, *(aliases[id(each)] for each in self.parameters)]
        self._gradients, last = [each.grad for each in leaves], len(self._backward) - 1
        ends = [self._last_stage.get(id(each), last) for each in leaves]
        # For each graph of the backward pass, the places among the inputs and `parameters` that it completes.
        self.stages = [[place for place, end in enumerate(ends) if end == stage] for stage in range(last + 1)]

    def __call__(self, *values: Tensor | float) -> Any:
        return self.rebuild(self.forward(values))

    def forward(self, values: Sequence[Tensor | float]) -> list[Tensor]:
        """Copies of the tensors in the output."""
        for held, value in zip(self._inputs, values, strict=True):
            if isinstance(value, Tensor):
                held.detach().copy_(value.detach())
            else:
                held.fill_(value)
        self.random_state = self._generator.get_state()
        self._forward.replay()
        for name in self._ran:
            backends.note_run(name)
        return [output.clone() for output in self._outputs]

    def backward(self, stage: int, grad_outputs: Sequence[Tensor] = ()) -> list[Tensor | None]:
        """The gradients of `stages[stage]`. After a `forward`, each in turn; the first takes those of the outputs."""
        for held, value in zip(self._grad_outputs if stage == 0 else (), grad_outputs, strict=True):
            held.copy_(value)
        # A checkpoint draws its forward's random numbers again, counted from the start of that graph.
        state = self._generator.get_state()
        self._generator.set_state(self.random_state)
        with self._beside_current_stream(stage) if len(self._backward) > 1 else nullcontext():
            self._backward[stage].replay()
        self._generator.set_state(state)
        # New tensors, since the next replay overwrites the graph's and gradients may be accumulating.
        gradients = [self._gradients[place] for place in self.stages[stage]]
        present = [each for each in gradients if each is not None]
        copies = iter(torch_internals.foreach_mul(present, 1) if present else ())
        return [None if each is None else next(copies) for each in gradients]

    def rebuild(self, tensors: Sequence[Tensor]) -> Any:
        """The output, with these tensors in it."""
        remaining = iter(tensors)
        return self._structure.unflatten([next(remaining) if leaf is Tensor else leaf for leaf in self._constants])

    @contextmanager
    def _beside_current_stream(self, stage: int) -> Iterator[None]:
        """DDP copies each gradient in a launch of its own. The next stage need not wait for those."""
        current = torch.cuda.current_stream(self._device)
        if stage == 0:
            self._stream.wait_stream(current)
        with torch.cuda.stream(self._stream):
            yield
        current.wait_stream(self._stream)

    def _rehearse(self, function: Callable[..., Any], differentiated: list[int] | None) -> None:
        """Kernels compile and libraries allocate on first use in a stream, which a capture forbids."""
        changes = [torch_internals.change_count(each) for each in self._inputs]
        held, host_random = self.state.held_tensors(), _host_random_state()
        outputs = self._run(function)
        if changes != [torch_internals.change_count(each) for each in self._inputs]:
            raise CaptureError("it changes an input in place")
        if self.state.held_tensors() - held:
            raise CaptureError("it stores a tensor in one of its attributes")
        if host_random != _host_random_state():
            raise CaptureError("it draws random numbers on the CPU")
        self.differentiable = [place for place, output in enumerate(outputs) if output.requires_grad]
        if _leaves_of(outputs) - set(map(id, self._leaves)):
            raise CaptureError("it uses a tensor that needs a gradient and is neither its parameter nor an input")
        self.differentiated = differentiated or self.differentiable
        zeros = {place: torch.zeros_like(outputs[place]) for place in self.differentiable}
        self._grad_outputs = [zeros[place] for place in self.differentiated]
        # From every output, to find all the parameters that can get a gradient.
        _differentiate([outputs[place] for place in zeros], list(zeros.values()))

    def _capture(self, function: Callable[..., Any]) -> None:
        torch.cuda.synchronize()
        release_workspaces()
        torch.cuda.empty_cache()
        reserved = torch.cuda.memory_reserved()
        with _capturing(self._pool) as self._forward:
            outputs = self._run(function)
        if self._grad_outputs:
            self._capture_backward([outputs[place] for place in self.differentiated])
        self._outputs = [output.detach() for output in outputs]
        self.reserved_bytes = torch.cuda.memory_reserved() - reserved

    def _capture_backward(self, outputs: list[Tensor]) -> None:
        aliases = self._leaves[len(self._inputs) :]
        has_ranks = distributed.is_available() and distributed.is_initialized()
        per_stage = len(aliases) // _STAGES + 1
        with ExitStack() as hooks, ExitStack() as stage:

            def end_stage() -> None:
                # PyTorch hands a graph the generator's state only if the graph ends past where it started.
                torch.rand(1, device=self._device)
                stage.close()

            def note_gradient(alias: Tensor) -> None:
                self._last_stage[id(alias)] = len(self._backward) - 1
                if len(self._last_stage) == per_stage * len(self._backward):
                    end_stage()
                    self._backward.append(stage.enter_context(_capturing(self._pool)))

            if has_ranks:
                hooks.enter_context(torch.autograd.set_multithreading_enabled(False))  # a capture is one thread's
                for alias in aliases:
                    hooks.enter_context(alias.register_post_accumulate_grad_hook(note_gradient))
            self._backward.append(stage.enter_context(_capturing(self._pool)))
            _differentiate(outputs, self._grad_outputs)
            end_stage()

    def _run(self, function: Callable[..., Any]) -> list[Tensor]:
        leaves, self._structure = torch_internals.pytree.tree_flatten(function(*self._inputs))
        for leaf in leaves:
            if not (leaf.device == self._device if isinstance(leaf, Tensor) else isinstance(leaf, CONSTANTS)):
                raise CaptureError(f"it returns a {type(leaf).__name__} that is no tensor on {self._device}")
        self._constants = [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


def _differentiate(outputs: list[Tensor], grad_outputs: list[Tensor]) -> None:
    if outputs:
        with torch.autocast("cuda", enabled=False):
            torch.autograd.backward(outputs, grad_outputs)  # a reentrant checkpoint refuses `autograd.grad`


@contextmanager
def _capturing(pool: Any) -> Iterator[torch.cuda.CUDAGraph]:
    graph = torch.cuda.CUDAGraph()
    with ExitStack() as stack:
        if gc.isenabled():  # to collect a dead graph meanwhile would ruin the capture
            gc.disable()
            stack.callback(gc.enable)
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "Synchronization debug mode|The CUDA Graph is empty")
        graph.capture_begin(pool, capture_error_mode="thread_local")  # a loader's thread may pin memory meanwhile
        stack.callback(_end_capture, graph, pool)
        # PyTorch then raises before it waits for the GPU, so the capture can still end in good order.
        stack.callback(torch.cuda.set_sync_debug_mode, torch.cuda.get_sync_debug_mode())
        torch.cuda.set_sync_debug_mode("error")
        yield graph


def _end_capture(graph: torch.cuda.CUDAGraph, pool: Any) -> None:
    try:
        graph.capture_end()
    except RuntimeError:
        # CUDA has cancelled the capture, but PyTorch's allocator and generator take it to be under way.
        with suppress(RuntimeError):
            torch_internals.end_allocating_to_pool(torch.cuda.current_device(), pool)
        empty = torch.cuda.CUDAGraph()
        empty.capture_begin(capture_error_mode="thread_local")
        empty.capture_end()
        raise


@contextmanager
def _restoring(model: nn.Module) -> Iterator[list[Tensor]]:
    """Restores the model's tensors and the random state. Yields a list that then holds the tensors that had changed."""
    saved = [(each, each.detach().to("cpu", copy=True)) for each in (*model.parameters(), *model.buffers())]
    changed: list[Tensor] = []
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([torch.cuda.current_device()]):
            yield changed
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for tensor, before in saved:
            if not torch.equal(tensor.detach(), before.to(tensor.device)):
                tensor.data.copy_(before)  # unseen by autograd, to which nothing has happened
                changed.append(tensor)


def _host_random_state() -> tuple:
    _, numpy_words, *numpy_position = np.random.get_state()
    return random.getstate(), list(numpy_words), numpy_position, torch.get_rng_state().tolist()


def _leaves_of(outputs: Sequence[Tensor]) -> set[int]:
    """The `id` of each tensor into which a backward pass would accumulate."""
    seen: set[Any] = set()
    waiting: list[Any] = [output.grad_fn for output in outputs]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return {id(node.variable) for node in seen if hasattr(node, "variable")}


def _without_autocast_cache() -> AbstractContextManager[Any]:
    """A graph would keep reading a cached cast after the weight has changed."""
    dtype, enabled = torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled("cuda")
    return torch.autocast("cuda", dtype, enabled, cache_enabled=False)


def _cudnn_search() -> AbstractContextManager[None]:
    """PyTorch would reuse the eager calls' guesses. It files them under the TF32 setting, which fp16 layers ignore."""
    if torch.are_deterministic_algorithms_enabled():
        return nullcontext()
    cudnn: Any = torch.backends.cudnn
    return cudnn_settings(tf32=cudnn.conv.fp32_precision != "tf32", benchmark=True)
