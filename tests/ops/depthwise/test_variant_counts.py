"""Changing input sizes do not mean endless compiling."""

import random
from collections import Counter

import pytest
from depthwise_cases import Case
from emulator import GPUS
from torch import bfloat16, float16, float32
from trials.dry_run import PASSES, launches

CONTIGUOUS, CHANNELS_LAST = False, True

# Kernel, stride, dtype and layout.
LAYERS = [
    ((31, 31), 1, bfloat16, CONTIGUOUS),
    ((31, 31), 1, bfloat16, CHANNELS_LAST),
    ((5, 5), 1, float16, CHANNELS_LAST),
    ((3, 3), 1, bfloat16, CONTIGUOUS),
    ((3, 3), 1, bfloat16, CHANNELS_LAST),
    ((7, 7), 1, float32, CONTIGUOUS),
    ((13, 13), 1, float32, CHANNELS_LAST),
    ((3, 3), 2, bfloat16, CONTIGUOUS),
    ((3, 3), 2, bfloat16, CHANNELS_LAST),
    ((31, 31), 2, float16, CONTIGUOUS),
    ((7, 7), 3, float16, CONTIGUOUS),
    ((7, 7), 2, float16, CONTIGUOUS),
    ((1, 21), 1, bfloat16, CONTIGUOUS),
    ((3, 3, 3), 1, bfloat16, CONTIGUOUS),
    ((3, 3, 3), 1, bfloat16, CHANNELS_LAST),
    ((3, 7, 7), 1, bfloat16, CHANNELS_LAST),
    ((1, 7, 7), 1, bfloat16, CONTIGUOUS),
    ((3, 3, 3), (1, 2, 2), bfloat16, CONTIGUOUS),
    ((3, 3, 3), (1, 2, 2), bfloat16, CHANNELS_LAST),
]


# Kernel, stride, dilation and layout, in bf16. Transposed layers and more signals are with their other tests.
GENERAL = [
    ((31,), 2, 1, CONTIGUOUS),
    ((3,), 1, 16, CONTIGUOUS),
    ((7, 7), 1, 3, CONTIGUOUS),
    ((7, 7), 1, 2, CHANNELS_LAST),
    ((3, 3), 1, 6, CONTIGUOUS),
    ((21, 1), 1, 1, CONTIGUOUS),
    ((7, 7), 1, 1, CHANNELS_LAST),
    ((5, 5, 5), 2, 1, CONTIGUOUS),
]
CASES = [(kernel, stride, 1, *rest) for kernel, stride, *rest in LAYERS]
CASES += [(*window, bfloat16, channels_last) for *window, channels_last in GENERAL]


def random_shape(draw, axes):
    """Evenly on a log scale, since most classes of map are small. Clips are smaller: they take longer to plan."""
    channels, largest = {1: (32, (128, 10**5)), 2: (32, (128, 256, 256)), 3: (8, (8, 16, 32, 256))}[axes]
    batch, *size = (round(most ** draw.random()) for most in largest)
    return (batch, channels, *size)


@pytest.mark.parametrize(("kernel", "stride", "dilation", "dtype", "channels_last"), CASES, ids=str)
def test_200_sizes_need_at_most_12_variants_per_pass(kernel, stride, dilation, dtype, channels_last):
    draw, variants = random.Random(0), {name: set() for name in PASSES}
    for _ in range(200):
        geometry = Case("random", random_shape(draw, len(kernel)), kernel, stride, None, dilation).geometry(
            channels_last
        )
        for name in PASSES:
            variants[name] |= {launch.variant for launch in launches(name, geometry, dtype, GPUS[90])}
    for name, found in variants.items():
        assert len(found) <= 12, f"{name}: {Counter(variant.source.stem for variant in found)}"
