import errno
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import timm
import torch
import yaml
from training_runs import QUIET, logged, saved, weights
from widekernel import models
from widekernel.training.evaluate import evaluate
from widekernel.training.tasks.classification import Classification
from widekernel.training.train import train

REPOSITORY = Path(__file__).parents[2]


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.fixture
def after_step(monkeypatch):
    """Passes the loss of one training step through `fault`, once."""

    def plant(step, fault):
        compute_loss, pending = Classification.compute_loss, [fault]

        def faulty(task, batch):
            loss = compute_loss(task, batch)
            return pending.pop()(loss) if pending and task.global_step == step else loss

        monkeypatch.setattr(Classification, "compute_loss", faulty)

    return plant


def test_the_scripts_learn_the_bundled_sample_and_agree(tmp_path):
    def run(script, *arguments):
        result = subprocess.run([sys.executable, REPOSITORY / script, *arguments], capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        assert "deprecat" not in result.stderr.lower()
        return result.stdout

    output = run("train.py", "model=replknet", "trainer.max_epochs=2", "data.image_size=32")
    (folder,) = (tmp_path / "outputs").iterdir()
    metrics = json.loads((folder / "metrics.json").read_text())
    assert metrics["top1"] > 0.6 and metrics["samples"] == 1000 and metrics["samples_per_second"] > 0
    assert metrics["backends"] and set(metrics["backends"]) <= {"custom", "cudnn", "torch"}
    assert "Epoch 0" in output
    assert f"backends: {', '.join(metrics['backends'])}" in (folder / "run.log").read_text()

    alone = (folder / "checkpoints" / "best.ckpt").rename(tmp_path / "alone.ckpt")
    run("eval.py", f"checkpoint={alone}", "output_dir=scored")
    assert json.loads(Path("scored/metrics.json").read_text())["top1"] == metrics["top1"]


def test_a_checkpoint_is_plain_data_that_timm_loads_too(quick):
    train([*quick, "output_dir=run"])
    for name in ("best", "last"):
        description = torch.load(f"run/checkpoints/{name}.ckpt", weights_only=True)["widekernel"]
        assert json.loads(json.dumps(description)) == description
        assert description["class_names"][9] == "Ankle boot"
        assert description["preprocessing"]["input_size"] == [3, 32, 32]
    timm.create_model("replknet_nano", checkpoint_path="run/checkpoints/best.ckpt", **description["model_arguments"])
    assert yaml.safe_load(Path("run/config.yaml").read_text())["data"]["batch_size"] == 8


def test_best_is_the_best_epoch_even_across_a_move_and_a_resume(quick, refusal, monkeypatch):
    score, real, planted = Classification.on_validation_epoch_end, {}, {3: 0.2, 6: 0.9, 9: 0.5, 12: 0.6}

    def plant(task):
        score(task)
        if task.trainer.state.fn == "fit":
            real[task.global_step], task.scores["top1"] = task.scores["top1"], planted[task.global_step]

    monkeypatch.setattr(Classification, "on_validation_epoch_end", plant)
    train([*quick, "output_dir=run", "trainer.max_epochs=3"])
    Path("run").rename("moved")
    content = saved("moved")
    del content["position"]  # older checkpoints have none
    torch.save(content, "moved/checkpoints/last.ckpt")
    metrics = train([*quick, "output_dir=moved", "trainer.max_epochs=4", "resume=true"])
    assert metrics["step"] == torch.load("moved/checkpoints/best.ckpt", weights_only=True)["global_step"] == 6
    assert metrics["top1"] == real[6]
    assert logged("moved", "train/lr")[-1] > 0, "the added epoch trained on the old, finished schedule"
    assert "max_epochs=2" in refusal("train", *quick, "output_dir=moved", "trainer.max_epochs=2", "resume=true")


def test_the_seed_decides_the_run(quick):
    for run, seed in (("a", 1), ("b", 1), ("c", 2)):
        train([*quick, f"output_dir={run}", f"seed={seed}"])
    assert logged("a", "train/loss") == logged("b", "train/loss") != logged("c", "train/loss")


def test_the_rate_warms_up_then_falls(quick):
    train([*quick, "output_dir=run", "data.batch_size=2", "optimizer.warmup_fraction=0.25", "optimizer.lr=0.004"])
    rates = logged("run", "train/lr")
    assert rates[:4] == pytest.approx([0.001, 0.002, 0.003, 0.004])
    assert rates[3:] == sorted(rates[3:], reverse=True) and 0 < rates[-1] < 0.0002


def test_backends_give_the_same_losses_and_are_reported(device):
    """The default recipe on the bundled sample. PyTorch's large kernels are slow on a CPU, so that run is smaller."""
    on_cpu = ["data.image_size=32", "+trainer.limit_val_batches=1"]
    other, steps, smaller = ("cudnn", 20, []) if device == "cuda" else ("torch", 5, on_cpu)
    settings = ["model=replknet", f"trainer.accelerator={device}", f"trainer.max_steps={steps}", *smaller]
    settings += ["trainer.log_every_n_steps=1", "trainer.enable_progress_bar=false"]
    for backend in ("custom", other):
        metrics = train([*settings, f"output_dir={backend}", f"backend={backend}"])
        assert metrics["backends"] == [backend]
    assert len(logged("custom", "train/loss")) == steps
    assert logged("custom", "train/loss") == pytest.approx(logged(other, "train/loss"), rel=0.02)


@pytest.mark.parametrize("epochs", [5, -1])
def test_max_steps_within_an_epoch_still_scores_and_saves(quick, epochs):
    metrics = train([*quick, "output_dir=run", f"trainer.max_epochs={epochs}", "trainer.max_steps=4"])
    assert len(logged("run", "train/loss")) == 4 and len(logged("run", "val/top1")) == 2
    assert torch.load("run/checkpoints/last.ckpt", weights_only=True)["global_step"] == 4
    assert metrics["samples"] == 11
    for _ in range(2):  # the second time, nothing is left to do
        train([*quick, "output_dir=run", f"trainer.max_epochs={epochs}", "trainer.max_steps=8", "resume=true"])
        assert len(logged("run", "train/loss")) == 8


@pytest.mark.parametrize(("images", "steps"), [(1, 1), (5, 1), (9, 1), (10, 2)])
def test_tiny_data_and_a_last_batch_of_one_train(quick, write_data, tmp_path, images, steps):
    root = write_data(tmp_path / "data", train=images, validation=9)
    metrics = train([*quick, f"data.root={root}", "output_dir=run"])
    assert (metrics["step"], metrics["samples"]) == (steps, 9)
    assert logged("run", "train/lr")[0] > 0


def test_a_batch_size_that_batchnorm_cannot_take_is_named(quick, refusal):
    assert "data.batch_size=1" in refusal("train", *quick, "data.batch_size=1")


@pytest.mark.parametrize(
    "model", ["model.name=vit_tiny_patch16_224 +model.arguments={depth:1,img_size:32}", "model.name=test_convnext"]
)
def test_an_image_size_that_the_model_cannot_take_is_named(refusal, model):
    assert "data.image_size=8" in refusal("train", *model.split(), "data.image_size=8", "trainer.max_steps=1", *QUIET)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_run_stopped_mid_epoch_resumes_to_the_same_weights(quick, after_step, refusal, workers):
    settings = [*quick, "trainer.max_epochs=3", "+model.arguments.drop_path_rate=0.3", f"data.num_workers={workers}"]
    unbroken = train([*settings, "output_dir=unbroken"])
    after_step(4, lambda loss: os.kill(os.getpid(), signal.SIGTERM) or loss)
    assert "resume=true" in refusal("train", *settings, "output_dir=broken", "resume=true")
    assert not Path("broken/metrics.json").exists() and saved("broken")["global_step"] == 5
    for _ in range(2):  # the second time, nothing is left to do
        assert train([*settings, "output_dir=broken", "resume=true"])["top1"] == unbroken["top1"]
        torch.testing.assert_close(weights("broken"), weights("unbroken"), rtol=0, atol=0)


def test_a_run_folder_of_the_first_release_resumes(quick):
    """It has fewer keys in its config, and no position in its checkpoint."""
    settings = [*quick, "trainer.max_epochs=2"]
    train([*settings, "output_dir=unbroken"])
    train([*settings, "trainer.max_steps=3", "output_dir=run"])
    content, config = saved("run"), yaml.safe_load(Path("run/config.yaml").read_text())
    del content["position"], content["unreadable"], config["task"], config["logger"], config["augmentation"]
    del config["trainer"]["devices"], config["model"]["kernel_size"], config["optimizer"]["ema_decay"]
    torch.save(content, "run/checkpoints/last.ckpt")
    Path("run/config.yaml").write_text(yaml.safe_dump(config))
    train([*settings, "output_dir=run", "resume=true"])
    torch.testing.assert_close(weights("run"), weights("unbroken"), rtol=0, atol=0)


def test_a_run_is_never_overwritten(quick, refusal):
    train([*quick, "output_dir=run"])
    before = files("run")
    assert "already holds a run" in refusal("train", *quick, "output_dir=run")
    assert "already holds a run" in refusal("eval", "checkpoint=run/checkpoints/best.ckpt", "output_dir=run")
    assert "data.image_size=32" in refusal("train", *quick, "output_dir=run", "resume=true", "data.image_size=64")
    assert files("run") == before
    Path("run/checkpoints/last.ckpt").unlink()
    assert "last.ckpt" in refusal("train", *quick, "output_dir=run", "resume=true")


def test_a_run_that_is_still_going_cannot_be_resumed(quick, after_step, refusal):
    settings = [*quick, "output_dir=run", "resume=true"]
    Path("run").mkdir()
    hold = "import os; file = open('run/.lock', 'a'); os.lockf(file.fileno(), os.F_TLOCK, 0)"
    command = [sys.executable, "-S", "-c", f"{hold}; print(flush=True); os.read(0, 1)"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        assert "in use by a run that is still going" in refusal("train", *settings)
        assert os.listdir("run") == [".lock"]

    def try_the_lock(loss):
        statuses.append(subprocess.run([*command[:3], hold], stderr=subprocess.DEVNULL).returncode)
        return loss

    statuses = []
    after_step(1, try_the_lock)
    train(settings)
    try_the_lock(None)
    assert statuses == [1, 0]


def test_a_nan_loss_stops_the_run_and_keeps_the_checkpoint(quick, after_step, refusal):
    after_step(4, lambda loss: loss * float("nan"))
    settings = [*quick, "output_dir=run", "trainer.max_epochs=2", "trainer.log_every_n_steps=100"]
    assert "loss is nan at step 5" in refusal("train", *settings)
    assert all(tensor.isfinite().all() for tensor in weights("run").values())
    assert not Path("run/metrics.json").exists()


@pytest.mark.parametrize("step", [4, 5], ids=["saved_by_the_clock", "last_of_the_epoch"])
def test_weights_ruined_by_an_update_are_not_saved(quick, after_step, refusal, step):
    after_step(step, lambda loss: loss + (loss - loss.detach()).sqrt())  # finite, with an infinite gradient
    assert "NaN" in refusal("train", *quick, "output_dir=run", "trainer.max_epochs=2", "trainer.save_every_n_minutes=0")
    assert all(tensor.isfinite().all() for tensor in weights("run").values())


def test_a_full_disk_stops_the_run_and_keeps_the_checkpoint(quick, refusal, monkeypatch):
    train([*quick, "output_dir=run"])
    before = files("run/checkpoints")

    def save_half(content, file):
        file.write(b"half a checkpoint")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(torch, "save", save_half)
    message = refusal("train", *quick, "output_dir=run", "trainer.max_epochs=2", "resume=true")
    assert ".ckpt: No space left" in message
    assert files("run/checkpoints") == before


def test_awkward_paths(quick, write_data, tmp_path):
    awkward = tmp_path / "my données [v=2], (b) ${x} it's"
    train([*quick, f"data.root={write_data(awkward / 'data')}", f"output_dir={awkward / 'run'}"])
    best = awkward / "run" / "checkpoints" / "best.ckpt"
    assert evaluate([f"checkpoint={best}", *QUIET])["samples"] == 11
    train([*quick, f'model.checkpoint="{best}"', "output_dir=2024"])
    assert Path("2024/metrics.json").exists()


def test_starting_from_other_weights_is_reported_in_the_log(quick):
    source = models.create_model("replknet_nano", widths=(8, 8, 8, 8), depths=(1, 0, 0, 1))
    source.reparameterize()
    torch.save({"model": source.state_dict()}, "official.pth")
    settings = ["model.checkpoint=official.pth", "+model.arguments.in_chans=1", "optimizer.lr=1e-9", "output_dir=run"]
    metrics = train([*quick, *settings])
    log = Path("run/run.log").read_text()
    assert "from 1000 classes to 10" in log and "from 3 input channels to 1" in log
    key = "stages.0.blocks.0.large_kernel.lkb_reparam.weight"
    torch.testing.assert_close(weights("run")[key], source.state_dict()[key])
    assert evaluate(["checkpoint=run/checkpoints/best.ckpt", *QUIET])["top1"] == metrics["top1"]


def test_another_variant_trains(quick):
    narrow = "+model.arguments={widths:[8,8,8,8]}"  # in place of the quick run's, which also sets the depths
    train([*quick, narrow, "model.name=replknet_31b", "trainer.max_steps=1", "output_dir=run"])
    assert len(models.load_model("run/checkpoints/best.ckpt").stages[2].blocks) == 36


def test_eval_takes_other_data_and_writes_nothing_unasked(quick, write_data, tmp_path, refusal):
    train([*quick, "output_dir=run"])
    root = write_data(tmp_path / "other", validation=17)
    before = files(tmp_path)
    settings = ["checkpoint=run/checkpoints/best.ckpt", "data=fashion_mnist", f"data.root={root}", "backend=torch"]
    metrics = evaluate([*settings, *QUIET])
    assert (metrics["samples"], metrics["backends"]) == (17, ["torch"])
    assert files(tmp_path) == before

    content = torch.load("run/checkpoints/best.ckpt", weights_only=True)
    content["widekernel"]["class_names"].reverse()
    torch.save(content, "reversed.ckpt")
    assert "has the classes" in refusal("eval", "checkpoint=reversed.ckpt", "output_dir=scored")
    assert "abacus" in refusal("eval", *settings, "trainer.accelerator=abacus", "output_dir=scored")
    assert not Path("scored").exists()
