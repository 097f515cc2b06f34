"""Replays an interpolator as one CUDA graph. Its hundreds of small kernels take longer to launch than to run."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor, nn

from ..ops import backends
from .memory import is_out_of_memory

EAGER_CALLS = 2  # of one size, before a capture seems worth its cost
_MAX_PIXELS = 2560 * 1440  # a graph keeps its memory, and larger frames keep the GPU busy without one
_TUNED_PIXELS = 1280 * 720  # from here on, timing cuDNN's algorithms repays its cost


class Replay:
    """Stands in for `model(first, second, time)` on a GPU. It keeps one graph, for the latest size and backend."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self.forget()

    def forget(self) -> None:
        """Gives up the graph and its memory."""
        self.graph: _Graph | None = None
        self._key: tuple[torch.Size, str] | None = None
        self._calls = 0

    def __call__(self, first: Tensor, second: Tensor, time: float) -> Tensor:
        key = first.shape, backends.requested(None)
        if key != self._key:
            self.forget()
            self._key = key
        self._calls += 1
        with torch.cuda.device(first.device):
            if self._calls == EAGER_CALLS + 1 and first[:, 0].numel() <= _MAX_PIXELS:
                try:
                    self.graph = _Graph(self._model, first)
                except RuntimeError as error:
                    if not is_out_of_memory(error):
                        raise
            return (self.graph or self._model)(first, second, time)


class _Graph:
    def __init__(self, model: nn.Module, like: Tensor) -> None:
        with torch.inference_mode(False):  # or later calls outside it could not fill them
            self._first, self._second = (torch.zeros(like.shape, device=like.device) for _ in range(2))
            self._time = torch.full((1,), 0.5, device=like.device)
        self._graph = torch.cuda.CUDAGraph()
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        tuned = like[:, 0].numel() >= _TUNED_PIXELS and not torch.are_deterministic_algorithms_enabled()
        with (
            torch.cuda.stream(stream),
            _cudnn_search() if tuned else nullcontext(),
            backends.record_backends() as self._ran,
        ):
            model(self._first, self._second, self._time)  # libraries allocate for each new stream, as no capture may
            with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
                self._result = model(self._first, self._second, self._time)
        torch.cuda.current_stream().wait_stream(stream)

    def __call__(self, first: Tensor, second: Tensor, time: float) -> Tensor:
        self._first.copy_(first)
        self._second.copy_(second)
        self._time.fill_(time)
        self._graph.replay()
        for name in self._ran:
            backends.note_run(name)
        return self._result.clone()


@contextmanager
def _cudnn_search() -> Iterator[None]:
    """PyTorch would reuse the eager calls' guesses. It files them under `allow_tf32`, which fp16 layers ignore."""
    cudnn = torch.backends.cudnn
    previous = cudnn.benchmark, cudnn.allow_tf32
    cudnn.benchmark, cudnn.allow_tf32 = True, not cudnn.allow_tf32
    try:
        yield
    finally:
        cudnn.benchmark, cudnn.allow_tf32 = previous
