"""The interpolators' inference kernels against their definitions in float64, in the emulator and on a GPU."""

import pytest
import torch
from accuracy import assert_close_to_exact
from emulator import GPUS
from trials.alignment_trials import ALIGNMENT, HALF
from trials.trial import each
from widekernel import ops
from widekernel.ops.alignment import cuda


def assert_matches_float64(trial, gpu):
    for place, (got, want) in enumerate(zip(trial.run(gpu), trial.run(None), strict=True)):
        assert_close_to_exact(got, want.double(), got.dtype, f"result {place}")
        assert got.dtype in (trial.dtype, torch.float32) and got.stride() == want.stride()


@each(ALIGNMENT)
def test_in_the_emulator(trial, emulated):
    assert_matches_float64(trial, emulated(GPUS[90]))


@pytest.mark.gpu
@each(ALIGNMENT)
def test_on_a_gpu(trial, real):
    assert_matches_float64(trial, real(GPUS[90]))


@pytest.mark.gpu
@each(HALF)
def test_turing_code_on_a_gpu(trial, turing):
    assert_matches_float64(trial, turing)


@pytest.mark.gpu
def test_they_serve_only_inference_on_our_backends():
    x, trained = torch.ones(4, device="cuda"), torch.ones(4, device="cuda", requires_grad=True)
    with torch.no_grad():
        assert cuda.gpu_for_inference(x, trained)
    assert not any(cuda.gpu_for_inference(*tensors) for tensors in ([x, trained], [x.double()], [x[:0]], [x.cpu()]))
    for context in (ops.use_backend("torch"), torch.autocast("cuda")):
        with context:
            assert not cuda.gpu_for_inference(x)
