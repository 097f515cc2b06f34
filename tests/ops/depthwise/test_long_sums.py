"""Errors in long fp32 sums, which add up when the terms have one sign, and most of all when they are equal."""

import pytest
import torch
from accuracy import assert_close_to_exact
from depthwise_cases import Case
from emulator import GPUS
from trials.trial import RESULT_OF, Trial, each

# The longest sums that fp32 takes to tensor cores, and longer ones on the direct kernels.
LONG_SUMS = [
    Trial(case, torch.float32, False, GPUS[86])
    for case in (
        Case("tall", (1, 1, 190, 24), (163, 15), padding=(0, 7)),
        Case("many-images", (300, 1, 16, 16), 9),
        Case("too-tall", (1, 1, 720, 24), (701, 15), padding=(0, 7)),
        Case("101x101", (1, 1, 104, 104), 101, padding=(2, 2)),
        Case("101x101-strided", (1, 1, 110, 110), 101, stride=2),
    )
]


def assert_accurate_on_positive_values(trial, gpu):
    random = trial.tensors()
    for fill in (torch.abs, lambda tensor: torch.full_like(tensor, 0.9)):
        tensors = random._make(map(fill, random))
        exact = trial.case.exact(tensors)
        for step in trial.steps():
            result = trial.run(step, tensors, gpu)
            assert_close_to_exact(result, getattr(exact, RESULT_OF[step.name]), trial.dtype, step.name)


@each(LONG_SUMS)
def test_in_the_emulator(trial, emulated):
    assert_accurate_on_positive_values(trial, emulated(trial.properties))


@pytest.mark.gpu
@each(LONG_SUMS)
def test_on_a_gpu(trial, real):
    assert_accurate_on_positive_values(trial, real(trial.properties))
