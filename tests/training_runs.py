"""Reads what a training run wrote, and makes one die at a chosen moment."""

import csv
import multiprocessing.forkserver
import os
import signal
import time
from functools import partial
from pathlib import Path

import torch
from widekernel.training.config.overrides import split_overrides
from widekernel.training.engine.ranks import run_on_ranks
from widekernel.training.tasks.classification import Classification
from widekernel.training.train import _train_one_rank, configure_training, train

QUIET = ["trainer.accelerator=cpu", "trainer.enable_progress_bar=false"]


def logged(run, column):
    rows = [
        row
        for path in sorted(Path(run).glob("logs/*/metrics.csv"))
        for row in csv.DictReader(path.read_text().splitlines())
    ]
    return [float(row[column]) for row in rows if row.get(column)]


def predictions(run):
    return list(csv.DictReader(Path(run, "predictions.csv").read_text("utf-8-sig").splitlines()))


def saved(run, name="last"):
    return torch.load(Path(run, "checkpoints", f"{name}.ckpt"), weights_only=True, map_location="cpu")


def weights(run, name="last"):
    return saved(run, name)["state_dict"]


def assert_same_run(run, other):
    last, others_last = saved(run), saved(other)
    for key in ("state_dict", "state_dict_ema"):
        torch.testing.assert_close(last.get(key), others_last.get(key), rtol=0, atol=0)
    torch.testing.assert_close(weights(run, "best"), weights(other, "best"), rtol=0, atol=0)


def _die_at(step, rank=0):
    compute_loss = Classification.compute_loss

    def fatal(task, batch):
        if (task.global_step, task.global_rank) == (step, rank):
            os.kill(os.getpid(), signal.SIGKILL)
        return compute_loss(task, batch)

    Classification.compute_loss = fatal


def train_until_step(arguments, step):
    _die_at(step)
    train(arguments)


def train_until_saving_step(arguments, step):
    save = torch.save

    def fatal(content, file):
        if content["global_step"] == step and "optimizer_states" in content:
            file.write(b"half a checkpoint")
            file.flush()
            os.kill(os.getpid(), signal.SIGKILL)
        save(content, file)

    torch.save = fatal
    train(arguments)


def lose_second_rank_at_step_4(config):
    _die_at(4, rank=1)
    return _train_one_rank(config)


def signal_the_group_at_step_4(arguments, number):
    """In a session of its own, so that the group is this run alone. The file `outcome` gets the error."""
    os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.forkserver._forkserver.__init__()  # the ranks get a server in this group, as from a shell
    job = partial(_signal_at_step_4, os.getpid(), number)
    job.__module__ = _train_one_rank.__module__  # which that server imports
    try:
        run_on_ranks(job, configure_training(split_overrides(arguments)))
    except (KeyboardInterrupt, InterruptedError) as error:
        Path("outcome").write_text(f"{type(error).__name__}: {error}")


def _signal_at_step_4(group, number, config):
    compute_loss = Classification.compute_loss

    def signalling(task, batch):
        if (task.global_step, task.global_rank) == (4, 0):
            os.killpg(group, number)
            time.sleep(0.3)  # for a worker to die of it
        return compute_loss(task, batch)

    Classification.compute_loss = signalling
    return _train_one_rank(config)


def signal_second_rank_in_the_last_validation(config):
    score_batch = Classification.score_batch

    def signalling(task, batch):
        if (task.global_step, task.global_rank) == (6, 1):
            signal.raise_signal(signal.SIGTERM)
        return score_batch(task, batch)

    Classification.score_batch = signalling
    return _train_one_rank(config)


def fail_on_second_rank(config):
    if os.environ["RANK"] == "1":
        raise ValueError("planted")
