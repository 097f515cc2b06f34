"""Each step of the interpolators that has a kernel, called as the models call it."""

from typing import NamedTuple
from unittest import mock

import torch
from emulator import GPUS
from torch import bfloat16, float16, float32
from widekernel.models.interpolation import aligning, motion
from widekernel.ops.alignment import cuda

from .dry_run import RecordingGpu

SAMPLES, HEIGHT, WIDTH = 2, 10, 22  # neither frames nor cells fill their last block


class Trial(NamedTuple):
    name: str
    dtype: torch.dtype

    def __str__(self):
        return f"{self.name}-{str(self.dtype).removeprefix('torch.')}".replace(" ", "_")

    def run(self, gpu):
        """The results on the CPU. With no `gpu` they are the definition's in float64, on the same rounded values."""
        device = gpu.empty((1,), float32).device if gpu else "cpu"
        generator = torch.Generator().manual_seed(0)

        def draw(*shape, dtype=self.dtype):
            return torch.randn(shape, generator=generator).to(dtype).to(device, dtype if gpu else torch.float64)

        def features(samples, channels):
            return draw(samples, HEIGHT, WIDTH, channels).permute(0, 3, 1, 2)

        layer = torch.nn.Conv2d(24, 24, 1).requires_grad_(False)
        layer.bias = torch.nn.Parameter(draw(24), False)
        layer.weight = torch.nn.Parameter(torch.eye(24).view(24, 24, 1, 1).to(layer.bias), False)
        offsets = 4 * draw(2 * SAMPLES, 2, HEIGHT, WIDTH, dtype=float32)
        offsets[0, :, 0, 0] = 2**40
        pairs, time = draw(2 * SAMPLES, 3, 2 * HEIGHT, 2 * WIDTH, dtype=float32), draw(SAMPLES, 1, 1, 1, dtype=float32)
        steps = {
            "bilinear": lambda: aligning.align(pairs, offsets, time, "bilinear", layer),
            "bicubic": lambda: aligning.align(pairs, offsets, time, "bicubic", layer),
            "features": lambda: motion.warp_features(features(2 * SAMPLES, 16), offsets, layer),
            "compared": lambda: motion.warp_features(features(2 * SAMPLES, 48), offsets, layer, to_compare=True),
            "filters": lambda: aligning.unpack_filters(draw(SAMPLES, 120, HEIGHT, WIDTH), pairs),
            "activation": lambda: [
                motion.activated(layer, features(SAMPLES, 24), **{name: features(SAMPLES, 24) for name in names})
                for names in ([], ["before"], ["after"])
            ],
        }
        with (
            mock.patch.object(cuda, "gpu_for_inference", return_value=gpu),
            torch.backends.cudnn.flags(allow_tf32=False),
        ):
            return [each if each.is_meta else each.cpu() for each in steps[self.name]()]

    def variants(self):
        self.run(gpu := RecordingGpu(GPUS[90]))
        return {launch.variant for launch in gpu.launches}


HALF = [Trial(name, float16) for name in ("bilinear", "bicubic", "features", "compared", "filters", "activation")]
ALIGNMENT = [*HALF, Trial("bicubic", float32), Trial("compared", bfloat16), Trial("activation", float32)]
