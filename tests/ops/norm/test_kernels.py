"""The CUDA kernels of the fused normalisation against float64, in the emulator and on a GPU."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from accuracy import assert_close_to_exact
from emulator import GPUS
from emulator.gpu import limit_exceeded
from trials.norm_trials import EPS, MOMENTUM, NORM, Trial
from trials.trial import each
from widekernel.ops.norm import definition, plans

NAMES = ("output", "running_mean", "running_var", "batches", *(f"grad_{name}" for name in definition.Operands._fields))
# RepLKNet-31B's layers, at a batch that float64 on a CPU can check.
FULL_SIZE = [
    Trial("stem", (4, 128, 112, 112), torch.bfloat16, "relu"),
    Trial("branches", (16, 256, 28, 28), torch.float16, "relu", residual=True),
    Trial("feed-forward", (16, 2048, 14, 14), torch.bfloat16, "gelu"),
    Trial("block", (64, 1024, 7, 7), torch.float32, residual=True, drops=True),
]


def exact(trial, operands, grad_output):
    wide = definition.Operands(*(None if each is None else each.double().requires_grad_() for each in operands))
    output = definition.batch_norm(wide, trial.activation, EPS)
    output.backward(grad_output.double())
    mean, variance, batches = (tensor.double() for tensor in trial.running())
    F.batch_norm(wide.input.detach(), mean, variance, training=True, momentum=MOMENTUM)
    gradients = [None if each is None else each.grad for each in wide._replace(keep=None)]
    return output.detach(), mean, variance, batches + 1, *gradients


def assert_matches_float64(trial, operands, grad_output, *gpus):
    wanted = exact(trial, operands, grad_output)
    for gpu in gpus:
        for name, got, want in zip(NAMES, trial.run(operands, grad_output, gpu), wanted, strict=True):
            if want is None or name == "batches":
                assert got == want, name
            else:
                assert_close_to_exact(got, want, trial.dtype if got.dim() == 4 else torch.float32, name)


@each(NORM)
def test_in_the_emulator(trial, emulated):
    assert_matches_float64(
        trial, *trial.tensors(), emulated(trial.properties), emulated(trial.properties, reverse=True)
    )


@pytest.mark.gpu
@each(NORM + FULL_SIZE)
def test_on_a_gpu(trial, real):
    operands, grad_output = trial.tensors()
    if trial.activation == "relu":  # among millions of sums, fp32 puts a few on the other side of zero
        sums = definition.batch_norm(operands._replace(input=operands.input.float()), "none", EPS)
        grad_output[sums.abs() < 1e-3] = 0
    assert_matches_float64(trial, operands, grad_output, real(trial.properties))


@each(NORM[:1])
@pytest.mark.parametrize("outlier", [0, 50])
def test_the_variance_survives_a_large_mean_and_an_outlying_first_pixel(trial, outlier, emulated):
    operands, grad_output = trial.tensors()
    input = torch.randn_like(operands.input) + 3000
    input[0, :, 0, 0] += outlier
    operands = operands._replace(input=input)
    variance = trial.run(operands, grad_output, emulated(trial.properties))[2]
    assert_close_to_exact(variance, exact(trial, operands, grad_output)[2], torch.float32)


@each(NORM[2:])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_special_values_spoil_their_channel_and_no_other(trial, value, emulated):
    operands, grad_output = trial.tensors()
    want = exact(trial, operands, grad_output)[0]
    operands.input[-1, 5, 2, 3] = value
    output, _, variance, *_ = trial.run(operands, grad_output, emulated(trial.properties))
    assert output[:, 5].isnan().all() and variance.isnan().nonzero().tolist() == [[5]]
    output[:, 5] = want[:, 5]
    assert_close_to_exact(output, want, trial.dtype)


@pytest.mark.parametrize("properties", GPUS.values(), ids=lambda properties: f"sm_{properties.architecture}")
def test_plans_fit_the_gpu_and_sizes_compile_nothing_new(properties):
    variants = set()
    for rows, channels in itertools.product((2, 129, 10**6, plans.MOST_ROWS), (4, 68, 2**16)):
        for launch in plans.choose(Trial("any", (1, channels, rows, 1), torch.bfloat16).problem, properties)[1:]:
            assert limit_exceeded(launch, properties) is None
            variants.add(launch.variant)
    assert len(variants) == 4
