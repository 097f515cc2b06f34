"""The CUDA kernels of separable convolution against float64, in the emulator and on a GPU."""

import itertools
import math
import random

import pytest
import torch
from accuracy import assert_close_to_exact
from emulator import GPUS
from emulator.gpu import limit_exceeded
from sepconv_cases import LAYOUTS, exact
from trials import turing_trials
from trials.dry_run import RecordingGpu
from trials.sepconv_trials import BANDED, DIRECT, PASSES, SEPCONV, TILED, Trial
from trials.trial import each
from widekernel.ops.sepconv import cuda


def assert_matches_float64(trial, tensors, *gpus):
    for name, want in zip(PASSES, exact([LAYOUTS[trial.layout](tensor) for tensor in tensors]), strict=True):
        for gpu in gpus:
            assert_close_to_exact(trial.run(name, tensors, gpu), want, trial.dtype, name)


@each(SEPCONV)
def test_in_the_emulator(trial, emulated):
    assert_matches_float64(trial, trial.tensors(), emulated(trial.properties), emulated(trial.properties, reverse=True))


@pytest.mark.gpu
@each(SEPCONV)
def test_on_a_gpu(trial, real):
    assert_matches_float64(trial, trial.tensors(), real(trial.properties))


@pytest.mark.gpu
@each(turing_trials.SEPCONV)
def test_turing_code_on_a_gpu(trial, turing):
    assert_matches_float64(trial, trial.tensors(), turing)


@each(turing_trials.SEPCONV)
def test_turing_plans_in_the_emulator(trial, emulated):
    assert_matches_float64(trial, trial.tensors(), emulated(trial.properties))


@pytest.mark.parametrize(("family", "trials"), [("banded", BANDED), ("tiled", TILED), ("direct", DIRECT)])
def test_the_trials_reach_their_kernels(family, trials):
    assert all(trial.launches()[0].variant.source.stem == f"sepconv_{family}_forward" for trial in trials)


def test_the_banded_trials_take_every_vector_and_strip():
    settings = [dict(trial.launches()[0].variant.settings) for trial in BANDED]
    taken = [{each[name] for each in settings} for name in ("FILTER_VECTOR", "INPUT_VECTOR", "WARPS")]
    assert taken == [{1, 2, 8}, {1, 2}, {4, 8}]


def test_a_bound_pass_follows_the_alignment_of_each_call():
    trial = BANDED[0]
    gpu, (input, vertical, horizontal, output) = RecordingGpu(trial.properties), trial.tensors()
    run = cuda.bind("output", output.shape, trial.dtype, False, gpu)
    shifted = vertical.new_empty(vertical.numel() + 1)[1:].view_as(vertical)
    for filters in (vertical, shifted, vertical):
        run(input, filters, horizontal)
    assert [dict(launch.variant.settings)["FILTER_VECTOR"] for launch in gpu.launches] == [8, 1, 8]


@each([trial for trial in SEPCONV if trial.case[4:] in ((51, 51), (3, 70))])
def test_rounding_errors_that_do_not_cancel(trial, emulated):
    assert_matches_float64(
        trial, [torch.full_like(tensor, 0.3) for tensor in trial.tensors()], emulated(trial.properties)
    )


@each([trial for trial in SEPCONV if min(trial.case[:2]) > 1])
def test_special_values_stay_in_their_samples_and_channels(trial, emulated):
    """Windows are padded with zero taps, which hide a neighbour's values unless those are NaN or Inf."""
    tensors = trial.tensors()
    exact_results = exact(tensors)
    tensors[0][0, -1], tensors[3][0, -1] = math.nan, math.inf
    for name, want in zip(PASSES, exact_results, strict=True):
        result = trial.run(name, tensors, emulated(trial.properties))
        planes = (0, -1) if name in ("forward", "input_gradient") else 0
        assert not result[planes].isfinite().any(), name
        result[planes] = want[planes]
        assert_close_to_exact(result, want, trial.dtype, name)


@pytest.mark.parametrize("properties", GPUS.values(), ids=lambda properties: f"sm_{properties.architecture}")
def test_plans_fit_the_gpu(properties):
    lengths = (1, 9, 10, 51, 64, 65)
    for channels, down, across, dtype in itertools.product((4, 249), lengths, lengths, (torch.float32, torch.float16)):
        for launch in Trial(
            "large", (257, channels, 2160, 3840, down, across), dtype, properties=properties
        ).launches():
            assert limit_exceeded(launch, properties) is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("taps", [7, 51])
def test_changing_sizes_compile_at_most_12_variants_per_pass(taps, dtype):
    pick = random.Random(0).randint
    cases = [(pick(1, 64), pick(1, 9), pick(1, 1200), pick(1, 2000), taps, taps) for _ in range(200)]
    for launches in zip(*(Trial("random", case, dtype, properties=GPUS[90]).launches() for case in cases), strict=True):
        assert len({launch.variant for launch in launches}) <= 12
