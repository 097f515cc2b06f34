"""Captures a call without gradients as a CUDA graph. Hundreds of small kernels take longer to launch than to run."""

import gc
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from ...ops import backends
from ...ops.modes import cudnn_settings


class CapturedCall:
    """Stands in for `function` on values like `inputs`, which it keeps and overwrites. Their device must be current.

    Args:
        search: Time cuDNN's algorithms first. Only for convolutions in 16 bits.
    """

    def __init__(self, function: Callable[..., Tensor], *inputs: Tensor, search: bool = False) -> None:
        self._inputs = inputs
        self._graph = torch.cuda.CUDAGraph()
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with (
            torch.cuda.stream(stream),
            _cudnn_search() if search and not torch.are_deterministic_algorithms_enabled() else nullcontext(),
            backends.record_backends() as self._ran,
        ):
            function(*inputs)  # libraries allocate for each new stream, as no capture may
            with capturing(self._graph, stream):
                self._result = function(*inputs)
        torch.cuda.current_stream().wait_stream(stream)

    def __call__(self, *values: Tensor | float) -> Tensor:
        for held, value in zip(self._inputs, values, strict=True):
            if isinstance(value, Tensor):
                held.copy_(value)
            else:
                held.fill_(value)
        self._graph.replay()
        for name in self._ran:
            backends.note_run(name)
        return self._result.clone()


@contextmanager
def capturing(graph: torch.cuda.CUDAGraph, stream: torch.cuda.Stream) -> Iterator[None]:
    """A loader's thread may pin memory meanwhile. But to collect a dead graph meanwhile would ruin the capture."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            yield
    finally:
        if collecting:
            gc.enable()


def _cudnn_search() -> AbstractContextManager[None]:
    """PyTorch would reuse the eager calls' guesses. It files them under the TF32 setting, which fp16 layers ignore."""
    cudnn: Any = torch.backends.cudnn
    return cudnn_settings(tf32=cudnn.conv.fp32_precision != "tf32", benchmark=True)
