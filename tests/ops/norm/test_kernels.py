"""The CUDA kernels of the fused normalisations against float64, in the emulator and on a GPU."""

import itertools
import math
import random

import pytest
import torch
from accuracy import assert_close_to_exact, relative_error
from emulator import GPUS
from emulator.gpu import limit_exceeded
from torch import bfloat16, float16, float32
from trials import turing_trials
from trials.norm_trials import NORM, SUMS, Trial
from trials.trial import each

# The families' layers, at a batch that float64 on a CPU can check.
FULL_SIZE = [
    Trial("stem", "batch", (4, 128, 112, 112), bfloat16, "silu"),
    Trial("feed-forward", "batch", (16, 2048, 14, 14), bfloat16, "gelu"),
    Trial("block", "batch", (257, 1024, 7, 7), float32, extras="residual keep"),
    Trial("before kernels", "batch", (16, 256, 28, 28), float16, "gelu", "LC"),
    Trial("X3D", "batch", (2, 54, 16, 56, 56), bfloat16, "silu", "CC"),
    Trial("one channel", "batch", (8, 1, 300, 301), float32, layouts="CC"),
    Trial("features", "batch", (257, 249), float32),
    Trial("RepLKNet", "branches", (8, 64, 14, 14), bfloat16, "gelu", kernels=((27, 27, 1), (5, 5, 1))),
    Trial(
        "SLaK", "branches", (4, 249, 28, 28), float32, output_dtype=float16, kernels=((49, 5, 1), (5, 49, 1), (5, 5, 1))
    ),
    Trial(
        "UniRepLKNet",
        "branches",
        (8, 80, 7, 7),
        bfloat16,
        kernels=((13, 13, 1), (5, 5, 1), (7, 7, 2), (3, 3, 3), (3, 3, 4), (3, 3, 5)),
    ),
    Trial("clips", "branches", (2, 8, 4, 14, 14), bfloat16, layouts="CC", kernels=((13, 13, 1), (5, 5, 1))),
    Trial("ConvNeXt", "layer", (8, 56, 56, 96), bfloat16),
    Trial("SLaK", "layer", (8, 196, 499), bfloat16),
    Trial("widest", "layer", (300, 4096), float32),
    Trial("MedNeXt", "group", (2, 32, 48, 48, 48), bfloat16, groups=32),
    Trial("one group", "group", (3, 96, 28, 28), float16, layouts="CC"),
    Trial("UniRepLKNet", "response", (8, 2560, 7, 7), bfloat16),
    Trial("UniRepLKNet", "excitation", (65, 640, 7, 7), bfloat16, groups=160),
    Trial("X3D", "excitation", (2, 54, 16, 56, 56), float16, "silu", "CC", groups=8),
]


def named(*names):
    return each([trial for trial in NORM if trial.name in names])


def assert_matches_float64(trial, operands, grad_output, *gpus, needed=None):
    output, afterwards, gradients = trial.exact(operands, grad_output)
    # The branches' convolutions round their results, which all that follows inherits.
    least_exact = trial.options().dtype if trial.kind == "branches" else None

    def check(got, want, name):
        assert_close_to_exact(got.to(least_exact or got.dtype), want, least_exact or got.dtype, name)

    for gpu in gpus:
        got_output, got_afterwards, got_gradients = trial.run(operands, grad_output, gpu, needed)
        assert got_output.dtype == grad_output.dtype and got_output.stride() == grad_output.stride()
        check(got_output, output, "output")
        for place, (got, want) in enumerate(zip(got_afterwards, afterwards, strict=True)):
            if want is not None and want.dim():
                check(got, want, f"operand {place}")
            elif want is not None:
                assert got.item() == want.item()
        for place, (got, want) in enumerate(zip(got_gradients, gradients, strict=True)):
            if want is None or (needed and not needed[place]):
                assert got is None
            else:
                assert got.dtype == operands[place].dtype and got.stride() == operands[place].stride()
                check(got, want, f"gradient {place}")


@each(NORM)
def test_in_the_emulator(trial, emulated):
    gpus = emulated(trial.properties), emulated(trial.properties, reverse=True)
    assert_matches_float64(trial, *trial.tensors(), *gpus)


@pytest.mark.gpu
@each(NORM + FULL_SIZE)
def test_on_a_gpu_and_again_bit_for_bit(trial, real):
    tensors, gpu = trial.tensors(), real(trial.properties)
    assert_matches_float64(trial, *tensors, gpu)
    torch.testing.assert_close(trial.run(*tensors, gpu), trial.run(*tensors, gpu), rtol=0, atol=0)


@pytest.mark.gpu
@each(turing_trials.NORM)
def test_turing_code_on_a_gpu(trial, turing):
    assert_matches_float64(trial, *trial.tensors(), turing)


@each(turing_trials.NORM)
def test_turing_plans_in_the_emulator(trial, emulated):
    assert_matches_float64(trial, *trial.tensors(), emulated(trial.properties))


def assert_sums_match_float64(trial, gpu):
    maps = torch.randn(trial.shape, generator=torch.Generator().manual_seed(0)).to(trial.dtype)
    assert_close_to_exact(trial.run(maps, gpu).cpu(), maps.double().sum((0, 2, 3)), float32)


@each(SUMS + turing_trials.SUMS)
def test_channel_sums_in_the_emulator(trial, emulated):
    assert_sums_match_float64(trial, emulated(trial.properties))


@pytest.mark.gpu
@each(SUMS)
def test_channel_sums_on_a_gpu(trial, real):
    assert_sums_match_float64(trial, real(trial.properties))


@pytest.mark.gpu
@each(turing_trials.SUMS)
def test_channel_sums_of_turing_code_on_a_gpu(trial, turing):
    assert_sums_match_float64(trial, turing)


@named("odd channels", "frozen", "two", "narrow", "wide", "gates")
def test_each_gradient_by_itself(trial, emulated):
    operands, grad_output = trial.tensors()
    for place in itertools.compress(itertools.count(), trial.needed(operands)):
        needed = [other == place for other in range(len(operands))]
        assert_matches_float64(trial, operands, grad_output, emulated(trial.properties), needed=needed)


@named("more splits than parts", "groups", "to 16 bits")
@pytest.mark.parametrize("outlier", [0, 50])
def test_a_large_mean_costs_no_more_than_its_rounding(trial, outlier, emulated):
    operands, grad_output = trial.tensors()
    operands[0] = torch.randn_like(operands[0]) + 1000
    operands[0][(0, slice(None), 0, 0)[: operands[0].dim()]] += outlier
    (got, afterwards, _), (want, wanted, _) = (
        trial.run(operands, grad_output, emulated(trial.properties)),
        trial.exact(operands, grad_output),
    )
    assert relative_error(got, want) < (1e-4 if got.dtype == float32 else 1e-3)  # fp32 holds 1000 to 6e-5
    if trial.kind == "batch":
        assert_close_to_exact(afterwards[7], wanted[7], float32, "running_var")


@named("strips and a tail", "long splits", "odd channels", "clips", "odd planes", "frozen", "narrow", "groups", "wide")
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_special_values_spoil_what_they_spoil_in_pytorch(trial, value, emulated):
    operands, grad_output = trial.tensors()
    operands[0][(-1, 2, 2, 3, 1)[: operands[0].dim()]] = value
    got, want = trial.run(operands, grad_output, emulated(trial.properties))[0], trial.exact(operands, grad_output)[0]
    assert torch.equal(got.isfinite(), want.isfinite())
    assert_close_to_exact(got[want.isfinite()], want[want.isfinite()], got.dtype)


def test_every_layer_fits_a_t4():
    """It has the least shared memory. Branches and wide rows need the most."""
    six = {"kernels": ((3, 3, 1),) * 6}
    extremes = [
        Trial("six", "branches", (64, 1024, 28, 28), float16, layouts=each, **six) for each in ("LL", "CC", "CL")
    ]
    extremes += [Trial("widest", "excitation", (2, 12_000, 2, 2), float16, groups=288)]
    for trial, dtype in itertools.product(FULL_SIZE + extremes, (float16, float32)):
        for launch in trial._replace(dtype=dtype, properties=GPUS[75]).launches():
            settings = dict(launch.variant.settings)
            assert limit_exceeded(launch, GPUS[75]) is None and launch.threads * settings.get("BLOCKS", 1) <= 1024


@pytest.mark.parametrize("properties", GPUS.values(), ids=lambda properties: f"sm_{properties.architecture}")
@pytest.mark.parametrize(
    ("kind", "layouts"), [("batch", "LL"), ("batch", "CC"), ("batch", "LC"), ("group", "LL"), ("layer", "CC")]
)
def test_plans_fit_the_gpu_and_sizes_compile_few_variants(kind, layouts, properties):
    rng, variants = random.Random(0), set()
    shapes = [
        tuple(rng.randint(2, most) for most in (300, 2000, 120, 120))
        for _ in range(200 if properties == GPUS[90] else 10)
    ]
    for shape in (*shapes, (2**15, 3, 2**10, 2**5), (2, 2**20, 2, 2)):
        for launch in Trial("any", kind, shape, bfloat16, layouts=layouts, properties=properties).launches():
            assert limit_exceeded(launch, properties) is None
            variants.add(launch.variant)
    forward = {each for each in variants if each.source.stem.endswith(("statistics", "forward", "table"))}
    assert len(forward) <= 12 and len(variants - forward) <= 12
