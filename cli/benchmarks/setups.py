"""The ways to run a training loop that `widekernel bench --models` compares, and what each needs from PyTorch."""

import gc
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import distributed, nn

from ...ops import torch_internals

Result = TypeVar("Result")

_CONTAINERS = (nn.Sequential, nn.ModuleList)
_WEIGHTED = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Linear)
_COMPILED_VERSIONS = 4096


class Setup(NamedTuple):
    """On the backend `torch` the model is as timm builds it. On any other it goes through `ops.accelerate`."""

    backend: str
    graph: bool = False
    compile: bool = False
    ddp: bool = False


SETUPS = {
    "graph": Setup("auto", graph=True),
    "ddp": Setup("auto", graph=True, ddp=True),
    "compiled-graph": Setup("auto", graph=True, compile=True),
    "eager": Setup("auto"),
    "compiled": Setup("auto", compile=True),
    "stock": Setup("torch"),
    "stock-graph": Setup("torch", graph=True),
    "stock-compiled": Setup("torch", graph=True, compile=True),
}
GPU_DEFAULT, CPU_DEFAULT = ("graph", "eager", "stock", "stock-graph", "stock-compiled"), ("eager", "stock")


def blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The members of `module`'s sequences that have several weighted layers, and no such sequence of their own.

    Equal blocks share their compiled code, so compiling each takes a fraction of the whole model's time.
    """
    for child in module.children():
        sequences = [each for each in child.children() if isinstance(each, _CONTAINERS)]
        is_stage = any(_has_several_layers(member) for sequence in sequences for member in sequence)
        if isinstance(module, _CONTAINERS) and _has_several_layers(child) and not is_stage:
            yield child
        else:
            yield from blocks(child)


def _has_several_layers(module: nn.Module) -> bool:
    return not isinstance(module, _CONTAINERS) and sum(isinstance(each, _WEIGHTED) for each in module.modules()) > 1


def compiling_every_version() -> AbstractContextManager[object]:
    """After eight versions of one function, PyTorch would run the next ones uncompiled."""
    limits = dict.fromkeys(("recompile_limit", "accumulated_recompile_limit"), _COMPILED_VERSIONS)
    return torch_internals.dynamo_config.patch({**limits, "fail_on_recompile_limit_hit": True})


@contextmanager
def one_rank(device: torch.device) -> Iterator[None]:
    backend = "nccl" if device.type == "cuda" else "gloo"
    distributed.init_process_group(backend, store=distributed.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        distributed.destroy_process_group()


def release_gpu_memory(device: torch.device) -> None:
    """Of the models and graphs that are no longer referred to. No live graph may be replayed afterwards."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
        torch_internals.clear_cublas_workspaces()  # each capture's stream has left one
        torch.cuda.empty_cache()


class CapturedStep(Generic[Result]):
    """A whole step as one CUDA graph, by the recipe in PyTorch's manual. It uses none of our capturing code.

    Its first calls run `step` on a side stream, and later ones replay it and return the same result again.
    """

    WARM_UPS = 3

    def __init__(self, step: Callable[[], Result]) -> None:
        self.replays = 0
        self._step, self._warm_ups = step, 0
        self._stream, self._graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()

    def __call__(self) -> Result:
        if self._warm_ups < self.WARM_UPS:
            return self._warm_up()
        if not self.replays:
            with torch.cuda.graph(self._graph, stream=self._stream, capture_error_mode="thread_local"):
                self._result = self._step()
        self._graph.replay()
        self.replays += 1
        return self._result

    def _warm_up(self) -> Result:
        self._warm_ups += 1
        self._stream.wait_stream(torch.cuda.current_stream())
        # A step that waits for the GPU must fail here. A failed capture would spoil the process for the later cells.
        torch.cuda.set_sync_debug_mode("error" if self._warm_ups == self.WARM_UPS else "default")
        try:
            with torch.cuda.stream(self._stream):
                return self._step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
            torch.cuda.current_stream().wait_stream(self._stream)
