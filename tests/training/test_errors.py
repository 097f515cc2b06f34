"""A user's mistake is one line, whichever library notices it. A bug keeps its traceback, wherever it happens."""

import os
import signal

import pytest
from widekernel.cli.main import main
from widekernel.training.data.image.images import PreprocessedImages
from widekernel.training.tasks.classification import Objective


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("data=null", "data=null"),
        ("model=3 data=folder", "model=3"),
        ("seed=${nothing}", "nothing"),
        ("-m seed=range(1,2,0)", "seed=range(1,2,0)"),
        ("+model.arguments.colour=red", "colour"),
        ("+model.arguments.drop_rate=2", "drop_rate"),
        ("+model.arguments.global_pool=''", "global_pool"),
        ("optimizer.lr=1e300", "optimizer.lr"),
        ("trainer.precision=8", "trainer.precision=8"),
        ("trainer.precision=transformer-engine", "trainer.precision"),
        ("data.batch_size=1", "data.batch_size=1"),
    ],
)
def test_a_mistake_that_a_library_notices_is_one_line(quick, refusal, arguments, named):
    assert named in refusal("train", *quick, "data.num_workers=0", *arguments.split())


def a_bug(*arguments):
    raise ValueError("planted")


def test_a_bug_in_a_loader_worker_shows_where_it_is(quick, monkeypatch):
    monkeypatch.setattr(PreprocessedImages, "__getitem__", a_bug)
    with pytest.raises(ValueError, match=r"(?s)in a_bug.*planted"):
        main(["train", *quick, "data.num_workers=1"])


def test_a_bug_in_a_step_is_not_blamed_on_the_batch_size(quick, monkeypatch):
    monkeypatch.setattr(Objective, "forward", a_bug)
    with pytest.raises(ValueError, match=r"^planted$"):
        main(["train", *quick, "data.num_workers=0", "data.batch_size=1"])


def test_a_worker_that_the_system_kills_is_one_line(quick, refusal, monkeypatch):
    monkeypatch.setattr(PreprocessedImages, "__getitem__", lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    assert "lower data.num_workers" in refusal("train", *quick, "data.num_workers=1")
