"""The paths that only large inputs take on a large GPU, against float64."""

import math

import pytest
from accuracy import assert_close_to_exact
from trials import turing_trials
from trials.dry_run import PASSES
from trials.trial import RESULT_OF, Step, assert_matches_float64, each
from trials.tuned_trials import BANDED, DIRECT, HUGE_WEIGHTS, TRANSPOSED, TUNED

each_pass = pytest.mark.parametrize("name", PASSES)
each_layout = pytest.mark.parametrize("channels_last", [False, True], ids=["contiguous", "channels_last"])

BANDED_PATHS = {
    *("one turn", "several turns", "several turns with lookahead"),
    *("rounds", "rounds of several turns"),
    *("one split", "splits", "uneven splits"),
    *("several items", "several tasks per warp", "idle warps"),
    *("whole rows", "halo", "row patches", "frame patches", "several frames per patch"),
    *("channel tail", "batch tail", "several channels of even height", "several channels of odd height"),
    *(
        f"{side} vectors of {count} x {size} bytes"
        for side in ("input", "output")
        for size in (2, 4)
        for count in (1, 2, 4, 8)
        if count * size <= 16
    ),
}
CHANNELS_LAST_PATHS = {"staged in place", "too large to stage in place"}
CONTIGUOUS_PATHS = {"many turns of one task"}


@each(TUNED)
def test_in_the_emulator(trial, emulated):
    assert_matches_float64(trial, emulated(trial.properties), emulated(trial.properties, reverse=True))


@pytest.mark.gpu
@each(TUNED)
def test_on_a_gpu(trial, real):
    assert_matches_float64(trial, real(trial.properties))


@pytest.mark.gpu
@each(turing_trials.DEPTHWISE)
def test_turing_code_on_a_gpu(trial, turing):
    assert_matches_float64(trial, turing)


@each(turing_trials.DEPTHWISE)
def test_turing_plans_in_the_emulator(trial, emulated):
    assert_matches_float64(trial, emulated(trial.properties))


@each([trial for trial in TUNED if trial not in HUGE_WEIGHTS and min(trial.case.shape[:2]) > 1])
def test_special_values_stay_in_their_planes(trial, emulated):
    """Padding and tails are multiplied by zeros, which hides a neighbour's values unless they are NaN or Inf."""
    tensors = trial.tensors()
    spoilt_maps = tensors._replace(input=tensors.input.clone(), grad_output=tensors.grad_output.clone())
    spoilt_weight = tensors._replace(weight=tensors.weight.clone())
    outputs = slice(trial.case.multiplier, 2 * trial.case.multiplier)  # of input channel 1
    spoilt_maps.input[1, 1], spoilt_maps.grad_output[1, outputs] = math.nan, math.inf
    spoilt_weight.weight[outputs] = math.nan

    exact, gpu = trial.case.exact(tensors), emulated(trial.properties)
    for step in trial.steps():
        channels = 1 if step.name == "input_gradient" else outputs
        if step.name == "weight_gradient":
            runs = [(spoilt_maps, channels)]
        else:
            runs = [(spoilt_maps, (1, channels)), (spoilt_weight, (slice(None), channels))]
        for spoilt, planes in runs:
            result, want = trial.run(step, spoilt, gpu), getattr(exact, RESULT_OF[step.name])
            assert not result[planes].isfinite().all(), step
            result[planes] = want[planes]
            assert_close_to_exact(result, want, trial.result_dtype(step), str(step))


@each_layout
@each_pass
def test_the_picked_tilings_take_every_path(name, channels_last):
    wanted = BANDED_PATHS | (CHANNELS_LAST_PATHS if channels_last else CONTIGUOUS_PATHS)
    if name == "weight_gradient":
        wanted.add("slices")
    elif channels_last:
        wanted.add("movers")
    picks = [pick for trial in BANDED if trial.channels_last == channels_last for pick in trial.picks(name)]
    assert not wanted.difference(*(pick.paths for pick in picks))


def direct_paths(trial, name):
    launch = trial.launches(Step(name))[0]
    if (name, launch.variant.source.stem) == ("input_gradient", "direct_forward"):
        return {"mirrored forward"}
    if launch.variant.source.stem != f"direct_{name}":
        return set()
    settings = dict(launch.variant.settings)
    elements = math.prod(trial.geometry.input_shape if name == "input_gradient" else trial.geometry.output_shape)
    per_turn = math.prod(launch.grid) * launch.threads * settings["RUN"]
    per_turn *= settings["VECTOR"] if trial.channels_last else 1
    taken = {
        "tap chunks": not settings["WHOLE_ROW"] and settings["TAPS"] > 1,
        "single taps": not settings["WHOLE_ROW"] and settings["TAPS"] == 1,
        "long stride": settings["RUN"] == 1,
        "multiplier": trial.case.multiplier > 1,
        "volume": settings["VOLUME"],
        "splits": launch.grid[1] > 1,
        "several turns": elements > per_turn,
        f"vectors of {settings['VECTOR']}": True,
    }
    return {path for path, is_taken in taken.items() if is_taken}


@each_layout
@each_pass
def test_the_direct_trials_take_every_path(name, channels_last):
    wanted = {"tap chunks", "single taps", "long stride", "multiplier", "volume", "splits"}
    wanted |= {f"vectors of {count}" for count in ((1, 2, 4) if channels_last else (1, 2, 4, 8))}
    wanted |= {"mirrored forward"} if name == "input_gradient" else set()
    trials = [trial for trial in DIRECT if trial.channels_last == channels_last]
    assert not wanted.difference(*(direct_paths(trial, name) for trial in trials))


@each_pass
def test_threads_of_the_direct_trials_take_several_turns(name):
    assert any("several turns" in direct_paths(trial, name) for trial in DIRECT)


def kernel_names(trial, name):
    (step,) = (step for step in trial.steps() if step.name == name)
    return [launch.variant.source.stem for launch in trial.launches(step)]


@pytest.mark.parametrize("name", ["forward", "input_gradient"])
@each(HUGE_WEIGHTS)
def test_huge_weights_go_to_the_contiguous_kernel(trial, name):
    assert kernel_names(trial, name) == ["transpose", f"direct_{name}", "transpose"]


@each_pass
@each(TRANSPOSED)
def test_the_transposed_trials_reach_the_banded_kernels(trial, name):
    names = kernel_names(trial, name)
    assert names.count("transpose") == 2 and any(name.startswith("banded") for name in names)
