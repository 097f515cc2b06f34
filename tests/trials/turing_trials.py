"""Calls in fp16, fp32 and float64 that run every kernel under a T4's plans."""

from depthwise_cases import Case
from emulator import GPUS
from torch import float16, float32, float64

from . import alignment_trials, dcnv4_trials, norm_trials, sepconv_trials
from .trial import Trial

T4 = GPUS[75]


def _on_a_t4(trials, *names):
    return [next(trial for trial in trials if str(trial) == name)._replace(properties=T4) for name in names]


DEPTHWISE = [
    Trial(Case("banded", (5, 3, 28, 28), 13), float16, False, T4),
    Trial(Case("banded", (2, 12, 9, 14), 13), float16, True, T4, transposes=True),
    Trial(Case("lines", (2, 2, 21, 37), 7, stride=2), float16, False, T4),
    Trial(Case("pixels", (2, 24, 19, 21), 7), float16, True, T4),
    Trial(Case("banded-on-ampere", (2, 3, 9, 12), (3, 9)), float32, False, T4),
    Trial(Case("direct", (2, 6, 9, 11), 3, stride=2), float64, True, T4),
]
SEPCONV = _on_a_t4(sepconv_trials.SEPCONV, "51_taps-float16-contiguous", "short-float32-channel_slice")
SEPCONV += [sepconv_trials.Trial("direct", (1, 2, 9, 7, 3, 3), float64, properties=T4)]
DCNV4 = _on_a_t4(dcnv4_trials.DCNV4, "small_tiles-float16", "three_channels-float32-repeatable")
NORM = [
    norm_trials.Trial(*settings, **more, properties=T4)
    for *settings, more in [
        ("residual", "batch", (4, 24, 7, 9), float16, "gelu", {"extras": "residual keep scale"}),
        ("to 16 bits", "layer", (70, 100), float32, {"output_dtype": float16}),
        ("groups", "group", (3, 12, 10, 9), float32, {"groups": 3}),
        ("responses", "response", (3, 12, 10, 9), float32, {}),
        ("gates", "excitation", (3, 12, 10, 9), float32, {"groups": 5}),
    ]
]
SUMS = [norm_trials.SumTrial((3, 24, 31, 9), float16, True, T4)]
TURING = DEPTHWISE + SEPCONV + DCNV4 + NORM + SUMS + alignment_trials.HALF
