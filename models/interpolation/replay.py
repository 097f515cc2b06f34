"""Decides when an interpolator is replayed as one CUDA graph."""

import torch
from torch import Tensor, nn

from ...ops import backends
from ...ops.runtime.capture import CapturedCall
from ..memory import is_out_of_memory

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
        self.graph: CapturedCall | None = None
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
                    self.graph = self._capture(first)
                except RuntimeError as error:
                    if not is_out_of_memory(error):
                        raise
            return (self.graph or self._model)(first, second, time)

    def _capture(self, like: Tensor) -> CapturedCall:
        with torch.inference_mode(False):  # or later calls outside it could not fill them
            first, second = (torch.zeros(like.shape, device=like.device) for _ in range(2))
            time = torch.full((1,), 0.5, device=like.device)
        return CapturedCall(self._model, first, second, time, search=like[:, 0].numel() >= _TUNED_PIXELS)
