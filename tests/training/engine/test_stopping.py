"""Ctrl-C and SIGTERM save the step, also when they reach the loader's workers and the other ranks."""

import io
import multiprocessing
import signal
import sys
from pathlib import Path

import pytest
import torch
from training_runs import QUIET, assert_same_run, saved, signal_the_group_at_step_4, train_until_saving_step
from widekernel.cli.main import main
from widekernel.training.engine import stopping
from widekernel.training.tasks.classification import Classification
from widekernel.training.train import train


@pytest.fixture(scope="module")
def settings(quick):
    """Three steps an epoch, and a validation of two batches."""
    return [*quick, "data.num_workers=0", "trainer.max_epochs=2", "optimizer.ema_decay=0.9"]


@pytest.fixture(scope="module")
def unbroken(settings, tmp_path_factory):
    run = tmp_path_factory.mktemp("stopping") / "run"
    train([*settings, f"output_dir={run}"])
    return run


@pytest.fixture
def signal_in(monkeypatch):
    """Sends signals to this process at one call of a method of the task."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it

    def plant(method, call, *numbers):
        original, calls = getattr(Classification, method), []

        def signalling(task, batch):
            calls.append(None)
            for number in numbers if len(calls) == call else ():
                signal.raise_signal(number)
            return original(task, batch)

        monkeypatch.setattr(Classification, method, signalling)

    yield plant
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


@pytest.mark.parametrize(
    ("method", "call", "step"),
    [("compute_loss", 2, 2), ("compute_loss", 3, 3), ("score_batch", 2, 3), ("score_batch", 3, 6)],
    ids=["within_an_epoch", "last_step_of_an_epoch", "end_of_a_validation", "within_the_last_validation"],
)
def test_ctrl_c_saves_and_says_how_to_continue(settings, unbroken, signal_in, capsys, method, call, step):
    signal_in(method, call, signal.SIGINT, signal.SIGINT)  # as `timeout` sends it
    assert main(["train", *settings]) == 130
    (run,) = Path("outputs").absolute().iterdir()
    advice = f"step {step} is saved; to continue, repeat the command with resume=true output_dir={run}"
    assert capsys.readouterr().err == f"interrupted; {advice}\n"
    assert saved(run)["global_step"] == step
    train([*settings, "resume=true", f"output_dir={run}"])
    assert_same_run(run, unbroken)


@pytest.mark.parametrize("step", [2, 3])
def test_the_step_is_saved_though_the_signal_ends_the_reader_of_the_output(settings, signal_in, monkeypatch, step):
    signal_in("compute_loss", step, signal.SIGINT)
    compute_loss, steps = Classification.compute_loss, []

    class Pipe(io.StringIO):
        def write(self, text):
            if len(steps) >= step:
                raise BrokenPipeError
            return super().write(text)

    monkeypatch.setattr(Classification, "compute_loss", lambda *given: steps.append(None) or compute_loss(*given))
    monkeypatch.setattr(sys, "stdout", Pipe())
    assert main(["train", *settings, "trainer.enable_progress_bar=true", "output_dir=run"]) == 130
    assert saved("run")["global_step"] == step


def test_a_second_ctrl_c_stops_at_once(settings, signal_in, monkeypatch):
    monkeypatch.setattr(stopping, "_SAME_PRESS_SECONDS", -1)
    signal_in("compute_loss", 5, signal.SIGINT, signal.SIGINT)
    assert main(["train", *settings, "output_dir=run"]) == 130
    assert saved("run")["global_step"] == 3


def test_a_signal_waits_for_the_accumulated_step(settings, signal_in, refusal):
    signal_in("compute_loss", 3, signal.SIGTERM)
    more = ["data.batch_size=4", "trainer.accumulate_grad_batches=2", "output_dir=run"]
    assert "stopped by SIGTERM; step 2 is saved" in refusal("train", *settings, *more)
    assert saved("run")["position"]["batch"] == 4


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 1)])
def test_a_stopped_evaluation_says_so(unbroken, signal_in, capsys, number, status):
    signal_in("score_batch", 1, number)
    assert main(["eval", f"checkpoint={unbroken}/checkpoints/best.ckpt", *QUIET, "data.num_workers=0"]) == status
    assert capsys.readouterr().err == ("interrupted\n" if status == 130 else "error: stopped by SIGTERM\n")


def test_a_kill_while_the_first_checkpoint_is_written_leaves_a_folder_that_resumes(settings, unbroken, killed):
    killed(train_until_saving_step, [*settings, "output_dir=run"], 3)
    train([*settings, "output_dir=run", "resume=true"])
    assert_same_run("run", unbroken)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a worker cannot tell who sent a signal")
@pytest.mark.parametrize(("number", "devices"), [(signal.SIGTERM, 1), (signal.SIGINT, 1), (signal.SIGTERM, 2)])
def test_a_signal_to_the_whole_group_saves_the_step(settings, number, devices):
    multiprocessing.set_forkserver_preload(["widekernel.training.train"])
    context = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
    more = ["data.num_workers=1", "data.batch_size=2", f"trainer.devices={devices}", "output_dir=run"]
    process = context.Process(target=signal_the_group_at_step_4, args=([*settings, *more], number))
    process.start()
    process.join()
    assert process.exitcode == 0
    assert saved("run")["global_step"] == 5
    stop = "KeyboardInterrupt: " if number == signal.SIGINT else "InterruptedError: stopped by SIGTERM; "
    assert Path("outcome").read_text().startswith(f"{stop}step 5 is saved")
