"""What it takes to time a run: synthetic data, and a rate without start-up."""

from types import SimpleNamespace

import pytest
from widekernel.training.callbacks import progress
from widekernel.training.data.image.preprocessing import Preprocess
from widekernel.training.evaluate import report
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
        report(task, {"samples": 2, "samples_per_second": rate, "backends": []}, None)
    assert f" {shown} samples/s" in caplog.text


def test_the_steady_rate_leaves_out_start_up_and_validation(quick, monkeypatch):
    clock = SimpleNamespace(now=0)

    def taking(name, seconds):
        real = getattr(Classification, name)

        def slow(task, batch):
            clock.now += seconds(task.global_step)
            return real(task, batch)

        monkeypatch.setattr(Classification, name, slow)

    monkeypatch.setattr(progress, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    taking("compute_loss", lambda step: 100 if step < 3 else 2)
    taking("score_batch", lambda step: 1000)
    metrics = train([*quick, "trainer.max_epochs=3"])
    assert metrics["steady_train_samples_per_second"] == pytest.approx(8 / 2)
    assert metrics["train_samples_per_second"] == pytest.approx(72 / 312)
    assert "steady_train_samples_per_second" not in train([*quick, "trainer.log_every_n_steps=10"])
