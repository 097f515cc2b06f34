"""The CUDA kernels of separable convolution against float64, in the emulator and on a card."""

import pytest
from accuracy import assert_close_to_exact
from sepconv_cases import LAYOUTS, exact

from .sepconv_trials import PASSES, SEPCONV
from .trial import each


def assert_matches_float64(trial, *gpus):
    tensors = trial.tensors()
    for name, want in zip(PASSES, exact([LAYOUTS[trial.layout](tensor) for tensor in tensors]), strict=True):
        for gpu in gpus:
            assert_close_to_exact(trial.run(name, tensors, gpu), want, trial.dtype, name)


@each(SEPCONV)
def test_in_the_emulator(trial, emulated):
    assert_matches_float64(trial, emulated(trial.card), emulated(trial.card, reverse=True))


@pytest.mark.gpu
@each(SEPCONV)
def test_on_a_gpu(trial, real):
    assert_matches_float64(trial, real(trial.card))
