"""Tensor cores truncate at every step of a sum, which adds up when all terms have one sign."""

import pytest
import torch
from accuracy import assert_close_to_exact
from depthwise_cases import Case
from emulator import CARDS

from .trial import RESULT_OF, Trial, each

# The longest sums that fp32 takes to tensor cores, and one that it must not.
LONG_SUMS = [
    Trial(case, torch.float32, False, CARDS[86])
    for case in (
        Case("tall", (1, 1, 290, 24), (263, 15), padding=(0, 7)),
        Case("many-images", (300, 1, 16, 16), 9),
        Case("too-tall", (1, 1, 720, 24), (701, 15), padding=(0, 7)),
    )
]


def assert_accurate_on_positive_values(trial, gpu):
    tensors = trial.tensors()
    tensors = tensors._make(tensor.abs() for tensor in tensors)
    exact = trial.case.exact(tensors)
    for step in trial.steps():
        result = trial.run(step, tensors, gpu)
        assert_close_to_exact(result, getattr(exact, RESULT_OF[step.name]), trial.dtype, step.name)


@each(LONG_SUMS)
def test_in_the_emulator(trial, emulated):
    assert_accurate_on_positive_values(trial, emulated(trial.card))


@pytest.mark.gpu
@each(LONG_SUMS)
def test_on_a_gpu(trial, real):
    assert_accurate_on_positive_values(trial, real(trial.card))
