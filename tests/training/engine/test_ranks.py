import json
import os
from pathlib import Path

import pytest
import torch
import yaml
from training_runs import (
    QUIET,
    assert_same_run,
    fail_on_second_rank,
    logged,
    lose_second_rank_at_step_4,
    saved,
    signal_second_rank_in_the_last_validation,
    weights,
)
from widekernel.cli.main import main
from widekernel.training.config.overrides import split_overrides
from widekernel.training.engine import ranks
from widekernel.training.evaluate import evaluate
from widekernel.training.train import configure_training, train


@pytest.fixture(scope="module")
def two_ranks(quick):
    """Three steps an epoch."""
    settings = ["trainer.devices=2", "data.batch_size=4", "trainer.max_epochs=2", "optimizer.ema_decay=0.9"]
    return [*quick, *settings, "+model.arguments.drop_path_rate=0.3", "trainer.save_every_n_minutes=0"]


@pytest.fixture(scope="module")
def unbroken(two_ranks, tmp_path_factory):
    run = tmp_path_factory.mktemp("ranks") / "run"
    train([*two_ranks, f"output_dir={run}"])
    return run


@pytest.mark.parametrize("devices", [1, 2, 3])
def test_every_validation_sample_is_scored_once(unbroken, devices):
    trained = json.loads((unbroken / "metrics.json").read_text())
    metrics = evaluate([f"checkpoint={unbroken}/checkpoints/best.ckpt", *QUIET, f"trainer.devices={devices}"])
    assert metrics["samples"] == trained["samples"] == 11
    assert metrics["top1"] == trained["top1"] == max(logged(unbroken, "val/top1"))
    assert metrics["top5"] == trained["top5"]


def test_fewer_samples_than_ranks(quick, write_data, tmp_path):
    root = write_data(tmp_path / "data", train=1, validation=1)
    metrics = train([*quick, f"data.root={root}", "trainer.devices=2", "trainer.max_epochs=2", "output_dir=run"])
    assert (metrics["samples"], saved("run")["global_step"]) == (1, 2)


def test_two_ranks_and_accumulation_take_the_steps_of_one_large_batch(quick):
    """With a model that has no BatchNorm, whose statistics would differ."""
    plain = [setting for setting in quick if "widths" not in setting]
    plain += ["model.name=test_convnext", "optimizer.name=sgd", "optimizer.lr=0.1", "trainer.gradient_clip_val=1"]
    train([*plain, "output_dir=whole"])
    for setting in ("trainer.devices=2", "trainer.accumulate_grad_batches=2"):
        train([*plain, "data.batch_size=4", setting, f"output_dir={setting}"])
        torch.testing.assert_close(weights(setting), weights("whole"))
        assert logged(setting, "train/lr") == logged("whole", "train/lr")
        assert logged(setting, "train/loss") == pytest.approx(logged("whole", "train/loss"), rel=1e-5)


def test_a_dead_rank_stops_the_run_which_then_resumes_exactly(two_ranks, unbroken, refusal):
    settings = [*two_ranks, "output_dir=run", "resume=true"]
    with pytest.raises(RuntimeError, match=r"rank 1 died \(SIGKILL\)"):
        ranks.run_on_ranks(lose_second_rank_at_step_4, configure_training(split_overrides(settings)))
    assert saved("run")["global_step"] == 4 and not Path("run/metrics.json").exists()
    assert "trainer.devices=2" in refusal("train", *settings, "trainer.devices=1")
    train(settings)
    assert_same_run("run", unbroken)


def test_a_signal_to_one_rank_stops_all_and_the_validation_is_made_up_for(two_ranks, unbroken):
    settings = [*two_ranks, "output_dir=run", "resume=true"]
    with pytest.raises(InterruptedError, match="stopped by SIGTERM; step 6 is saved"):
        ranks.run_on_ranks(signal_second_rank_in_the_last_validation, configure_training(split_overrides(settings)))
    assert saved("run")["unvalidated"]
    train(settings)
    assert_same_run("run", unbroken)


def test_a_bug_on_a_rank_keeps_its_traceback(two_ranks):
    with pytest.raises(torch.multiprocessing.ProcessRaisedException, match=r"(?s)in fail_on_second_rank.*planted"):
        ranks.run_on_ranks(fail_on_second_rank, configure_training(split_overrides(two_ranks)))


def test_a_refusal_on_the_ranks_is_one_line(two_ranks, unbroken, refusal):
    assert "already holds a run" in refusal("train", *two_ranks, f"output_dir={unbroken}")
    assert "needs GPUs" in refusal("train", *two_ranks, "trainer.sync_batchnorm=true")
    assert not os.listdir()


@pytest.mark.parametrize(("folder", "chosen"), [("outputs/*", []), ("a,b", ["output_dir=a,b"])])
def test_a_sweep_on_two_ranks_makes_one_folder_for_each_job(quick, folder, chosen):
    assert main(["train", "-m", *quick, "trainer.devices=2", "trainer.max_steps=1", "seed=3,4", *chosen]) == 0
    (parent,) = Path().glob(folder)
    assert sorted(os.listdir(parent)) == ["0", "1", "sweep.csv"]
    runs = [parent / "0", parent / "1"]
    assert [yaml.safe_load((run / "config.yaml").read_text())["seed"] for run in runs] == [3, 4]
    assert all(os.listdir(run / "logs") == ["version_0"] and (run / "metrics.json").exists() for run in runs)


@pytest.mark.parametrize(
    "variables",
    [
        {"WORLD_SIZE": "8", "LOCAL_WORLD_SIZE": "4", "RANK": "5"},
        {"SLURM_NTASKS": "8", "SLURM_STEP_NUM_TASKS": "8", "SLURM_STEP_NUM_NODES": "2", "SLURM_PROCID": "5"}
        | {"SLURM_NTASKS_PER_NODE": "4"},
    ],
    ids=["torchrun", "srun"],
)
def test_a_launcher_decides_the_layout(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    layout = ranks.run_on_ranks(lambda config: config.trainer, configure_training({}))
    assert (layout.devices, layout.num_nodes, ranks.is_first_rank()) == (4, 2, False)
    with pytest.raises(ValueError, match=r"trainer\.devices=8, but the launcher started 8 ranks, 4 on each"):
        train(["trainer.devices=8"])
