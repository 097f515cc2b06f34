"""The kernels against float64 in the emulator, under the plans that real GPUs get."""

import zlib

import pytest
from depthwise_cases import DTYPES
from trials.table_trials import RANDOM, TABLE
from trials.trial import assert_matches_float64, each


@each(TABLE + RANDOM)
def test_in_the_emulator(trial, emulated):
    assert_matches_float64(trial, emulated(trial.properties, reverse=zlib.crc32(str(trial).encode()) % 2 == 1))


@pytest.mark.parametrize("channels_last", [False, True], ids=["contiguous", "channels_last"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_table_reaches_every_convolution_kernel(dtype, channels_last):
    trials = [trial for trial in TABLE + RANDOM if (trial.dtype, trial.channels_last) == (dtype, channels_last)]
    wanted = {"direct_forward", "direct_input_gradient", "direct_weight_gradient"}
    if dtype.itemsize < 8:
        wanted |= {"banded_forward", "banded_weight_gradient"}
    assert wanted <= {variant.source.stem for trial in trials for variant in trial.variants()}
