"""Separable convolutions that together take every path of the CUDA kernels."""

from typing import NamedTuple

import torch
from emulator import GPUS
from sepconv_cases import LAYOUTS, draw
from torch import bfloat16, float16, float32, float64
from widekernel.ops.runtime.plan import GpuProperties
from widekernel.ops.sepconv import cuda

from .dry_run import RecordingGpu

# In the order of `sepconv_cases.NAMES`, each with the places of its operands and its result in what `draw` gives.
PASSES = {
    "forward": (0, 1, 2, 3),
    "input_gradient": (3, 1, 2, 0),
    "vertical_gradient": (3, 0, 2, 1),
    "horizontal_gradient": (3, 0, 1, 2),
}
ONE = GpuProperties(90, 1, GPUS[90].shared_bytes)  # here a block takes as many rows as it would of a large frame


class Trial(NamedTuple):
    name: str
    case: tuple[int, ...]  # batch, channels, height, width, vertical taps, horizontal taps
    dtype: torch.dtype
    layout: str = "contiguous"
    properties: GpuProperties = ONE

    def __str__(self):
        return f"{self.name}-{str(self.dtype).removeprefix('torch.')}-{self.layout}".replace(" ", "_")

    def tensors(self):
        return draw(self.case, self.dtype)

    def run(self, name, tensors, gpu):
        """Takes and gives CPU tensors."""
        *operands, like = (tensors[place] for place in PASSES[name])
        role = "output" if name == "forward" else name.removesuffix("_gradient")
        run = cuda.bind(role, tuple(like.shape), self.dtype, self.layout == "channels last", gpu)
        device = gpu.empty((1,), self.dtype).device
        result = run(*(LAYOUTS[self.layout](tensor.to(device)) for tensor in operands))
        return result if result.is_meta else result.cpu()

    def launches(self):
        gpu, tensors = RecordingGpu(self.properties), draw(self.case, self.dtype, "meta")
        for name in PASSES:
            self.run(name, tensors, gpu)
        return gpu.launches

    def variants(self):
        return {launch.variant for launch in self.launches()}


BANDED = [
    Trial("51 taps", (1, 3, 7, 72, 51, 51), float16),
    Trial("ring wraps", (2, 2, 39, 70, 15, 10), bfloat16, "channel slice"),
    Trial("narrow strips", (1, 4, 3, 36, 56, 57), bfloat16, properties=GPUS[86]),
    Trial("odd width", (2, 5, 20, 13, 16, 25), bfloat16, properties=GPUS[86]),
    Trial("taps innermost", (2, 1, 5, 70, 11, 12), float16, "channels last"),
]
TILED = [
    Trial("short", (2, 3, 21, 37, 7, 7), float32, "channel slice"),
    Trial("fewer taps than rows", (2, 2, 6, 35, 2, 1), bfloat16, "permuted"),
    Trial("unequal", (1, 1, 18, 9, 12, 20), float32, "cropped"),
    Trial("51 taps", (1, 3, 10, 35, 51, 51), float32),
    Trial("four lanes to a stack", (1, 2, 5, 9, 3, 54), float16),
    Trial("groups with a tail", (2, 7, 9, 34, 3, 11), float16, "channels last"),
]
DIRECT = [
    Trial("too long", (2, 2, 9, 33, 3, 70), float32, "sliced"),
    Trial("double", (1, 5, 9, 7, 10, 3), float64, "expanded"),
]
SEPCONV = BANDED + TILED + DIRECT
