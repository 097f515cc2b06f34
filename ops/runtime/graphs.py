"""Decides which calls of a model are captured and replayed as CUDA graphs, and which run eagerly."""

import threading
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed, fx, nn
from torch.utils.weak import WeakIdKeyDictionary

from .. import backends, modes, subclassing, torch_internals
from . import capture
from .capture import CapturedCall
from .model_state import CONSTANTS
from .replay import Replay, state_that_outputs_read

_RECENT_CALLS = 8
_MOST_GRAPHS = 4
_FREE_CAPTURES, _REPLAYS_PER_CAPTURE = 6, 20  # further captures have to be earned by replays


class _Graph(NamedTuple):
    captured: CapturedCall
    state: list[Tensor]


class Replayer:
    """The graphs of one model. They share their memory, so only one call at a time can await its backward.

    A kind of call is captured once `eager_calls` of the recent calls were of that kind.
    """

    def __init__(self, eager_calls: int = 2) -> None:
        self._eager_calls = eager_calls
        self.replays = self.captures = 0
        self._graphs: dict[Hashable, _Graph] = {}  # by kind of call, the latest used last
        self._recent: deque[Hashable] = deque(maxlen=_RECENT_CALLS)
        self._refused: set[Hashable] = set()
        self._differentiated: dict[Hashable, list[int]] = {}
        self._awaiting: Callable[[], Replay | None] = lambda: None
        self._stream: torch.cuda.Stream | None = None
        self._busy = threading.Lock()
        self._has_warned = False

    def __call__(self, model: nn.Module, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """`call(*args, **kwargs)`, which runs `model`."""
        leaves, structure = torch_internals.pytree.tree_flatten((args, kwargs))
        inputs = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        if _can_replay(leaves, inputs) and self._busy.acquire(blocking=False):
            try:
                constants = [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves]
                function = partial(_call_with, call, structure, constants)
                kind = _kind(model, structure, constants, inputs)
                with torch.cuda.device(inputs[0].device):
                    if graph := self._graph_for(kind, model, function, inputs):
                        return self._replay(kind, graph, function, inputs)
                self.make_room()
            finally:
                self._busy.release()
        return call(*args, **kwargs)

    def make_room(self) -> None:
        """Before other work: gives up the graphs, which keep their memory, unless as much again is free."""
        if self._graphs and not self._has_room_for(self._reserved_bytes()):
            self._graphs.clear()

    def _graph_for(self, kind: Hashable, model: nn.Module, function: Callable, inputs: list[Tensor]) -> _Graph | None:
        if (awaiting := self._awaiting()) and awaiting.captured:
            return None
        if graph := self._graphs.pop(kind, None):
            if graph.captured.state.is_current():
                self._graphs[kind] = graph
                return graph
            del graph
            self._recent.clear()
        has_repeated = self._recent.count(kind) >= self._eager_calls
        self._recent.append(kind)
        pays = self.captures < _FREE_CAPTURES + self.replays // _REPLAYS_PER_CAPTURE
        if not has_repeated or not pays or kind in self._refused:
            return None
        if reason := _unsupported_reason(model):
            self._warn(reason)
            return None
        return self._capture(kind, model, function, inputs)

    def _capture(self, kind: Hashable, model: nn.Module, function: Callable, inputs: list[Tensor]) -> _Graph | None:
        self.captures += 1
        self.make_room()
        if len(self._graphs) == _MOST_GRAPHS:
            del self._graphs[next(iter(self._graphs))]
        beside = next((graph.captured for graph in self._graphs.values()), None)
        with_gradients = torch.is_grad_enabled()
        try:
            # Tensors made in inference mode could not be filled outside it.
            with torch.inference_mode(False), torch.set_grad_enabled(with_gradients):
                held = [each.detach().clone().requires_grad_(each.requires_grad) for each in inputs]
                differentiated = self._differentiated.get(kind)
                captured = CapturedCall(function, *held, model=model, differentiated=differentiated, beside=beside)
        except Exception as error:  # if it is the model's own, the eager call raises it again
            self._refuse(kind, _explain(error))
            return None
        self._graphs[kind] = _Graph(captured, state_that_outputs_read(model, captured.changed))
        if not self._has_room_for(3 * sum(each.nbytes for each in captured.parameters)):
            self._refuse(kind, "the gradients and an optimizer's state would not fit in memory beside the graph")
        return self._graphs.get(kind)

    def _replay(self, kind: Hashable, graph: _Graph, function: Callable, inputs: list[Tensor]) -> Any:
        self.replays += 1
        self._recent.append(kind)
        stream = torch.cuda.current_stream()
        if self._stream not in (None, stream):
            stream.wait_stream(self._stream)  # the last replay may still be using the graphs' memory
        self._stream = stream
        if not graph.captured.differentiable:
            return graph.captured(*inputs)
        replay = Replay(graph.captured, function, graph.state, partial(self._note_recomputation, kind))
        self._awaiting = weakref.ref(replay)
        return replay(inputs)

    def _note_recomputation(self, kind: Hashable, differentiated: list[int] | None) -> None:
        if differentiated is None:
            self._refuse(kind, "the loop runs its backward twice, or differentiates it")
        else:
            self._differentiated[kind] = differentiated
            self._graphs.pop(kind, None)

    def _refuse(self, kind: Hashable, reason: str) -> None:
        self._graphs.pop(kind, None)
        self._refused.add(kind)
        self._warn(reason)

    def _warn(self, reason: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(f"the model runs without a CUDA graph: {reason}", stacklevel=1)

    def _reserved_bytes(self) -> int:
        return sum(graph.captured.reserved_bytes for graph in self._graphs.values())

    def _has_room_for(self, size: int) -> bool:
        device = self._stream.device if self._stream else None
        free, total = torch.cuda.mem_get_info(device)
        reserved = torch.cuda.memory_reserved(device)
        allowed = min(free + reserved, torch.cuda.get_per_process_memory_fraction(device) * total)
        # PyTorch counts the graphs' memory as cached.
        return allowed - torch.cuda.memory_allocated(device) - self._reserved_bytes() > size


def _can_replay(leaves: list[Any], inputs: list[Tensor]) -> bool:
    """Not while anything watches the operators, or within a checkpoint, a backward pass or another capture."""
    return (
        bool(inputs)
        and all(each.is_cuda and each.device == inputs[0].device and modes.is_eager(each) for each in inputs)
        and all(isinstance(leaf, (Tensor, *CONSTANTS)) for leaf in leaves)
        and not (capture.is_under_way() or torch.is_anomaly_enabled())
        and torch_internals.saved_tensors_hooks(True) is None
        and torch_internals.backward_id() < 0
        and not torch_internals.has_global_hooks()
    )


def _kind(model: nn.Module, structure: Any, constants: list[Any], inputs: list[Tensor]) -> tuple:
    """All that a capture depends on, apart from the model's state."""
    cudnn: Any = torch.backends.cudnn
    return (
        structure,
        tuple((type(each), each) for each in constants),
        tuple((each.shape, each.stride(), each.dtype, each.device, each.requires_grad) for each in inputs),
        model.training,
        torch.is_grad_enabled(),
        torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
        backends.requested(None),
        (torch.are_deterministic_algorithms_enabled(), cudnn.deterministic, cudnn.enabled),
        (torch.backends.cuda.matmul.fp32_precision, cudnn.conv.fp32_precision),
    )


def _call_with(call: Callable[..., Any], structure: Any, constants: list[Any], *inputs: Tensor) -> Any:
    remaining = iter(inputs)
    args, kwargs = structure.unflatten([next(remaining) if each is Tensor else each for each in constants])
    return call(*args, **kwargs)


def _unsupported_reason(model: nn.Module) -> str | None:
    has_peers = distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1
    for name, layer in model.named_modules():
        if torch_internals.has_hooks(layer):
            return f"a replay would skip the hooks of {name or 'the model'}"
        if has_peers and isinstance(layer, nn.SyncBatchNorm) and layer.training:
            return f"{name} is a SyncBatchNorm, which waits for the other GPUs"
    return None


def _explain(error: Exception) -> str:
    if isinstance(error, torch.OutOfMemoryError):
        return "the graph does not fit in memory"
    if "synchronizing CUDA operation" in str(error):
        return "it waits for the GPU, as .item(), a copy to or from the CPU or a data-dependent shape does"
    return str(error).partition("\n")[0]


# Kept beside the models, so that copies and pickles start without graphs.
_replayers: Any = WeakIdKeyDictionary()


def replayer_of(model: nn.Module) -> Replayer:
    with suppress(KeyError):
        return _replayers[model]
    return _replayers.setdefault(model, Replayer())


def replay_count(model: nn.Module) -> int:
    """How many calls of `model`, or of modules in it, were replayed so far."""
    return sum(_replayers[layer].replays for layer in model.modules() if layer in _replayers)


class Graphed(subclassing.Mixin):
    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        call = super().__call__  # type: ignore[misc]
        if torch.compiler.is_compiling():
            return call(*args, **kwargs)
        return replayer_of(self)(self, call, *args, **kwargs)


def replay_calls(model: nn.Module) -> None:
    """From now on, `model(...)` goes through its `Replayer`."""
    if isinstance(model, nn.parallel.DistributedDataParallel):
        model = model.module  # the wrapper's own Python must run at every step
    if isinstance(model, Graphed):
        return
    if any(isinstance(layer, torch.jit.ScriptModule) for layer in model.modules()):
        reason = "a replay would miss changes to its TorchScript modules"  # whose state is in C++
        warnings.warn(f"the model runs without a CUDA graph: {reason}", stacklevel=3)
        return
    original = subclassing.class_of(model)
    if isinstance(model, fx.GraphModule):
        # It has a class of its own, which must stay in front: each `recompile` writes `forward` and `__call__` there.
        original.__bases__ = (subclassing.subclass(Graphed, original.__base__),)
    else:
        subclassing.set_class(model, subclassing.subclass(Graphed, original))
