"""Small cases that take the paths of large ones, because they are planned for a GPU that they fill."""

from depthwise_cases import Case
from torch import bfloat16, float16, float32, float64
from widekernel.ops.runtime.plan import GpuProperties

from .trial import Trial

# With the least shared memory of any GPU that has bf16, so that their launches run on all of them.
ONE, TWO = (GpuProperties(86, multiprocessors, 99 * 1024) for multiprocessors in (1, 2))
CONTIGUOUS, CHANNELS_LAST = False, True

BANDED = [
    Trial(*settings, picks_tilings=True)
    for settings in [
        (Case("many-channels", (19, 37, 7, 8), 13), bfloat16, CONTIGUOUS, ONE),
        (Case("many-channels", (5, 40, 7, 7), 13), float16, CHANNELS_LAST, TWO),
        (Case("many-images", (301, 2, 12, 6), (6, 7), padding="same"), float16, CONTIGUOUS, ONE),
        (Case("many-images", (37, 24, 7, 7), 13), float16, CHANNELS_LAST, ONE),
        (Case("31x31", (5, 3, 37, 28), 31, bias=False), bfloat16, CONTIGUOUS, TWO),
        (Case("wide", (3, 5, 21, 99), (4, 19), padding=(3, 11)), float16, CONTIGUOUS, TWO),
        (Case("wide", (3, 6, 21, 75), (6, 9), padding=(0, 13)), bfloat16, CHANNELS_LAST, TWO),
        (Case("video", (3, 5, 7, 10, 16), (3, 4, 5), padding=(2, 1, 2)), bfloat16, CONTIGUOUS, TWO),
        (Case("video", (3, 12, 7, 9, 6), (2, 5, 5), padding="same"), bfloat16, CHANNELS_LAST, TWO),
        (Case("odd-channels", (35, 3, 9, 11), 7), float16, CHANNELS_LAST, TWO),
        *(
            (Case(f"width-{width}", (7, 3, 13, width), (8, 11), padding="same"), float32, CONTIGUOUS, TWO)
            for width in (10, 11, 12)
        ),
        *(
            (Case(f"channels-{channels}", (7, channels, 13, 6), 9), float32, CHANNELS_LAST, TWO)
            for channels in (3, 6, 12)
        ),
    ]
]

DIRECT = [
    Trial(Case("stride-2", (9, 3, 130, 64), 3, stride=2), bfloat16, CONTIGUOUS, ONE),
    Trial(Case("stride-2", (5, 68, 30, 37), 3, stride=2), bfloat16, CHANNELS_LAST, TWO),
    Trial(Case("stride-2-one-channel", (40, 1, 90, 68), 3, stride=2), float16, CONTIGUOUS, TWO),
    Trial(Case("stride-2-narrow", (3, 3, 9, 24), 5, stride=2), bfloat16, CONTIGUOUS, TWO),
    Trial(Case("tap-chunks", (2, 3, 9, 46), (3, 37), stride=(1, 2)), float32, CONTIGUOUS, TWO),
    Trial(Case("tap-chunks", (2, 6, 11, 29), (13, 11), (2, 1), dilation=(1, 2)), float16, CHANNELS_LAST, TWO),
    Trial(Case("dilated", (2, 12, 11, 15), (4, 3), padding=(7, 1), dilation=2), bfloat16, CHANNELS_LAST, TWO),
    Trial(Case("long-stride", (3, 3, 23, 41), (4, 7), stride=(6, 5), multiplier=2), float64, CONTIGUOUS, ONE),
    Trial(Case("long-stride", (3, 5, 23, 41), 3, stride=7, dilation=6, multiplier=3), float32, CHANNELS_LAST, ONE),
    Trial(Case("long-dilation", (2, 3, 19, 31), 3, dilation=(2, 9)), bfloat16, CONTIGUOUS, ONE),
    Trial(Case("video", (2, 3, 9, 13, 12), (5, 7, 5), (2, 1, 2), dilation=(1, 2, 1)), float32, CONTIGUOUS, ONE),
    Trial(Case("video", (2, 10, 5, 9, 11), 3, stride=(1, 2, 2)), float64, CHANNELS_LAST, ONE),
]

# Their weights do not fit in shared memory, which only channels-last kernels need.
HUGE_WEIGHTS = [
    Trial(Case("huge-weights", (2, 2, 9, 8), 121, stride=2), float64, CHANNELS_LAST, ONE),
    Trial(Case("huge-weights-3d", (2, 2, 2, 3, 5), 25, stride=(1, 1, 2)), float32, CHANNELS_LAST, ONE),
]

# Maps and channel counts of more than one tile of the transposition, with and without vectors.
TRANSPOSED = [
    Trial(Case("transposed", (2, 72, 16, 24), 31), bfloat16, CHANNELS_LAST, ONE, transposes=True),
    Trial(Case("transposed-even", (2, 66, 5, 12), 13), float16, CHANNELS_LAST, ONE, transposes=True),
    Trial(Case("transposed-odd", (2, 67, 9, 15), 13), float16, CHANNELS_LAST, ONE, transposes=True),
]

# With so little shared memory, a small map is cut into several boxes.
CRAMPED, ROOMY = ONE._replace(shared_bytes=12 * 1024), ONE._replace(multiprocessors=40)
HOPPER = GpuProperties(90, 2, 227 * 1024)  # only it has room for two boxes of the weight gradient in channels-last

LINES = [
    Trial(Case("causal", (5, 2, 1303), 9, padding="causal"), bfloat16, CONTIGUOUS, CRAMPED),
    Trial(Case("segments", (3, 2, 200), 70, padding="same", dilation=2), float16, CONTIGUOUS, ROOMY),
    Trial(Case("dilated", (3, 2, 37, 44), (4, 5), padding="same", dilation=(3, 2)), float16, CONTIGUOUS, CRAMPED),
    Trial(Case("stride-2", (37, 2, 9, 32), (9, 10), 2, (4, 4)), bfloat16, CONTIGUOUS, TWO, weight_dtype=float32),
    Trial(Case("strides-4-3", (2, 2, 14, 31), (3, 9), (4, 3), (0, 11)), float16, CONTIGUOUS, ROOMY),
    Trial(Case("volume", (2, 2, 13, 15, 38), (4, 3, 3), (3, 2, 4)), bfloat16, CONTIGUOUS, CRAMPED),
]

PIXELS = [
    Trial(Case("7x7", (5, 24, 19, 21), 7), bfloat16, CHANNELS_LAST, HOPPER, weight_dtype=float32),
    Trial(Case("9x4", (7, 48, 9, 10), (9, 4), padding="same"), float16, CHANNELS_LAST, ROOMY),
    Trial(Case("frames", (2, 8, 3, 9, 35), (2, 2, 9), padding=(1, 2, 4)), float16, CHANNELS_LAST, ONE),
]

STACKED = [
    Trial(Case("strip", (2, 3, 13, 24), (9, 1)), float16, CONTIGUOUS, TWO),
    Trial(Case("stacked", (2, 6, 9, 10), 3), bfloat16, CHANNELS_LAST, TWO, stacks=True),
    Trial(Case("stacked-sevens", (2, 4, 3, 7, 14), 3), float16, CHANNELS_LAST, TWO, stacks=True),
]

DENSE_BANDS = [
    Trial(Case("dense-band", (3, 3, 13, 14), (7, 4), dilation=(2, 3)), float16, CONTIGUOUS, TWO),
    Trial(Case("dense-band", (3, 8, 3, 9, 7), (2, 5, 5), dilation=(1, 2, 2)), bfloat16, CHANNELS_LAST, TWO),
]

TUNED = BANDED + DIRECT + HUGE_WEIGHTS + TRANSPOSED + LINES + PIXELS + STACKED + DENSE_BANDS
