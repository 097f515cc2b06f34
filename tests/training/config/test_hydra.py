"""The user's own config folder, Hydra's flags, and its plugins."""

import csv
import json
import os
from pathlib import Path

import pytest
import yaml
from widekernel.cli.main import main
from widekernel.training.train import train


@pytest.fixture
def printed(capsys):
    def run(*arguments):
        assert main(list(arguments)) == 0
        return yaml.safe_load(capsys.readouterr().out)

    return run


@pytest.fixture(autouse=True)
def mine(write):
    write("my conf, é/paths/disk.yaml", "pets: pets/${hydra:runtime.choices.model}")
    write("my conf, é/data/pets.yaml", "\ufeffdefaults: [folder, _self_]\r\nroot: ${paths.pets}\r\n")
    write(
        "my conf, é/experiment/mine.yaml",
        """\
        # @package _global_
        defaults:
          - /paths: disk
          - override /model: slak
          - override /data: pets
          - override /callbacks: early_stopping
        tags: [first]
        trainer: {min_epochs: 2}
        callbacks: {early_stopping: {patience: 7}}
        """,
    )


def test_own_groups_and_experiments_compose_and_print(printed):
    config = printed("train", "--config-dir", "my conf, é", "experiment=mine", "seed=3", "--cfg", "job")
    assert (config["model"]["name"], config["seed"], config["tags"]) == ("slak_nano", 3, ["first"])
    assert config["data"]["root"] == os.path.abspath("pets/slak") and config["trainer"]["min_epochs"] == 2
    assert config["callbacks"]["early_stopping"]["patience"] == 7
    flags = ["-cd", "my conf, é", "experiment=mine", "~callbacks.early_stopping", "--resolve"]
    assert printed("train", *flags, "-c", "job", "-p", "callbacks") == {}
    assert printed("train", "hydra/launcher=joblib", "--cfg", "hydra")["hydra"]["launcher"]["n_jobs"] == -1
    assert printed("eval", "model.name=x3d_s", "model.pretrained=true", "--cfg=job")["task"] == "video_classification"
    assert os.listdir() == ["my conf, é"]


def test_a_model_file_of_ours_leaves_a_users_file_its_values(write, printed):
    write("conf/data/small.yaml", "defaults: [folder, _self_]\nimage_size: 40\ncrop_pct: 0.5")
    data = printed("train", "-cd", "conf", "model=timm", "data=small", "data.crop_pct=null", "-c", "job", "-p", "data")
    assert (data["image_size"], data["crop_pct"]) == (40, None)


def test_paths_reach_interpolations_as_typed(printed):
    config = printed("train", "logger=wandb", "output_dir=a ${b}", "+note=${output_dir}/c", "--cfg", "job")
    assert config["logger"]["wandb"]["save_dir"] == config["output_dir"] == os.path.abspath("a ${b}")
    assert config["note"] == os.path.abspath("a ${b}/c")


@pytest.mark.parametrize(
    ("text", "arguments", "named"),
    [
        ("optimiser: {lr: 1}", "experiment=other", "'optimiser'; did you mean optimizer"),
        ("data: {batchsize: 1}", "experiment=other", "'data.batchsize'; did you mean data.batch_size"),
        ("trainer: {max_epoch: 1}", "experiment=other", "did you mean trainer.max_epochs"),
        ("note: ???", "experiment=other", "note has no value"),
        ("seed: [", "experiment=other", "other.yaml"),
        ("logger: wandb", "experiment=other", "logger must hold keys"),
        ("", "experiment=finetune", "finetune.yaml would be ignored"),
        ("", "paths=disk", "+paths=disk"),
        ("", "experiment=mien", "mine"),
        ("", "--config-dir absent", "absent is not a folder"),
        ("", "--config-name other", "unknown flag --config-name"),
        ("", "--cfg everything", "--cfg"),
        ("", "trainer.fast_dev_run=true", "+trainer.fast_dev_run"),
        ("", "hydra/launcher=joblib", "without --multirun"),
        ("", "-m hydra/launcher=slurm", "unknown hydra/launcher 'slurm'"),
        ("", "-m optimizer.lr=interval(0.1,1)", "sweeper plugin"),
    ],
)
def test_a_mistake_is_one_line(write, refusal, text, arguments, named):
    for name in ("other", "finetune"):
        write(f"my conf, é/experiment/{name}.yaml", f"# @package _global_\n{text}")
    assert named in refusal("train", "--config-dir", "my conf, é", *arguments.split())
    assert os.listdir() == ["my conf, é"]


def rows(folder):
    return list(csv.DictReader(Path(folder, "sweep.csv").read_text().splitlines()))


def test_the_joblib_launcher_gives_the_jobs_of_plain_runs(quick):
    settings = [*quick, "data.num_workers=1", "backend=torch"]
    plugin = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2", "hydra.launcher.batch_size=2"]
    assert main(["train", "-m", *settings, *plugin, "seed=3,4", "output_dir=a, b"]) == 0
    assert [(row["job"], row["seed"]) for row in rows("a, b")] == [("0", "3"), ("1", "4")]
    plain = train([*settings, "seed=4", "output_dir=plain"])
    assert json.loads(Path("a, b/1/metrics.json").read_text())["loss"] == pytest.approx(plain["loss"], rel=1e-4)
    assert sorted(os.listdir()) == ["a, b", "my conf, é", "plain"]


def test_a_file_can_ask_for_a_sweep_and_give_its_values(quick, write, capsys):
    search = "hydra: {mode: MULTIRUN, sweeper: {params: {optimizer.lr: '0.1,0.2'}}}"
    write("conf/search/rates.yaml", f"# @package _global_\nmonitor: val/loss\n{search}")
    assert main(["train", *quick, "--config-dir=conf", "+search=rates", "trainer.max_steps=1", "output_dir=sweep"]) == 0
    assert capsys.readouterr().out.count("training replknet_nano") == 2
    assert [float(row["optimizer.lr"]) for row in rows("sweep")] == [0.1, 0.2]
    assert float(rows("sweep")[1]["loss"]) == json.loads(Path("sweep/1/metrics.json").read_text())["loss"]


def test_a_model_file_may_hold_only_a_name(write, capsys):
    write("conf/model/small.yaml", "name: test_resnet")
    assert main(["train", "--config-dir", "conf", "model=small", "--cfg", "job", "-p", "task"]) == 0
    assert capsys.readouterr().out.strip() == "classification"


@pytest.mark.parametrize("line", ["data: folder", "model: timm", "task: [a]"])
def test_a_group_named_outside_the_defaults_is_explained(write, refusal, line):
    write("conf/experiment/mine.yaml", f"# @package _global_\n{line}")
    assert line.partition(":")[0] in refusal("train", "--config-dir", "conf", "experiment=mine")


@pytest.mark.parametrize(
    ("text", "said"), [("seed: 1", "# @package _global_"), ("# @package _global_\ncallbacks: [a]", "Cannot merge")]
)
def test_a_mistake_in_an_experiment_is_named(write, refusal, text, said):
    write("conf/experiment/mine.yaml", text)
    assert said in refusal("train", "--config-dir", "conf", "experiment=mine")
