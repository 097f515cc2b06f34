"""The three passes on our CUDA kernels."""

from collections.abc import Callable
from functools import cached_property
from itertools import compress
from math import prod

import torch
from torch import Tensor

from ... import moves
from ..runtime import gpu as runtime
from ..runtime.plan import MOST_INDICES, Gpu
from .geometry import Geometry, Sizes
from .plans import choice, helpers
from .plans.variants import sum_type, with_weights_in


def unsupported_reason(geometry: Geometry, dtype: torch.dtype, device: torch.device) -> str | None:
    """Why the kernels cannot run."""
    if geometry.batch * max(prod(geometry.size), prod(geometry.out_size)) > MOST_INDICES:
        return f"one channel of the whole batch may have at most {MOST_INDICES:,} elements"
    if prod(geometry.weight_shape) > MOST_INDICES:
        return f"the weight may have at most {MOST_INDICES:,} elements"
    axes = zip(geometry.size, geometry.padding, geometry.kernel, geometry.dilation, geometry.stride, strict=True)
    if any(size + 2 * zeros + taps * gap + step > MOST_INDICES for size, zeros, taps, gap, step in axes):
        return f"an axis with its padding, dilated kernel and stride may span at most {MOST_INDICES:,} elements"
    return runtime.unsupported_reason(device, dtype)


def preferred(geometry: Geometry, dtype: torch.dtype, device: torch.device) -> bool:
    """Whether the kernels beat PyTorch's. On tiny inputs only the launch counts, and its kernels start sooner.

    They keep the promised accuracy only in bf16: cuDNN may use TF32, and its fp16 weight gradient can miss the bound.
    """
    pixels = geometry.batch * prod(geometry.size)
    tiny = pixels <= 128 and geometry.channels <= 128 and len(geometry.kernel) == 2 and max(geometry.kernel) <= 7
    return not (tiny and dtype == torch.bfloat16)


class Passes:
    """The launches of one geometry, each bound when its pass first runs. Maps are dense and aligned.

    `weight_dtype` is `dtype` or fp32, and holds for the bias and the weight's gradient too.
    """

    def __init__(self, geometry: Geometry, dtype: torch.dtype, weight_dtype: torch.dtype, gpu: Gpu) -> None:
        self._geometry, self._dtype, self._weight_dtype, self.gpu = geometry, dtype, weight_dtype, gpu

    @cached_property
    def forward(self) -> Callable[[Tensor, Tensor, Tensor | None], Tensor]:
        geometry = self._geometry
        plan = choice.forward(geometry, self._dtype, self.gpu.properties)
        return self._correlation(plan, geometry.input_shape, geometry.output_shape)

    @cached_property
    def input_gradient(self) -> Callable[..., Tensor]:
        """A transposed convolution also passes its bias."""
        geometry = self._geometry
        plan = choice.input_gradient(geometry, self._dtype, self.gpu.properties)
        return self._correlation(plan, geometry.output_shape, geometry.input_shape)

    @cached_property
    def weight_gradient(self) -> Callable[[Tensor, Tensor], Tensor]:
        geometry, gpu = self._geometry, self.gpu
        plan, transposes = choice.weight_gradient(geometry, self._dtype, gpu.properties)
        launch = gpu.bind(with_weights_in(self._weight_dtype, plan))
        new_gradient = gpu.allocator(geometry.weight_shape, self._weight_dtype)
        count, totals = plan.grid[1], prod(geometry.weight_shape)
        new_splits = gpu.allocator((count, totals), sum_type(self._dtype))
        sum_splits = gpu.bind(helpers.sum_splits(totals, count, self._weight_dtype))

        def run(input: Tensor, grad_output: Tensor) -> Tensor:
            grad_weight, splits = new_gradient(), new_splits() if count > 1 else None
            launch(input, grad_output, grad_weight, splits)
            if count > 1:
                sum_splits(splits, grad_weight)
            return grad_weight

        if not transposes:
            return run
        of_input, of_output = (
            self._transposer(shape, False) for shape in (geometry.input_shape, geometry.output_shape)
        )
        return lambda input, grad_output: run(of_input(input), of_output(grad_output))

    def compile_ahead(self, forward: bool, input_gradient: bool, weight_gradient: bool) -> None:
        """Of the passes that will run. Their kernels take about a second each."""
        wanted = compress(
            (choice.forward, choice.input_gradient, choice.weight_gradient), (forward, input_gradient, weight_gradient)
        )
        plans = (choose(self._geometry, self._dtype, self.gpu.properties) for choose in wanted)
        self.gpu.compile_ahead(*(with_weights_in(self._weight_dtype, plan.launch) for plan in plans))

    def _correlation(self, plan: choice.Plan, source_shape: Sizes, shape: Sizes) -> Callable[..., Tensor]:
        launch = self.gpu.bind(with_weights_in(self._weight_dtype, plan.launch))
        new_result = self.gpu.allocator(shape, self._dtype, self._geometry.channels_last and not plan.transposes)

        def run(source: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
            result = new_result()
            launch(source, weight, bias, result)
            return result

        if not plan.transposes:
            return run
        before, after = self._transposer(source_shape, False), self._transposer(shape, True)
        return lambda source, *operands: after(run(before(source), *operands))

    def _transposer(self, shape: Sizes, channels_last: bool) -> Callable[[Tensor], Tensor]:
        """Copies a tensor from the other memory format into this one."""
        batch, channels, *size = shape
        rows, columns = (channels, prod(size)) if channels_last else (prod(size), channels)
        launch = self.gpu.bind(helpers.transpose(batch, rows, columns, self._dtype))
        new_result = self.gpu.allocator(shape, self._dtype, channels_last)

        def run(tensor: Tensor) -> Tensor:
            result = new_result()
            launch(tensor, result)
            return result

        return run


__getattr__ = moves.attributes_of(__name__)
