"""A run folder in any state resumes, or is refused in one line and left as it was."""

import itertools
import json
import random
import shutil
from pathlib import Path

import pytest
import torch
from full_disk import room_for
from training_runs import saved, weights
from widekernel.cli.main import main
from widekernel.training.train import train

CONFIG, LAST, BEST, METRICS = "config.yaml", "checkpoints/last.ckpt", "checkpoints/best.ckpt", "metrics.json"
MAIN_FILES = (CONFIG, LAST, BEST, METRICS)
OTHER_FILES = (
    "classes.json",
    "confusion.png",
    "predictions.csv",
    "curves.png",
    "run.log",
    ".lock",
    "logs/version_0/metrics.csv",
)
ADVICE = ("restore", "choose another", "move it away", "start a new run", "repeat the settings", "give at least")


@pytest.fixture(scope="module")
def settings(quick):
    return [*quick, "data.num_workers=0", "trainer.max_epochs=2", "optimizer.ema_decay=0.9"]


@pytest.fixture(scope="module")
def runs(settings, tmp_path_factory):
    runs = tmp_path_factory.mktemp("runs")
    train([*settings, "trainer.max_steps=3", f"output_dir={runs / 'halfway'}"])
    train([*settings, f"output_dir={runs / 'whole'}"])
    train([*settings, "model=slak", "trainer.max_steps=1", f"output_dir={runs / 'other'}"])
    return runs


@pytest.fixture
def resume(settings, capsys):
    """Returns the line of a refusal, or None."""

    def run(*arguments):
        before = contents()
        capsys.readouterr()
        if main(["train", *settings, "output_dir=run", "resume=true", *arguments]) == 0:
            return None
        (line,) = capsys.readouterr().err.splitlines()
        assert any(advice in line for advice in ADVICE), line
        assert contents() == before
        return line

    return run


def contents():
    return {path: path.is_file() and path.read_bytes() for path in Path("run").rglob("*")}


@pytest.mark.parametrize(
    "present",
    [files for count in range(5) for files in itertools.combinations(MAIN_FILES, count)],
    ids=lambda files: "+".join(Path(file).stem for file in files) or "none",
)
def test_any_choice_of_files(runs, resume, present):
    draw = random.Random(str(present))
    present = {*present, *(file for file in OTHER_FILES if draw.random() < 0.3)}
    shutil.copytree(runs / "halfway", "run")
    for file in {*MAIN_FILES, *OTHER_FILES} - present:
        Path("run", file).unlink()
    results = {LAST, BEST, METRICS, "classes.json", "confusion.png", "predictions.csv"}
    nothing_to_lose = not present & results and (CONFIG in present or "curves.png" not in present)
    goes_on = nothing_to_lose or present >= {CONFIG, LAST}
    assert (resume() is None) == goes_on
    if goes_on:
        for name in ("last", "best"):
            torch.testing.assert_close(weights("run", name), weights(runs / "whole", name), rtol=0, atol=0)


@pytest.mark.parametrize("file", [CONFIG, LAST, BEST])
@pytest.mark.parametrize("fault", ["empty", "zeroed", "foreign", "of another run"])
def test_a_spoilt_file_is_refused_by_name(runs, resume, file, fault):
    shutil.copytree(runs / "halfway", "run")
    path = Path("run", file)
    content, third = path.read_bytes(), path.stat().st_size // 3
    spoilt = {"empty": b"", "zeroed": content[:third] + bytes(third) + content[2 * third :], "foreign": b"port: 80\n"}
    path.write_bytes(spoilt.get(fault, (runs / "other" / file).read_bytes()))
    assert file in resume()


def test_weights_in_the_place_of_the_last_checkpoint_are_refused(runs, resume):
    shutil.copytree(runs / "halfway", "run")
    shutil.copy(f"run/{BEST}", f"run/{LAST}")
    assert "only weights" in resume()


@pytest.mark.parametrize("file", [CONFIG, "classes.json"])
@pytest.mark.parametrize("content", ['{"port": 80}', '["cat"]', "[unclosed"])
@pytest.mark.parametrize("flag", ["resume=true", "resume=false"])
def test_a_users_own_file_is_kept(resume, file, content, flag):
    Path("run").mkdir()
    Path("run", file).write_text(content)
    assert resume(flag)


def test_a_refusal_for_the_data_or_the_length_changes_nothing(runs, resume, write_data):
    shutil.copytree(runs / "whole", "run")
    assert "2 epochs have begun" in resume("trainer.max_epochs=1")
    assert "3 batches an epoch, the data now 5" in resume(f"data.root={write_data(Path('more'), train=40)}")


def test_a_finished_run_gets_a_missing_best_checkpoint_back(runs, resume):
    shutil.copytree(runs / "whole", "run")
    Path("run", BEST).unlink()
    assert resume() is None
    torch.testing.assert_close(weights("run", "best"), saved("run")["state_dict_ema"], rtol=0, atol=0)
    assert json.loads(Path("run", METRICS).read_text())["step"] == 6


def test_a_log_that_cannot_grow_is_one_warning(runs, settings, capsys):
    shutil.copytree(runs / "halfway", "run")
    Path("run/run.log").write_bytes(bytes(room := 4_000_000))
    with room_for(room):
        assert main(["train", *settings, "output_dir=run", "resume=true"]) == 0
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("warning: cannot write") and "run.log" in line
