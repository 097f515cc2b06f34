"""From a folder of images and a timm file to a model that ships."""

import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from PIL import Image
from training_runs import QUIET, assert_same_run, saved, train_until_step
from widekernel import models
from widekernel.cli.main import main
from widekernel.training.evaluate import evaluate

ROOT = "my données [v=2]"
COLOURS = {"1": (220, 30, 30), "10": (30, 30, 220), "=rosé": (30, 220, 30)}
FORMATS = [("JPG", "RGB"), ("png", "RGBA"), ("webp", "RGB"), ("jpeg", "CMYK"), ("png", "P")]


def paint(folder, colour, count):
    folder.mkdir(parents=True)
    generator = np.random.default_rng([*colour, count])
    for number in range(count):
        noise = generator.integers(-30, 30, (40 + 3 * number, 70 - 2 * number, 3))
        suffix, mode = FORMATS[number % len(FORMATS)]
        Image.fromarray((noise + colour).astype(np.uint8)).convert(mode).save(folder / f"image {number}.{suffix}")


def test_a_messy_folder_is_fine_tuned_killed_resumed_scored_predicted_and_exported(killed, capsys):
    for name, colour in COLOURS.items():
        paint(Path(ROOT, "train", name), colour, 7)
        if name != "10":
            paint(Path(ROOT, "valid", name), colour, 5)
    Path(ROOT, "train/empty class").mkdir()
    for junk in ("train/.DS_Store", "train/1/._image 0.JPG", "valid/1/Thumbs.db"):
        Path(ROOT, junk).write_bytes(b"junk")
    Path(ROOT, "train/10/empty.jpg").touch()
    for split in ("train", "valid"):
        Path(ROOT, split, "1/cut.jpg").write_bytes(Path(ROOT, split, "1/image 0.JPG").read_bytes()[:900])
    torch.manual_seed(0)
    safetensors.torch.save_file(timm.create_model("test_convnext").state_dict(), "start.safetensors")

    settings = ["experiment=finetune", "model.name=test_convnext", "model.checkpoint=start.safetensors", *QUIET]
    settings += [f"data.root={ROOT}", "data.image_size=32", "data.batch_size=5", "data.num_workers=0", "resume=true"]
    settings += ["model.kernel_size=9", "optimizer.lr=0.01", "trainer.max_epochs=3"]
    settings += ["trainer.log_every_n_steps=1", "trainer.save_every_n_minutes=0"]
    killed(train_until_step, [*settings, "output_dir=run"], 7)
    assert saved("run")["position"] == {"epoch": 1, "batch": 2, "of": 5}
    for run in ("run", "unbroken"):
        assert main(["train", *settings, f"output_dir={run}"]) == 0
    assert_same_run("run", "unbroken")
    metrics = json.loads(Path("run/metrics.json").read_text())
    assert (metrics["top1"], metrics["top5"], metrics["samples"], metrics["unreadable"]) == (1, 1, 10, 3)
    assert all(name in Path("run/run.log").read_text() for name in ("empty.jpg", "train/1/cut.jpg", "valid/1/cut.jpg"))

    best = "run/checkpoints/best.ckpt"
    assert main(["eval", f"checkpoint={best}", "output_dir=scored", "data.num_workers=0", *QUIET]) == 0
    figures = json.loads(Path("scored/classes.json").read_bytes())
    assert {row["class"]: row["predicted_as"] for row in figures} == {"1": {"1": 5}, "10": {}, "=rosé": {"=rosé": 5}}
    assert Path("scored/confusion.png").read_bytes() == Path("run/confusion.png").read_bytes()

    assert main(["export", best, "-o", "model.safetensors"]) == 0
    assert evaluate(["checkpoint=model.safetensors", "data.num_workers=0", *QUIET])["top1"] == 1
    capsys.readouterr()
    assert main(["predict", "model.safetensors", f"{ROOT}/valid", "--format", "json", "--device", "cpu"]) == 0
    entries = [entry for entry in json.loads(capsys.readouterr().out) if "error" not in entry]
    assert [entry["predictions"][0]["class"] for entry in entries] == ["1"] * 5 + ["=rosé"] * 5

    runtime = pytest.importorskip("onnxruntime")
    assert main(["export", best, "-o", "model.onnx"]) == 0
    session, images = runtime.InferenceSession("model.onnx"), torch.randn(3, 3, 64, 96)
    (logits,) = session.run(None, {session.get_inputs()[0].name: images.numpy()})
    torch.testing.assert_close(torch.from_numpy(logits), models.load_model(best)(images), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("naming", ["synset", "number", "sorted"])
def test_eval_gives_timms_predictions_for_a_timm_file(naming, refusal):
    """Each image is filed under the class that timm gives it."""
    torch.manual_seed(0)
    model = timm.create_model("test_convnext", num_classes=3 if naming == "sorted" else 1000).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    generator = np.random.default_rng(0)
    images = [Image.fromarray(generator.integers(256, size=(90 + 20 * n, 200, 3), dtype=np.uint8)) for n in range(12)]
    batch = torch.stack([transform(image) for image in images])
    with torch.no_grad():
        # Centred, the predictions turn on small differences, which any other resizing would change.
        model.head.fc.bias -= model(batch).mean(0)
        predicted = model(batch).argmax(1).tolist()
    assert len(set(predicted)) >= 3
    safetensors.torch.save_file(model.state_dict(), "timm.safetensors")
    names = {"synset": timm.data.ImageNetInfo().label_names(), "number": range(1000), "sorted": ["a2", "a10", "b"]}
    for number, (image, label) in enumerate(zip(images, predicted, strict=True)):
        (folder := Path("data", str(names[naming][label]))).mkdir(parents=True, exist_ok=True)
        image.save(folder / f"{number}.png")

    settings = ["checkpoint=timm.safetensors", "data=folder", "data.root=data", "data.num_workers=0", *QUIET]
    metrics = evaluate([*settings, "model=timm", "model.name=test_convnext"])
    assert (metrics["top1"], metrics["samples"]) == (1, 12)
    if naming == "synset":
        assert main(["export", "timm.safetensors", "--model", "test_convnext", "-o", "exported.safetensors"]) == 0
        assert evaluate([*settings, "checkpoint=exported.safetensors"])["top1"] == 1
    if naming == "sorted":
        assert evaluate([*settings, "model.name=test_convnext", "data.crop_pct=0.8"])["top1"] < 1
        assert "model.name=NAME" in refusal("eval", *settings)
        paint(Path("data/c"), (99, 99, 99), 1)
        assert "3 outputs, but data=folder has 4 classes" in refusal("eval", *settings, "model.name=test_convnext")
