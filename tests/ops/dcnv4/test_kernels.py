"""The CUDA kernels of DCNv4 against float64, in the emulator and on a GPU."""

import itertools
import math
import random

import pytest
import torch
from accuracy import assert_close_to_exact
from emulator import GPUS
from emulator.gpu import limit_exceeded
from trials import turing_trials
from trials.dcnv4_trials import (
    DCNV4,
    DIRECT,
    HALF,
    PLAIN,
    RESULTS,
    SINGLE,
    TENTHS,
    TILED,
    Trial,
    deterministic,
    exact,
    geometry_of,
    records,
)
from trials.dry_run import RecordingGpu
from trials.trial import each
from widekernel.ops.dcnv4 import cuda, plans, tilings
from widekernel.ops.runtime.gpu import gpu_for

FAMILIES = [HALF, SINGLE, PLAIN, HALF._replace(repeatable=True), PLAIN._replace(repeatable=True)]


def on_a_border(geometry, value, offset_mask, grad_output):
    """Whole offsets put points on pixels, and exactly one pixel off the map."""
    records(geometry, offset_mask)[0].mul_(2).round_()


def beside_whole_pixels(geometry, value, offset_mask, grad_output):
    """Too small to survive an addition in fp32, but their sign decides which slope an offset gets."""
    offsets = records(geometry, offset_mask)[0]
    offsets.copy_(offsets.sign() * 2**-24)


def on_every_tenth_pixel(geometry, value, offset_mask, grad_output):
    """At a dilation of 3 and a scale in tenths, points land on pixels, but only in exact arithmetic."""
    offsets = records(geometry, offset_mask)[0]
    offsets.copy_(10 * offsets.round() - torch.cartesian_prod(*[torch.arange(-3, 4, 3)] * 2))


def all_on_one_pixel(geometry, value, offset_mask, grad_output):
    """With equal terms, the sums are as large as they can be and rounding errors do not cancel."""
    offsets, weights = records(geometry, offset_mask)
    rows, columns = torch.meshgrid(*map(torch.arange, geometry.out_size), indexing="ij")
    grid = torch.cartesian_prod(torch.arange(-1, 2), torch.arange(-1, 2))
    offsets.copy_((3 - torch.stack((columns, rows), -1))[:, :, None, None] / geometry.offset_scale - grid)
    weights.fill_(0.3)
    grad_output.fill_(0.7)


def far_away(geometry, value, offset_mask, grad_output):
    offsets, weights = records(geometry, offset_mask)
    for point, offset in enumerate((1e9, -1e9, math.inf, -math.inf, 6e4)):
        offsets[:, ::2, :, :, point, point % 2] = offset
        weights[:, ::2, :, :, point] = math.nan


def nan_offsets(geometry, value, offset_mask, grad_output):
    offsets, _ = records(geometry, offset_mask)
    offsets[0, 0, 0, 0, 0, 0] = offsets[1, 5, 3, 1, 8, 1] = math.nan


def special_values(geometry, value, offset_mask, grad_output):
    value[0, 2, 3, 1], grad_output[0, 4, 4, -1], grad_output[1, 0, 0, 0] = math.nan, math.nan, math.inf


def zero_weights(geometry, value, offset_mask, grad_output):
    records(geometry, offset_mask)[1][0] = 0
    grad_output[1, :, :, 1] = 0


def untouched(geometry, *tensors):
    pass


EDITS = [on_a_border, beside_whole_pixels, all_on_one_pixel, far_away, nan_offsets, special_values, zero_weights]


def assert_matches_float64(trial, edit, *gpus):
    tensors = trial.tensors()
    edit(trial.geometry, *tensors)
    wanted = exact(trial.geometry, tensors)
    for gpu in gpus:
        for name, result, want in zip(RESULTS, trial.run(tensors, gpu), wanted, strict=True):
            assert torch.equal(result.isfinite(), want.isfinite()), name
            assert_close_to_exact(result.nan_to_num(0, 0, 0), want.nan_to_num(0, 0, 0), trial.dtype, name)


@each(DCNV4)
def test_in_the_emulator(trial, emulated):
    assert_matches_float64(trial, untouched, emulated(trial.properties), emulated(trial.properties, reverse=True))


@pytest.mark.parametrize("edit", EDITS)
@each(FAMILIES)
def test_hard_inputs_in_the_emulator(trial, edit, emulated):
    assert_matches_float64(trial, edit, emulated(trial.properties))


@pytest.mark.gpu
@each(DCNV4)
def test_on_a_gpu(trial, real):
    for edit in [untouched, *(EDITS if trial in FAMILIES else ())]:
        assert_matches_float64(trial, edit, real(trial.properties))
    if trial == TENTHS:
        assert_matches_float64(trial, on_every_tenth_pixel, real(trial.properties))


@pytest.mark.gpu
@each(turing_trials.DCNV4)
def test_turing_code_on_a_gpu(trial, turing):
    assert_matches_float64(trial, untouched, turing)


@each(turing_trials.DCNV4)
def test_turing_plans_in_the_emulator(trial, emulated):
    assert_matches_float64(trial, untouched, emulated(trial.properties))


@pytest.mark.parametrize(("family", "trials"), [("tiled", TILED), ("direct", DIRECT)])
def test_the_trials_reach_their_kernels(family, trials):
    for trial in trials:
        assert [launch.variant.source for launch in trial.launches()[:3]] == [
            plans.source(family, name) for name in plans.PASSES
        ]


@each([trial for trial in FAMILIES if trial.dtype == torch.float32])
def test_channels_of_any_magnitude_keep_their_accuracy(trial, emulated):
    """Fixed-point sums must not share a scale between channels or samples."""
    tensors = trial.tensors()
    scales = 2.0 ** torch.linspace(-80, 80, 2 * trial.geometry.channels).round().view(2, 1, 1, -1)
    tensors[2] *= scales
    result, want = trial.run(tensors, emulated(trial.properties))[1], exact(trial.geometry, tensors)[1]
    assert_close_to_exact(result / scales, want / scales, trial.dtype)


@each([PLAIN._replace(geometry=geometry_of(1, 2, 4096, 1, 1, dilation=(1, 999), padding=(1, 0), scale=0.7123))])
def test_long_displacements_keep_their_fractions(trial, emulated):
    assert_matches_float64(trial, untouched, emulated(trial.properties))


@each([TENTHS])
def test_points_on_pixels_keep_their_side_where_fp32_rounds_the_scale(trial, emulated):
    assert_matches_float64(trial, on_every_tenth_pixel, emulated(trial.properties))


@each([SINGLE._replace(repeatable=True), PLAIN._replace(repeatable=True)])
def test_only_repeatable_sums_ignore_the_order_of_threads(trial, emulated):
    def in_both_orders(trial):
        return [trial.run(trial.tensors(), emulated(trial.properties, reverse))[1] for reverse in (False, True)]

    assert torch.equal(*in_both_orders(trial))
    assert not torch.equal(*in_both_orders(trial._replace(repeatable=False)))


def test_bound_passes_follow_the_deterministic_switch():
    gpu = RecordingGpu(PLAIN.properties)
    passes = cuda.Passes(PLAIN.geometry, PLAIN.dtype, gpu)
    value, offset_mask, grad_output = (gpu.empty(shape, PLAIN.dtype) for shape in PLAIN.shapes)
    for repeatable in (False, True, False):
        gpu.launches.clear()
        with deterministic(repeatable):
            passes.backward(grad_output, value, offset_mask, (True, False))
        assert gpu.launches == PLAIN._replace(repeatable=repeatable).launches()[2:]


def test_only_the_gradients_asked_for_are_launched():
    value, offset_mask, grad_output = (torch.empty(shape, device="meta") for shape in PLAIN.shapes)
    for name, needed in (("value_gradient", (True, False)), ("offset_gradient", (False, True))):
        gpu = RecordingGpu(PLAIN.properties)
        cuda.Passes(PLAIN.geometry, PLAIN.dtype, gpu).backward(grad_output, value, offset_mask, needed)
        assert [launch.variant.source for launch in gpu.launches] == [plans.source("direct", name)]


@pytest.mark.parametrize("properties", [GPUS[75], GPUS[90]], ids=lambda properties: f"sm_{properties.architecture}")
def test_all_candidates_fit_the_gpu(properties):
    geometries = [
        geometry_of(257, 2160, 3840, 80, 20),
        geometry_of(1, 1, 2**27, 1, 1024, kernel=(1, 11), padding=(0, 5)),
        geometry_of(3, 300, 300, 2, 32, kernel=11, stride=4, dilation=7),
        geometry_of(2, 500, 500, 2, 16, stride=2**30, padding=2**26, scale=1e29),
    ]
    for geometry, name, dtype in itertools.product(geometries, plans.PASSES, (torch.float32, torch.float16)):
        task = plans.Task(name, geometry, dtype)
        for tiling in tilings.candidates(task, properties):
            assert limit_exceeded(plans.launch(task, tiling), properties) is None


@pytest.mark.parametrize(
    ("geometry", "reason"),
    [(geometry_of(2**11, 2**10, 2**10, 1, 1), "pixels"), (geometry_of(1, 8, 8, 1, 1, 3, 2**30, 2**30), "padding")],
)
def test_sizes_beyond_32_bits_are_refused(geometry, reason):
    assert reason in cuda.unsupported_reason(geometry, torch.float16, torch.device("cuda"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_changing_sizes_compile_at_most_12_variants_per_pass(dtype):
    pick = random.Random(0).randint
    geometries = [geometry_of(pick(1, 64), pick(1, 300), pick(1, 300), pick(1, 80), pick(1, 72)) for _ in range(200)]
    for name in plans.PASSES:
        tasks = [plans.Task(name, geometry, dtype) for geometry in geometries]
        assert len({plans.launch(task, tilings.choose(task, GPUS[90])).variant for task in tasks}) <= 12


@pytest.mark.gpu
@pytest.mark.parametrize("channels", [16, 17], ids=["tiled", "direct"])
def test_more_elements_than_32_bits_count(channels):
    if torch.cuda.mem_get_info()[0] < 40 * 2**30:
        pytest.skip("needs 40 GB of GPU memory")
    one = Trial("one sample", geometry_of(1, 64, 64, 8, channels), torch.float16)
    geometry = one.geometry._replace(batch=2**31 // math.prod(one.shapes[0]) + 2)
    tensors = one.tensors()
    value, offset_mask, grad_output = (tensor.cuda().repeat(geometry.batch, 1, 1, 1) for tensor in tensors)
    for tensor in (value, offset_mask, grad_output):
        tensor[:-1] = 0  # so that an index that wraps around reads something else
    passes = cuda.Passes(geometry, one.dtype, gpu_for(value.device))
    results = passes.forward(value, offset_mask), *passes.backward(grad_output, value, offset_mask, (True, True))
    for name, result, want in zip(RESULTS, results, exact(one.geometry, tensors), strict=True):
        assert_close_to_exact(result[-1:].cpu(), want, one.dtype, name)
        assert not result[:-1].any(), name
