"""The shared table and some random cases, which take turns at the dtypes, layouts and GPUs."""

import itertools

import torch
from depthwise_cases import CASES, DTYPES, Case, random_case
from emulator import GPUS

from .trial import Trial

_FORMATS = list(itertools.product(DTYPES, (False, True)))
_CASES = [*CASES, Case("stride-whose-square-overflows", (2, 3, 9, 9), 3, stride=50_000)]


def _in_turn(case, turn):
    dtype, channels_last = _FORMATS[turn % len(_FORMATS)]
    gpus = [gpu for gpu in GPUS.values() if dtype != torch.bfloat16 or gpu.architecture >= 80]
    return Trial(case, dtype, channels_last, gpus[(turn + turn // len(_FORMATS)) % len(gpus)])


# Turns three apart differ in both dtype and layout, so that each case runs in both layouts.
TABLE = [_in_turn(case, index + offset) for index, case in enumerate(_CASES) for offset in (0, 3)]
RANDOM = [_in_turn(random_case(seed), seed) for seed in range(16)]
