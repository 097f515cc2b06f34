"""That the trials take every path of the lines and pixels kernels, of stacked runs and of dense bands."""

import math

import pytest
import torch
from accuracy import assert_close_to_exact
from depthwise_cases import Case
from emulator import GPUS
from trials.dry_run import PASSES, launches
from trials.trial import each
from trials.tuned_trials import DENSE_BANDS, DIRECT, LINES, PIXELS, STACKED
from widekernel.ops.depthwise import cuda
from widekernel.ops.depthwise.plans import choice, lines, pixels

each_pass = pytest.mark.parametrize("name", PASSES)
STRIDED = [trial for trial in LINES + DIRECT if max(trial.geometry.stride) > 1]
BOX_PATHS = {"one turn", "several turns", "one split", "splits", "lookahead", "no lookahead", "fp32 weights"}


def first_launch(trial, name):
    return trial.launches(trial.steps()[PASSES.index(name)])[0]


def box_paths(trial, launch, count, lookahead):
    several_turns = count > launch.grid[1]
    return {
        "one turn": not several_turns,
        "several turns": several_turns,
        "one split": launch.grid[1] == 1,
        "splits": launch.grid[1] > 1,
        "lookahead": lookahead and several_turns,
        "no lookahead": not lookahead and several_turns,
        "fp32 weights": ("WEIGHT", "f32") in launch.variant.settings,
        "unequal padding": any(before != after for before, after in trial.case.zeros()),
        "padding past the kernel": any(map(int.__gt__, trial.geometry.padding, trial.case.reach())),
    }


def lines_paths(trial, name):
    launch, problem = first_launch(trial, name), lines.Lines(trial.geometry.as_volume(), name)
    assert launch.variant.source.stem.startswith("lines"), (trial, name)
    boxes, geometry = lines.best_boxes(problem, trial.properties), problem.geometry
    tiling = boxes.tiling
    return box_paths(trial, launch, boxes.count, tiling.lookahead) | {
        f"rank {problem.rank}": True,
        f"column stride {geometry.stride[2]}": True,
        f"row stride {geometry.stride[1]}": True,
        "frame stride": geometry.stride[0] > 1,
        "kernel below the stride": any(map(int.__lt__, geometry.kernel, geometry.stride)),
        "dilated rows": geometry.dilation[1] > 1,
        "dilated columns": geometry.dilation[2] > 1,
        "segments": problem.segments > 1,
        f"source vectors of {math.gcd(problem.source[2], 8)}": True,
        f"target vectors of {math.gcd(problem.target[2], 8)}": True,
        "causal": trial.case.padding == "causal",
        "partial item": boxes.units % 16,
        "partial rows": problem.steps[1] % tiling.rows,
        "partial chunks": problem.target[2] % (8 * tiling.tiles * tiling.chunks),
        "batch tail": geometry.batch % tiling.images,
    }


def pixels_paths(trial, name):
    launch, geometry = first_launch(trial, name), trial.geometry.as_volume()
    assert launch.variant.source.stem.startswith("pixels"), (trial, name)
    geometry = choice.backwards(geometry) if name == "input_gradient" else geometry
    boxes = pixels.best_boxes(geometry, name == "weight_gradient", trial.properties)
    return box_paths(trial, launch, boxes.count, boxes.tuning.lookahead) | {
        f"width {geometry.kernel[2]}": True,
        "kernel frames": geometry.kernel[0] > 1,
        "channel tail": geometry.channels % launch.sizes[1],
        "idle warps": geometry.channels % boxes.tuning.channels,
        "idle units": math.prod(boxes.units) < 16,
        "partial rows": geometry.out_size[1] % boxes.output[0],
        "partial columns": geometry.out_size[2] % boxes.output[1],
        "batch tail": boxes.all_frames % boxes.units[0],
    }


def assert_taken(wanted, paths):
    missing = wanted - {path for taken in paths for path, is_taken in taken.items() if is_taken}
    assert not missing, sorted(missing)


@each_pass
def test_the_lines_trials_take_every_path(name):
    wanted = BOX_PATHS | {"rank 1", "rank 2", "rank 3", "segments", "dilated rows", "dilated columns"}
    wanted |= {f"column stride {stride}" for stride in (1, 2, 3, 4)} | {"row stride 2", "row stride 4", "frame stride"}
    wanted |= {f"{side} vectors of {count}" for side in ("source", "target") for count in (1, 2, 4, 8)}
    wanted |= {"unequal padding", "causal", "padding past the kernel", "kernel below the stride"}
    wanted |= {"partial item", "partial rows", "partial chunks", "batch tail"}
    assert_taken(wanted, [lines_paths(trial, name) for trial in LINES])


@each_pass
def test_the_pixels_trials_take_every_path(name):
    wanted = BOX_PATHS | {"width 4", "width 7", "width 9", "kernel frames", "channel tail", "idle warps", "idle units"}
    wanted |= {"unequal padding", "padding past the kernel", "partial rows", "partial columns", "batch tail"}
    assert_taken(wanted, [pixels_paths(trial, name) for trial in PIXELS])


@each_pass
def test_the_stacked_trials_have_whole_stacks_and_a_tail(name):
    stacks = [dict(first_launch(trial, name).variant.settings)["STACK"] for trial in STACKED]
    tails = [trial.geometry.out_size[-2] % stack > 0 for trial, stack in zip(STACKED, stacks, strict=True)]
    assert min(stacks) > 1 and tails == [True, True, False]


@each_pass
@each(DENSE_BANDS)
def test_dilated_kernels_run_as_dense_bands_in_their_own_layout(trial, name):
    variant = first_launch(trial, name).variant
    assert variant.source.stem.startswith("banded") and dict(variant.settings)["COLUMN_DILATION"] > 1


def assert_transposed_matches_float64(trial, gpu):
    tensors, device = trial.tensors(), gpu.empty((0,), trial.dtype).device
    bias = torch.linspace(1, 4, trial.geometry.channels).to(trial.dtype).to(tensors.weight.dtype)
    passes = cuda.Passes(trial.geometry, trial.dtype, bias.dtype, gpu)
    got = passes.input_gradient(tensors.grad_output.to(device), tensors.weight.to(device), bias.to(device))
    want = trial.case.exact(tensors).grad_input + bias.view(-1, *[1] * len(trial.geometry.size))
    assert_close_to_exact(got, want, trial.dtype)


@each(STRIDED)
def test_a_transposed_convolution_adds_its_bias_in_the_emulator(trial, emulated):
    assert_transposed_matches_float64(trial, emulated(trial.properties))


@pytest.mark.gpu
@each(STRIDED)
def test_a_transposed_convolution_adds_its_bias_on_a_gpu(trial, real):
    assert_transposed_matches_float64(trial, real(trial.properties))


@pytest.mark.parametrize(("width", "family"), [(2**20, "lines"), (2**27, "direct")])
def test_lines_take_only_boxes_that_32_bits_can_span(width, family):
    """A box starts 50 rows above the map."""
    geometry = Case("tall kernel", (1, 1, 2, width), (101, 1)).geometry()
    assert launches("forward", geometry, torch.float16, GPUS[90])[0].variant.source.stem == f"{family}_forward"
