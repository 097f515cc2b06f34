"""What it takes to time a run: synthetic data, and a rate without start-up."""

from types import SimpleNamespace

import pytest
from training_runs import QUIET
from widekernel.training.callbacks import timing
from widekernel.training.data.image.preprocessing import Preprocess
from widekernel.training.evaluate import evaluate, report
from widekernel.training.tasks.classification import Classification
from widekernel.training.train import train


def test_synthetic_images_are_made_once(quick, monkeypatch):
    made, preprocess = [], Preprocess.__call__
    monkeypatch.setattr(Preprocess, "__call__", lambda *arguments: made.append(1) or preprocess(*arguments))
    metrics = train([*quick, "data=synthetic", "data.root=null", "data.batch_size=80", "trainer.max_steps=2"])
    assert metrics["step"] == 2 and metrics["samples"] == 64
    assert len(made) == 3 * 64  # to train, to validate, and to score the best checkpoint


def test_synthetic_data_takes_no_root(quick, refusal):
    assert "takes no data.root" in refusal("train", *quick, "data=synthetic")


@pytest.mark.parametrize(("rate", "shown"), [(1587.4, "1587"), (9.99, "10"), (2.54, "2.5"), (0.0834, "0.083")])
def test_a_slow_rate_is_not_reported_as_zero(rate, shown, caplog):
    task = SimpleNamespace(scores={"top1": 1.0}, report_details=lambda folder: None)
    with caplog.at_level("INFO", logger=report.__module__):
        report(task, {"samples": 2, "samples_per_second": rate, "startup_seconds": 0, "backends": []}, None)
    assert f" {shown} samples/s" in caplog.text


@pytest.fixture
def fake_time(monkeypatch):
    """A sample takes 0.25 s to train and 0.125 s to score. A task's first batch of each shape takes 100 s more."""
    clock, seen = SimpleNamespace(now=0), set()

    def taking(name, seconds):
        real = getattr(Classification, name)

        def slow(task, batch):
            kind = task, name, batch[0].shape
            clock.now += seconds * len(batch[0]) + 100 * (kind not in seen)
            seen.add(kind)
            return real(task, batch)

        monkeypatch.setattr(Classification, name, slow)

    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    taking("compute_loss", 0.25)
    taking("score_batch", 0.125)


@pytest.mark.parametrize(("epochs", "interval"), [(1, 1), (1, 10), (2, 10)])
def test_the_rates_leave_out_start_up_which_is_beside_them(quick, fake_time, epochs, interval):
    """Batches of 5, 5, 5, 5 and 4 to train, and of 5, 5 and 1 to score."""
    settings = ["data.batch_size=5", f"trainer.max_epochs={epochs}", f"trainer.log_every_n_steps={interval}"]
    metrics = train([*quick, *settings])
    assert (metrics["steady_train_samples_per_second"], metrics["train_startup_seconds"]) == (4, 200)
    assert (metrics["samples_per_second"], metrics["startup_seconds"]) == (8, 200)
    assert metrics["train_samples_per_second"] == pytest.approx(24 * epochs / (200 + 6 * epochs))


def test_scoring_has_a_steady_rate_with_no_second_batch_of_a_shape(quick, fake_time):
    metrics = train([*quick, "trainer.max_steps=2", "output_dir=run"])
    assert "steady_train_samples_per_second" not in metrics
    assert (metrics["samples"], metrics["samples_per_second"], metrics["startup_seconds"]) == (11, 8, 200)
    metrics = evaluate(["checkpoint=run/checkpoints/best.ckpt", "data.batch_size=64", *QUIET])
    assert (metrics["samples"], metrics["samples_per_second"], metrics["startup_seconds"]) == (11, 8, 100)
