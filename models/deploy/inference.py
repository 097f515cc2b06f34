"""A model in its fastest form for inference."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import InputError
from ...ops import backends, layout, torch_internals
from ...ops.runtime.capture import CapturedCall
from ...ops.runtime.gpu import default_dtype
from ..devices import true_float32
from ..layers.merging import is_plain_convolution
from .folding import merge_for_inference

logger = logging.getLogger(__name__)

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


class FastInference:
    """A frozen copy of a model: merged, with its weights cast once, and on a GPU replayed as a CUDA graph.

    Args:
        example: A batch on the model's device. Batches of its shape are replayed, and others run layer by layer.
        dtype: What autocast computes in. By default bf16 on a GPU that has it, fp16 on a T4 or V100, and else fp32.
        channels_last: By default for images in 16 bits on a GPU.
        cuda_graph: A replay skips the model's Python, so turn this off for one that branches on its input's values.
        compile: Runs batches of the example's shape through `torch.compile`, which takes minutes at the start.
    """

    @torch.inference_mode(False)
    def __init__(
        self,
        model: nn.Module,
        example: Tensor,
        *,
        dtype: torch.dtype | None = None,
        channels_last: bool | None = None,
        cuda_graph: bool = True,
        compile: bool = False,
    ) -> None:
        _check(model, example)
        self._shape, self._device = example.shape, example.device
        self._dtype = dtype or default_dtype(example.device)
        if self._dtype not in _DTYPES:
            raise InputError(f"dtype must be bfloat16, float16 or float32, got {dtype}")
        if channels_last is None:
            channels_last = example.is_cuda and example.dim() == 4 and self._dtype.itemsize == 2
        self._layout = layout.memory_format(example.dim(), channels_last)

        with true_float32(), torch.autocast(self._device.type, enabled=False):
            self.model = merge_for_inference(model, example[:1].float().clone()).requires_grad_(False)
        for layer in self.model.modules():
            if type(layer) is nn.Linear or is_plain_convolution(layer):
                layer.to(self._dtype)
                if layer.get_parameter("weight").dim() == example.dim():
                    layer.to(memory_format=self._layout)

        self._backend = backends.requested(None)
        self._plain = partial(_run, self.model, self._dtype, self._layout)
        self._fast: Callable[[Tensor], Any] = torch.compile(self._plain, dynamic=False) if compile else self._plain
        if cuda_graph and example.is_cuda:
            with torch.cuda.device(self._device), torch.no_grad():
                held = torch.zeros(self._shape, device=self._device).contiguous(memory_format=self._layout)
                try:
                    self._fast = CapturedCall(self._fast, held.copy_(example))
                except RuntimeError as error:  # a detector's shapes depend on what it finds
                    logger.warning("this model runs without a CUDA graph: %s", str(error).partition("\n")[0])

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Any:
        """What the model returns, with its floating-point tensors in fp32."""
        if not images.is_floating_point():
            raise TypeError(f"images must be normalised floating-point values, got {images.dtype}")
        if images.dim() != len(self._shape):
            raise InputError(f"images must have {len(self._shape)} axes like the example, got {tuple(images.shape)}")
        images = images.to(self._device)
        if images.shape != self._shape or backends.requested(None) != self._backend:
            return self._plain(images)
        with torch.cuda.device(self._device if images.is_cuda else -1):
            return self._fast(images)


def _run(model: nn.Module, dtype: torch.dtype, memory_format: torch.memory_format, images: Tensor) -> Any:
    half = dtype != torch.float32
    with torch.autocast(images.device.type, dtype if half else None, enabled=half, cache_enabled=False):
        output = model(images.float().contiguous(memory_format=memory_format))
    return torch_internals.pytree.tree_map(_widened, output)


def _widened(leaf: Any) -> Any:
    return leaf.float() if isinstance(leaf, Tensor) and leaf.is_floating_point() else leaf


def _check(model: nn.Module, example: Tensor) -> None:
    if example.dim() not in (4, 5) or not example.numel():
        raise InputError(f"example must be a batch of images or clips, got shape {tuple(example.shape)}")
    for parameter in model.parameters():
        if parameter.device != example.device:
            raise InputError(f"example is on {example.device} but the model is on {parameter.device}")
        if parameter.dtype != torch.float32:
            raise TypeError(f"the model must be in float32, so that merging is exact; got {parameter.dtype}")
