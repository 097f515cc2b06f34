"""Steps of our frame interpolators, each as one kernel in place of up to 20 passes over a frame. For inference only.

Their definitions are in `models/interpolation`. Frames and offsets are float32, and features are channels-last with a
multiple of 8 channels. The two frames of a sample are neighbours in a batch of 2N.
"""

from math import prod
from pathlib import Path

import torch
from torch import Tensor

from .. import backends, layout, modes
from ..norm.fusion import uses_kernels
from ..runtime import gpu as runtime
from ..runtime.plan import ELEMENTS, MOST_INDICES, Gpu, Launch, Variant, ceil_div, divisors

_KERNELS = Path(__file__).parent / "kernels"
_THREADS = 256
_TAPS = {"bilinear": 2, "bicubic": 4}


def gpu_for_inference(*tensors: Tensor) -> Gpu | None:
    """Where the kernels can run on these tensors, if no gradient is wanted. It records that they do."""
    first = tensors[0]
    if not (modes.is_eager(*tensors) and uses_kernels(first)) or torch.is_autocast_enabled(first.device.type):
        return None
    for each in tensors:
        is_trained = each.requires_grad and torch.is_grad_enabled()
        if is_trained or each.dtype == torch.float64 or not 0 < each.numel() <= MOST_INDICES:
            return None
    if runtime.unsupported_reason(first.device, *(each.dtype for each in tensors)):
        return None
    backends.note_run("custom")
    return runtime.gpu_for(first.device)


def warp_frames(
    pairs: Tensor, offsets: Tensor, time: Tensor, mode: str, dtype: torch.dtype, gpu: Gpu
) -> tuple[Tensor, Tensor]:
    """The frames read at offsets of half their size, and eight channels in `dtype` that compare them."""
    count, height, width = len(time), *pairs.shape[2:]
    aligned, view = gpu.empty(pairs.shape, pairs.dtype), gpu.empty((count, 8, height, width), dtype, True)
    launch = _launch("warp_frames", dtype, (count, height, width), TAPS=_TAPS[mode])
    gpu.launch(launch, aligned, view, pairs.contiguous(), offsets.contiguous(), time.contiguous())
    return aligned, view


def warp_features(features: Tensor, offsets: Tensor, gpu: Gpu, to_compare: bool) -> tuple[Tensor, ...]:
    """Both frames' warped features side by side. `to_compare` adds them at unit length, and which offsets leave."""
    frames, channels, height, width = features.shape
    warped = gpu.empty((frames // 2, 2 * channels, height, width), features.dtype, True)
    unit = gpu.empty(features.shape, features.dtype, True) if to_compare else None
    outside = gpu.empty((frames, 1, height, width), offsets.dtype) if to_compare else None
    launch = _launch("warp_features", features.dtype, (frames, height, width), CHANNELS=channels)
    gpu.launch(launch, warped, unit, outside, layout.dense(features, torch.channels_last), offsets.contiguous())
    return tuple(each for each in (warped, unit, outside) if each is not None)


def unpack_filters(planes: Tensor, length: int, gpu: Gpu) -> tuple[Tensor, Tensor]:
    """From a head's output for each 2x2 pixels: each frame's two filters, made to sum to one, and its votes."""
    frames, height, width = (2 * size for size in (len(planes), *planes.shape[2:]))
    taps, votes = (gpu.empty((frames, count, height, width), torch.float32) for count in (2 * length, 1))
    launch = _launch("unpack_filters", planes.dtype, (frames, height, width // 2), TAPS=length)
    gpu.launch(launch, taps, votes, planes.contiguous())
    return taps, votes


def add_and_activate(input: Tensor, bias: Tensor, before: Tensor | None, after: Tensor | None, gpu: Gpu) -> Tensor:
    """`leaky_relu(input + bias + before, 0.1) + after`, all of one dtype."""
    output, channels = gpu.empty(input.shape, input.dtype, True), input.shape[1]
    own, first, last = (
        None if each is None else layout.dense(each, torch.channels_last) for each in (input, before, after)
    )
    positions = (input.numel() // channels, 1, channels * input.element_size() // 16)
    gpu.launch(_launch("add_and_activate", input.dtype, positions), output, own, bias.contiguous(), first, last)
    return output


def _launch(kernel: str, dtype: torch.dtype, positions: tuple[int, int, int], **settings: int) -> Launch:
    """A thread for each of (samples, height, width)."""
    variant = Variant(_KERNELS / f"{kernel}.cu", (("ELEMENT", ELEMENTS[dtype]), *settings.items()))
    count, (_, height, width) = prod(positions), positions
    return Launch(variant, (ceil_div(count, _THREADS), 1, 1), _THREADS, 0, (count, *divisors(width, height)))
