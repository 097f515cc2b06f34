"""From encoded videos through training and evaluation to predictions and exported files."""

import json
import shutil

import av
import numpy as np
import pytest
import torch
from PIL import Image
from training_runs import QUIET, saved, weights
from video_fixtures import make_video, pan, sound
from widekernel import models
from widekernel.cli.main import main
from widekernel.training.config.overrides import split_overrides
from widekernel.training.engine.optimization import create_schedule
from widekernel.training.evaluate import evaluate
from widekernel.training.train import configure_training, train

TINY = [
    "+model.arguments.widths=[8,16]",
    "+model.arguments.depths=[1,1]",
    "data.frames=4",
    "data.image_size=16",
    *QUIET,
]
# Suffix, frames, width, height and the encoder's settings.
KINDS = [
    (".mp4", 20, 64, 48, {}),
    (".MKV", 9, 48, 80, {"times": [0, 30, 70, 100, 130, 200, 230, 270, 300]}),
    (".webm", 12, 50, 34, {"codec": "libvpx-vp9"}),
    (".avi", 5, 32, 32, {"codec": "mpeg4", "rate": 25}),
    (".mov", 14, 96, 40, {"rotation": 90}),
    ("", 10, 37, 29, {}),
]


def footage(label, count, width, height, seed):
    """Either class has the other's frames, in reverse."""
    frames = [
        (frame * gain).astype(np.uint8)
        for frame, gain in zip(pan(count, 1, width, height, seed), np.geomspace(0.25, 1, count), strict=True)
    ]
    return frames if label == "fades in" else frames[::-1]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Twelve readable videos in each split, and three bad files."""
    root = tmp_path_factory.mktemp("videos")
    for offset, split in enumerate(("train", "val")):
        for label in ("fades in", "fades out"):
            (folder := root / split / label).mkdir(parents=True)
            (folder / "._0.mp4").write_bytes(b"not data")
            for index, (suffix, *shape, settings) in enumerate(KINDS):
                frames, path = footage(label, *shape, seed=10 * offset + index), folder / f"{index}{suffix}"
                if suffix:
                    make_video(path, frames, **settings)
                    continue
                path.mkdir()
                for number, frame in enumerate(frames, 1):
                    Image.fromarray(frame).save(path / f"{number}.jpg")
    (root / "train/fades in/empty.mp4").touch()
    (root / "val/fades in/cut.mp4").write_bytes((root / "val/fades in/0.mp4").read_bytes()[:900])
    with av.open(str(root / "val/fades out/sound.mp4"), "w") as container:
        container.mux(sound()(container))
    return root


@pytest.fixture(scope="module")
def settings(root):
    data = ["data=folder", f"data.root={root}", "data.num_workers=0", "data.batch_size=6", "data.clips=2"]
    return ["model=x3d", *TINY, *data]


@pytest.fixture(scope="module")
def run(settings, tmp_path_factory):
    run = tmp_path_factory.mktemp("video") / "run"
    schedule = ["trainer.max_epochs=20", "trainer.check_val_every_n_epoch=20", "optimizer.lr=0.01"]
    train([*settings, *schedule, f"output_dir={run}"])
    return run


@pytest.fixture
def best(run):
    return str(run / "checkpoints/best.ckpt")


def predictions(capsys, *arguments):
    capsys.readouterr()
    assert main(["predict", *map(str, arguments), "--format", "json", "--device", "cpu"]) == 0
    return json.loads(capsys.readouterr().out)


def test_training_evaluation_and_prediction_agree(run, best, root, capsys):
    trained = json.loads((run / "metrics.json").read_text())
    assert (trained["samples"], trained["unreadable"]) == (12, 3) and trained["top1"] >= 10 / 12
    log = next(run.glob("*.log")).read_text()
    assert all(name in log for name in ("empty.mp4", "cut.mp4", "sound.mp4 holds no video"))

    scored = evaluate([f"checkpoint={best}", *QUIET, "data.num_workers=2"])
    assert (scored["samples"], scored["top1"]) == (12, trained["top1"])

    entries = predictions(capsys, best, root / "val")
    right = [entry["predictions"][0]["class"] in entry["file"] for entry in entries if "error" not in entry]
    assert (len(entries), len(right), np.mean(right)) == (14, 12, trained["top1"])


def test_each_video_counts_once_whatever_the_views_and_ranks(best):
    arguments = [f"checkpoint={best}", *QUIET, "data.num_workers=0", "data.clips=10", "data.crops=3"]
    one, two = evaluate(arguments), evaluate([*arguments, "trainer.devices=2"])
    assert (one["samples"], one["top1"], one["unreadable"]) == (12, two["top1"], 2) and two["samples"] == 12


def test_exported_files_give_the_checkpoints_outputs(best, root, capsys):
    onnxruntime = pytest.importorskip("onnxruntime")
    for name in ("model.safetensors", "model.onnx"):
        assert main(["export", best, "-o", name]) == 0
    ((want,), (got,)) = (predictions(capsys, file, root / "val/fades in/5") for file in (best, "model.safetensors"))
    assert got["predictions"][0] == pytest.approx(want["predictions"][0], abs=1e-4)

    session, clips = onnxruntime.InferenceSession("model.onnx"), torch.randn(3, 3, 4, 16, 16)
    # At another size the head's window would cover another fraction of the map.
    assert session.get_inputs()[0].shape == ["batch", 3, 4, 16, 16]
    (logits,) = session.run(None, {"images": clips.numpy()})
    torch.testing.assert_close(torch.from_numpy(logits), models.load_model(best)(clips), rtol=1e-4, atol=1e-4)


def test_a_resumed_run_is_the_unbroken_one(settings):
    common = [*settings, "trainer.max_epochs=2", "augmentation=mixing", "data.flip_probability=0.5", "data.crops=1"]
    train([*common, "output_dir=whole"])
    train([*common, "output_dir=broken", "trainer.max_steps=3"])
    train([*common, "output_dir=broken", "resume=true"])
    torch.testing.assert_close(weights("broken"), weights("whole"), rtol=0, atol=0)


def test_fine_tuning_on_other_classes_with_no_split(best, root, tmp_path, capsys):
    for label in ("moves left", "SwipeRight", "Upright"):
        shutil.copytree(root / "train/fades out", tmp_path / "data" / label)
    data = ["data=folder", f"data.root={tmp_path / 'data'}", "data.num_workers=0", *QUIET]
    tuning = [
        f"model.checkpoint={best}",
        "model.freeze_backbone=true",
        "trainer.max_steps=1",
        "data.flip_probability=1",
    ]
    train(["model=x3d", *data, *tuning, "output_dir=tuned"])
    assert "as in moves left, SwipeRight; consider data.flip_probability=0" in capsys.readouterr().out
    before, after = torch.load(best)["state_dict"], weights("tuned")
    assert [key for key in before if not torch.equal(before[key], after[key])] == [
        "blocks.5.proj.weight",
        "blocks.5.proj.bias",
    ]
    assert saved("tuned")["widekernel"]["preprocessing"]["input_size"] == [3, 4, 16, 16]
    assert evaluate(["checkpoint=tuned/checkpoints/best.ckpt", *data])["samples"] == 3


def test_official_files_are_scored_and_predict(root, tmp_path, capsys):
    torch.save({"model_state": models.create_model("x3d_nano").state_dict()}, "official.pyth")
    video = root / "val/fades in/0.mp4"
    (tmp_path / "val.txt").write_text(f"{video} 399\n")
    data = ["data=kinetics", "data.root=val.txt", "data.num_workers=0", "data.image_size=16"]
    assert evaluate(["checkpoint=official.pyth", "model.name=x3d_nano", *data, *QUIET])["samples"] == 1
    (entry,) = predictions(capsys, "official.pyth", video, "--model", "x3d_nano", "--clips", 1, "--top", 400)
    assert sum(item["probability"] for item in entry["predictions"]) == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("family", ["x3d", "csn", "replknet3d"])
def test_each_family_trains_on_generated_clips(family, device, monkeypatch):
    monkeypatch.setattr("widekernel.training.data.video.generated_clips.VALIDATION_CLIPS", 4)
    layout = f"trainer.channels_last={family != 'x3d'}"
    short = ["trainer.max_steps=2", "data.batch_size=4", "trainer.enable_progress_bar=false", "backend=custom"]
    metrics = train([f"model={family}", *short, layout, f"trainer.accelerator={device}", "trainer.deterministic=true"])
    assert (metrics["samples"], metrics["backends"]) == (4, ["custom"])


def test_the_kinetics_recipe_composes():
    config = configure_training(split_overrides(["experiment=x3d_kinetics"]))
    assert (config.task, config.model.name, config.data.clips, config.data.crops) == (
        "video_classification",
        "x3d_m",
        10,
        3,
    )


def test_the_kinetics_recipe_is_the_authors_and_runs():
    config = configure_training(split_overrides(["experiment=x3d_kinetics"]))
    assert not config.trainer.sync_batchnorm and config.callbacks["precise_bn"]["batches"] == 200
    assert (config.data.min_crop_area, config.data.max_crop_area) == (0.49, 0.77)
    assert (config.trainer.devices * config.data.batch_size, config.trainer.max_epochs) == (128, 300)
    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)], config.optimizer.lr)
    schedule = create_schedule(optimizer, config.optimizer, 300)
    for epoch, rate in {0: 0.01, 7: 0.028, 35: 0.1}.items():
        schedule.step_update(epoch)
        assert optimizer.param_groups[0]["lr"] == pytest.approx(rate)
    fresh = models.create_model("x3d_nano", **config.model.arguments).state_dict()
    assert {key.partition("branch2.")[2] for key, each in fresh.items() if "weight" in key and not each.any()} == {
        "norm_c.weight"
    }

    short = ["data=generated_clips", "trainer.devices=1", "trainer.max_epochs=1", "+trainer.limit_train_batches=2"]
    train(["experiment=x3d_kinetics", *short, *TINY, "+trainer.limit_val_batches=1", "output_dir=run"])
    assert weights("run", "best")["blocks.0.norm.running_var"].max() < 0.5  # two running updates leave 0.81 of 1


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("model=x3d data.flip_probability=0.5", "data.flip_probability must be 0"),
        ("model=x3d augmentation.flip_probability=0.5", "augmentation.flip_probability must be 0"),
        ("model=x3d model.name=resnet18", "resnet18 is not a video model"),
        ("model=timm model.name=x3d_s", "x3d_s takes clips"),
        ("model=x3d data=fashion_sample", "not for the task video_classification"),
        ("model=x3d data.root=videos", "data=video_folder"),
        ("model=x3d data.frames=2", "4 or more"),
        ("model=x3d data.max_crop_area=0.4", "data.max_crop_area"),
        ("model=x3d data.clips=0", "data.clips"),
        ("model=x3d data.frames=100000", "data.frames"),
    ],
)
def test_settings_that_cannot_work_are_refused(refusal, arguments, named):
    assert named in refusal("train", *arguments.split(), *QUIET)
