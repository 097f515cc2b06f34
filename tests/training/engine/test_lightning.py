"""Callbacks, loggers and the Trainer's other arguments."""

import os
import signal
import sys
from pathlib import Path

import pytest
from training_runs import QUIET, assert_same_run, logged, saved
from widekernel.training.config.overrides import split_overrides
from widekernel.training.engine.attachments import build_callbacks
from widekernel.training.engine.curves import read_curves
from widekernel.training.engine.run_folder import RunFolder
from widekernel.training.evaluate import evaluate
from widekernel.training.tasks.classification import Classification
from widekernel.training.train import configure_training, train

WATCHER = """
    from lightning import Callback
    seen = []

    class Watcher(Callback):
        def __init__(self, folder):
            seen.append(str(folder))

        def on_train_batch_end(self, trainer, task, *others):
            self.log("train/watched", float(trainer.global_step))

        def on_train_epoch_end(self, trainer, task):
            seen.append({name: value.item() for name, value in trainer.callback_metrics.items()})
"""


@pytest.fixture
def stop_at(monkeypatch):
    """Sends SIGTERM during a step, once."""
    compute_loss, pending = Classification.compute_loss, set()

    def signalling(task, batch):
        if task.global_step in pending:
            pending.clear()
            os.kill(os.getpid(), signal.SIGTERM)
        return compute_loss(task, batch)

    monkeypatch.setattr(Classification, "compute_loss", signalling)
    return pending.add


def test_a_callback_sees_the_scores_and_logs_at_the_right_steps_after_a_resume(quick, write):
    write("watcher.py", WATCHER)
    settings = [*quick, "+callbacks.mine={_target_:watcher.Watcher,folder:'${output_dir}/notes'}"]
    metrics = train(settings)
    (run,) = Path("outputs").absolute().iterdir()
    folder, seen = sys.modules["watcher"].seen
    assert folder == str(run / "notes")
    assert [seen["val/top1"], seen["val/loss"]] == pytest.approx([metrics["top1"], metrics["loss"]])
    assert seen["train/loss"] == pytest.approx(logged(run, "train/loss")[-1])
    train([*settings, "trainer.max_epochs=2", "resume=true", f"output_dir={run}"])
    assert read_curves(RunFolder(run))["train/watched"] == {step: step + 1 for step in range(6)}


def test_early_stopping_counts_across_a_resume_and_stays_stopped(quick, stop_at, refusal):
    settings = [*quick, "trainer.max_epochs=5", "callbacks=early_stopping", "resume=true"]
    settings += ["callbacks.early_stopping.min_delta=9", "callbacks.early_stopping.patience=2"]
    train([*settings, "output_dir=unbroken"])
    assert saved("unbroken")["global_step"] == 9 and "did not improve" in Path("unbroken/run.log").read_text()
    stop_at(6)
    assert "resume=true" in refusal("train", *settings, "output_dir=run")
    for _ in range(2):
        train([*settings, "output_dir=run"])
        assert_same_run("run", "unbroken")
    train([*quick, "trainer.max_epochs=4", "resume=true", "output_dir=run"])
    assert saved("run")["global_step"] == 12


def test_limits_and_validation_within_an_epoch_resume_exactly(quick, stop_at, refusal):
    settings = [*quick, "data.batch_size=4", "trainer.max_epochs=2", "optimizer.ema_decay=0.5", "monitor=loss"]
    settings += ["+trainer.limit_train_batches=5", "+trainer.limit_val_batches=0.7", "+trainer.val_check_interval=2"]
    settings += ["+trainer.num_sanity_val_steps=1", "optimizer.lr=0.03", "resume=true"]
    metrics = train([*settings, "output_dir=unbroken"])
    losses = read_curves(RunFolder(Path("unbroken")))["val/loss"]
    assert list(losses) == [2, 4, 5, 7, 9, 10] and metrics["samples"] == 8
    assert (metrics["step"], metrics["loss"]) == min(losses.items(), key=lambda entry: entry[1])
    assert logged("unbroken", "train/lr")[-1] < 0.002, "the schedule is that of the shorter epochs"
    for step in (0, 6):  # the second stop cuts a validation short
        stop_at(step)
        assert f"step {step + 1} is saved" in refusal("train", *settings, "output_dir=run")
    assert "limit_train_batches=5" in refusal("train", *settings, "+trainer.limit_train_batches=4", "output_dir=run")
    train([*settings, "output_dir=run"])
    assert f"validated last.ckpt: loss {losses.pop(7):.4f}" in Path("run/run.log").read_text()
    assert read_curves(RunFolder(Path("run")))["val/loss"] == losses
    assert_same_run("run", "unbroken")


def test_a_fast_dev_run_takes_one_batch_and_saves_no_checkpoint(quick, refusal):
    metrics = train([*quick, "+trainer.fast_dev_run=true", "+trainer.profiler=simple", "output_dir=run"])
    assert (metrics["step"], metrics["samples"]) == (1, 8) and not Path("run/checkpoints").exists()
    assert "run_training_batch" in Path("run/run.log").read_text()
    assert "needs checkpoints" in refusal(
        "train", *quick, "+trainer.fast_dev_run=true", "resume=true", "output_dir=run"
    )


def test_without_checkpoints_the_average_is_scored(quick):
    settings = [*quick, "optimizer.ema_decay=0.9"]
    assert train([*settings, "+trainer.enable_checkpointing=false"])["loss"] == train(settings)["loss"]


@pytest.mark.parametrize(
    ("arguments", "step"),
    [
        ("+trainer.limit_val_batches=0", 3),
        ("+trainer.max_time={seconds:0.000001} trainer.max_epochs=3 trainer.check_val_every_n_epoch=2", 1),
        ("+trainer.min_epochs=2 trainer.max_epochs=3 trainer.max_steps=2", 2),
    ],
)
def test_a_run_that_ends_early_or_unvalidated_still_has_its_best_checkpoint(quick, arguments, step):
    metrics = train([*quick, *arguments.split(), "output_dir=run"])
    assert metrics["step"] == saved("run", "best")["global_step"] == step
    assert evaluate(["checkpoint=run/checkpoints/best.ckpt", *QUIET])["loss"] == metrics["loss"]


def test_overfitting_repeats_the_same_batches(quick):
    train([*quick, "+trainer.overfit_batches=1", "trainer.max_epochs=2", "optimizer.lr=1e-12", "output_dir=run"])
    first, second = logged("run", "train/loss")
    assert first == pytest.approx(second, rel=1e-6)


def test_lightnings_own_checkpoints_open_like_ours(quick):
    entry = "{_target_:lightning.pytorch.callbacks.ModelCheckpoint,dirpath:'${output_dir}/all/epochs',monitor:val/loss}"
    metrics = train([*quick, f"+callbacks.keep={entry}", "output_dir=run ${x}"])
    (file,) = Path("run ${x}/all/epochs").iterdir()
    assert evaluate([f"checkpoint={file}", *QUIET])["loss"] == metrics["loss"]


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("+trainer.callbacks=[]", "callbacks group"),
        ("+trainer.strategy=ddp_spawn", "trainer.strategy=ddp_spawn"),
        ("+trainer.profiler=slow", "trainer.profiler=slow"),
        ("+trainer.limit_train_batches=1.5", "trainer.limit_train_batches"),
        ("+callbacks.mine=3", "callbacks.mine needs a _target_"),
        ("callbacks=early_stopping +callbacks.early_stopping.patiense=1", "'patiense'"),
        ("+logger.mine._target_=absent.Logger", "cannot find 'absent.Logger'"),
        (
            "+callbacks.a={_target_:lightning.pytorch.callbacks.ModelCheckpoint,dirpath:'${output_dir}/checkpoints',save_last:true}",
            "another dirpath",
        ),
        ("monitor=val/accuracy", "top1, top5, balanced_accuracy, macro_f1, loss"),
    ],
)
def test_a_mistake_is_one_line_and_leaves_nothing(quick, refusal, arguments, named):
    assert named in refusal("train", *quick, *arguments.split())
    assert not os.listdir()


def test_a_score_that_early_stopping_cannot_find_is_one_line(quick, refusal):
    assert "val/top1" in refusal("train", *quick, "callbacks=early_stopping", "callbacks.early_stopping.monitor=acc")


def test_wandb_and_mlflow_get_the_settings_and_scores(quick, monkeypatch, tmp_path):
    """Both stay on local files."""
    variables = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_CONSOLE": "off"}
    variables |= {f"WANDB_{kind}_DIR": str(tmp_path / kind) for kind in ("CACHE", "CONFIG", "DATA")}
    variables |= {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_ALLOW_FILE_STORE": "true"}
    for name, value in (variables | {"MLFLOW_TRACKING_URI": (tmp_path / "mlruns").as_uri()}).items():
        monkeypatch.setenv(name, value)
    import mlflow
    import wandb

    metrics = train([*quick, "logger=[wandb,mlflow]", "logger.wandb.offline=true", "output_dir=run"])
    assert wandb.run is None, "a sweep's next job would join it"
    wandb.teardown()
    (record,) = Path("run/wandb").glob("offline-run-*/*.wandb")
    assert b"val/top1" in record.read_bytes() and logged("run", "val/top1") == [metrics["top1"]]
    (run,) = mlflow.search_runs(experiment_names=["widekernel"], output_format="list")
    assert run.data.metrics["val/loss"] == metrics["loss"] and run.data.params["data/batch_size"] == "8"


@pytest.mark.parametrize(("score", "mode"), [("val/top1", "max"), ("val/loss", "min"), ("val/mae", "min")])
def test_early_stopping_takes_the_direction_of_its_score(score, mode):
    config = configure_training({"callbacks": "early_stopping", "callbacks.early_stopping.monitor": score})
    assert [callback.mode for callback in build_callbacks(config, ("mae", "loss"))] == [mode]


def test_a_plus_may_stand_before_any_trainer_argument():
    trainer = configure_training(split_overrides(["+trainer.gradient_clip_val=0.5", "+trainer.min_epochs=2"])).trainer
    assert (trainer.gradient_clip_val, trainer.extra) == (0.5, {"min_epochs": 2})
