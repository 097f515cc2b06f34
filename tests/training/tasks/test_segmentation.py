"""From a folder to scores and masks."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from mask_files import save
from PIL import Image
from torchmetrics.functional.classification import multiclass_jaccard_index
from training_runs import QUIET, saved, weights
from widekernel import models
from widekernel.cli.main import main
from widekernel.training.data.segmentation.generated_shapes import CLASS_NAMES, draw_shapes
from widekernel.training.engine.optimization import create_optimizer, create_schedule
from widekernel.training.evaluate import configure_scoring, evaluate
from widekernel.training.segment import segment
from widekernel.training.tasks.segmentation import Segmentation
from widekernel.training.train import configure_training, train

TINY = ["model=upernet", "+model.arguments.widths=[8,8,8,8]", "model.arguments.head_channels=8", *QUIET]
SIZES = [(64, 64), (50, 90), (140, 70)]  # the last is scored in windows


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("shapes")
    for seed, (split, size) in enumerate([("train", (64, 64))] * 8 + [("val", size) for size in SIZES]):
        image, labels = draw_shapes(seed, *size)
        labels[:5] = 255
        save(root / f"images/{split}/{seed}.png", image)
        save(root / f"masks/{split}/{seed}.png", labels.astype(np.uint8))
    (root / "classes.txt").write_text("\n".join([*CLASS_NAMES, "absent"]))
    return root


@pytest.fixture(scope="module")
def quick(data):
    settings = ["data.batch_size=4", "data.num_workers=0", "trainer.max_epochs=2", "optimizer.ema_decay=0.9"]
    torch.manual_seed(0)
    model = models.create_model("upernet_replknet_nano", num_classes=5, head_channels=8, widths=[8] * 4)
    torch.nn.init.normal_(model.get_classifier().weight)  # or a few steps would leave one class everywhere
    for _ in range(30):
        model(torch.randn(2, 3, 32, 32))  # settles BatchNorm's statistics
    torch.save(model.state_dict(), data / "start.pth")
    settings.append(f"model.checkpoint={data / 'start.pth'}")
    return [*TINY, "data=folder", f"data.root={data}", "data.dice_weight=1", "optimizer.backbone_rate=0.5", *settings]


@pytest.fixture(scope="module")
def run(quick, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    train([*quick, f"output_dir={folder}"])
    return folder


@pytest.fixture(scope="module")
def best(run):
    return str(run / "checkpoints/best.ckpt")


def scores(metrics):
    return {name: metrics[name] for name in ("miou", "pixel_accuracy", "mean_accuracy", "samples")}


def test_the_scores_are_those_of_the_predicted_masks(data, run, best):
    assert main(["predict", best, str(data / "images"), "-o", "out/masks", "--overlay", "--device", "cpu"]) == 0
    made, true = (
        torch.cat([torch.tensor(np.array(Image.open(folder / f"val/{seed}.png"))).flatten() for seed in (8, 9, 10)])
        for folder in (Path("out/masks"), data / "masks")
    )
    each = multiclass_jaccard_index(made.long(), true.long(), 5, None, ignore_index=255)
    metrics, figures = (json.loads((run / name).read_text()) for name in ("metrics.json", "classes.json"))
    assert len(made.unique()) > 1 and metrics["miou"] == pytest.approx(each[:4].mean().item())
    assert [row["iou"] for row in figures] == [*map(pytest.approx, each[:4].tolist()), None]
    assert Image.open("out/masks/overlays/val/9.png").size == (90, 50)
    assert Image.open(run / "overlays.png").height > 384 + 213 + 384


@pytest.mark.parametrize("devices", [1, 2])
def test_evaluation_repeats_them_on_any_number_of_ranks(run, best, devices):
    metrics = evaluate([f"checkpoint={best}", *QUIET, f"trainer.devices={devices}", "output_dir=scored"])
    assert scores(metrics) == scores(json.loads((run / "metrics.json").read_text()))
    assert Path("scored/overlays.png").read_bytes() == (run / "overlays.png").read_bytes()


def test_other_data_is_matched_by_class_name(data, run, best, refusal):
    shutil.copytree(data / "images/val", "other/images")
    for mask in (data / "masks/val").iterdir():
        labels = np.array(Image.open(mask))
        save(f"other/masks/{mask.name}", np.where(labels == 255, labels, 3 - labels))
    Path("other/classes.txt").write_text("\n".join(CLASS_NAMES[::-1]))
    metrics = evaluate([f"checkpoint={best}", "data.root=other", *QUIET])
    assert scores(metrics) == scores(json.loads((run / "metrics.json").read_text()))
    Path("other/classes.txt").write_text("a\nb\nc\nd")
    assert "the model has the 5 classes background" in refusal("eval", f"checkpoint={best}", "data.root=other", *QUIET)


def test_other_data_is_told_how_training_numbered_its_masks(data, best, caplog):
    config, checkpoint = configure_scoring({"checkpoint": best}), models.read_checkpoint(best)
    Segmentation.set_up_scoring(replace(config, data=replace(config.data, ignore_label=None)), checkpoint)
    assert "trained with" not in caplog.text  # 255 is no class
    checkpoint.description.data.update(first_label=1, ignore_label="absent")
    Segmentation.set_up_scoring(replace(config, data=replace(config.data, ignore_label=None)), checkpoint)
    assert "trained with data.first_label=1 data.ignore_label=absent" in caplog.text


def test_a_resumed_run_equals_an_unbroken_one(quick, run):
    train([*quick, "output_dir=run", "trainer.max_steps=3"])
    train([*quick, "output_dir=run", "resume=true", "data.num_workers=1"])
    for key in ("state_dict", "state_dict_ema"):
        torch.testing.assert_close(saved("run")[key], saved(run)[key], rtol=0, atol=0)


def test_two_ranks_train_with_grown_kernels(quick):
    settings = ["trainer.devices=2", "model.checkpoint=null", "+model.arguments.kernel_sizes=[7,7,7,7]"]
    metrics = train([*quick, *settings, "model.kernel_size=9", "backend=torch", "output_dir=run"])
    assert (metrics["samples"], metrics["backends"]) == (3, ["torch"])
    assert any(value.shape[-2:] == (9, 9) for value in weights("run").values())


def test_a_frozen_backbone_leaves_both_heads_to_train(quick, run, best):
    train(
        [*quick, f"model.checkpoint={best}", "model.freeze_backbone=true", "trainer.max_steps=2", "output_dir=frozen"]
    )
    before, after = weights(run, "best"), weights("frozen")
    changed = {key for key in before if not torch.equal(before[key], after[key])}
    assert {key.partition(".")[0] for key in changed} == {"decode_head", "auxiliary_head"}
    assert "decode_head.fpn_bottleneck.conv.weight" in changed


@pytest.mark.parametrize("layer_decay", ["null", "0.999999"])
def test_the_backbone_has_its_own_rate(layer_decay):
    recipe = configure_training({"experiment": "segment", "optimizer.layer_decay": layer_decay}).optimizer
    model = models.create_model("upernet_slak_nano", head_channels="auto")
    optimizer = create_optimizer(model, recipe, False)
    create_schedule(optimizer, recipe, 100).step_update(5)
    rates = {weight: group["lr"] for group in optimizer.param_groups for weight in group["params"]}
    for name, weight in model.named_parameters():
        is_trained = name.startswith("backbone.") and not name.startswith("backbone.norm")
        assert rates[weight] == pytest.approx(4e-4 if is_trained else 1e-3, rel=1e-4)


def test_the_generated_shapes_need_no_files():
    limits = ["trainer.max_steps=2", "+trainer.limit_val_batches=2", "callbacks=early_stopping"]
    metrics = train([*TINY, *limits, "model.kernel_size=33", "output_dir=run"])
    assert (metrics["samples"], metrics["backends"]) == (2, ["custom"])
    assert saved("run")["widekernel"]["class_names"] == CLASS_NAMES


def test_a_flat_mednext_trains_on_grey_images():
    model = ["model=upernet", "model.name=mednext_nano", "+model.arguments.spatial_dims=2", "data.batch_size=2"]
    train([*model, *QUIET, "trainer.max_steps=1", "+trainer.limit_val_batches=1", "output_dir=run"])
    assert saved("run")["widekernel"]["preprocessing"]["input_size"] == [1, 64, 64]


def test_weights_that_are_not_ours(data, refusal):
    name, image = "upernet_replknet_nano", str(data / "images/val/9.png")
    model = models.create_model(name, num_classes=5, head_channels=8)
    torch.save({"state_dict": model.state_dict()}, "whole.pth")
    torch.save(models.create_model("replknet_nano").state_dict(), "backbone.pth")
    assert main(["predict", "whole.pth", image, "--model", name, "--image-size", "64", "-o", "masks"]) == 0
    assert Image.open("masks/9.png").size == (90, 50)
    scoring = [f"model.name={name}", "data=folder", f"data.root={data}", "data.short_side=64", "data.num_workers=0"]
    assert evaluate(["checkpoint=whole.pth", *scoring, *QUIET])["samples"] == 3
    assert "holds no heads" in refusal("eval", "checkpoint=backbone.pth", *scoring, *QUIET)
    assert "no pretrained weights for all" in refusal("eval", "model.pretrained=true", *scoring, *QUIET)


def test_predict_keeps_what_exists(data, best, refusal, capsys):
    shutil.copytree(data / "images/val", "photos")
    Path("photos/broken.jpg").write_bytes(b"")
    for flags in ([], ["--overwrite"]):  # the masks of the first call are no inputs of the second
        assert main(["predict", best, "photos", "-o", "photos/masks", "--window", "32x48", *flags]) == 0
        assert "photos/masks: 3, unreadable images: 1" in capsys.readouterr().err
    mask = segment(models.load_classifier(best, segmenters=True), Image.open("photos/9.png"), window=(32, 48))
    assert np.array_equal(Image.open("photos/masks/9.png"), mask)
    assert "--overwrite" in refusal("predict", best, "photos", "-o", "photos/masks")
    assert "is the input" in refusal("predict", best, "photos/9.png", "-o", "photos", "--overwrite")
    assert "would both be written" in refusal("predict", best, "photos/9.png", "photos/masks/9.png", "-o", "new")
    assert "name a folder" in refusal("predict", best, "photos")
    assert "--top has no use" in refusal("predict", best, "photos", "-o", "new", "--top", "1")
    assert "32 or more" in refusal("predict", best, "photos", "-o", "new", "--window", "8")
    assert not Path("new").exists()


def test_an_export_predicts_the_same(data, best):
    assert main(["export", best, "-o", "model.safetensors"]) == 0
    masks = [
        segment(models.load_classifier(file, segmenters=True), data / "images/val/10.png")
        for file in (best, "model.safetensors")
    ]
    assert (masks[0] == masks[1]).mean() > 0.999


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("data.root=.", "add data=folder"),
        ("model.name=resnet18", "write upernet_resnet18"),
        ("model.name=mednext_s", "takes volumes"),
        ("augmentation=mixing", "for classifiers"),
        ("data.scale_range=[2,1]", "data.scale_range"),
        ("data.image_size=8", "data.image_size"),
    ],
)
def test_refusals(refusal, setting, cause):
    assert cause in refusal("train", *TINY, setting)


@pytest.mark.gpu
@pytest.mark.parametrize("backbone", ["replknet_nano", "convnext_atto"])
def test_a_gpu_learns_the_shapes_in_a_graph(backbone):
    metrics = train(["model=upernet", f"model.name=upernet_{backbone}", "optimizer.lr=2e-3", "output_dir=run"])
    assert {"cuda_graph", "channels_last"} <= set(metrics["step_settings"]) and metrics["miou"] > 0.7
    assert main(["predict", "run/checkpoints/best.ckpt", "run/overlays.png", "-o", "masks"]) == 0
