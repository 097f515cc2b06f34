import json
from pathlib import Path

import onnx
import pytest
import torch
from PIL import Image
from training_runs import QUIET, predictions
from widekernel import models
from widekernel.cli.main import main
from widekernel.training.data.image.tagged import read_tagged_splits
from widekernel.training.evaluate import evaluate
from widekernel.training.tasks.multi_label import BinaryObjective, MultiLabel
from widekernel.training.train import configure_training, train

COLOURS = ("red", "green", "blue")


def read(text, **keys):
    for name in "abc":
        Image.new("RGB", (8, 8)).save(f"{name}.png")
    Path("list.csv").write_bytes(text.encode())
    overrides = {"task": "multi_label", "data": "csv", "data.root": "list.csv"}
    config = configure_training(overrides | {f"data.{key}": value for key, value in keys.items()})
    splits = read_tagged_splits(config.data, None, False)
    return splits.class_names, splits.validation.labels.tolist()


@pytest.mark.parametrize(
    ("text", "keys"),
    [
        ("path,labels\na.png,cat;dog\nb.png,dog\nc.png,\n", {}),
        ('\ufeffpath,labels\r\na.png,"dog, cat"\r\nb.png,dog|dog\r\nc.png,\r\n', {}),
        ("a.png;cat,dog\nb.png;dog\nc.png;\n", {}),
        ("path,labels\na.png,\"['cat', 'dog']\"\nb.png,['dog']\nc.png,[]\n", {}),
        ("path,label\na.png,cat\nb.png,dog\na.png,dog\nc.png,\n", {}),
        ("path,tags\na.png,cat dog\nb.png,dog\nc.png,\n", {"label_separator": "' '"}),
        ("path,cat,age,dog\na.png,1,3,1.0\nb.png,0,4,TRUE\nc.png,-1,5,\n", {"label_columns": "[cat,dog]"}),
    ],
)
def test_each_way_to_list_labels_means_the_same(text, keys):
    assert read(text, **keys) == (["cat", "dog"], [[1, 1], [0, 1], [0, 0]])


def test_a_failed_lookup_is_not_an_image_without_labels():
    assert read("path,labels\na.png,cat;dog\nb.png,#N/A\nc.png,\n")[1] == [[1, 1], [0, 0]]
    with pytest.raises(ValueError, match="line 3: dog must be 1 or 0, got '2'"):
        read("path,cat,dog\na.png,1,0\nb.png,0,2\n", label_columns="[cat,dog]")


def test_map_leaves_out_an_absent_class_and_keeps_the_order_of_large_logits():
    task = MultiLabel(torch.nn.Identity(), models.Description("multi_label", "", {}, list(COLOURS), {}, {}))
    logits = torch.tensor([[90.0, -1, 1], [80, -2, 1], [70, 3, 1]])
    labels = torch.tensor([[1, 0, 0], [0, 1, 0], [1, 0, 0]]).bool()
    scores = task.summarise({"logits": logits, "labels": labels, "loss": torch.zeros(3)})
    assert scores["map"] == pytest.approx(((1 + 2 / 3) / 2 + 1 / 3) / 2) and scores["macro_f1"] == pytest.approx(0.4)


def test_the_loss_is_pytorchs_with_weights_on_the_positives():
    logits, labels, weights = torch.randn(4, 3), torch.rand(4, 3).round(), torch.tensor([1.0, 2, 9])
    wanted = torch.nn.BCEWithLogitsLoss(pos_weight=weights)(logits, labels)
    torch.testing.assert_close(BinaryObjective(torch.nn.Identity(), 0.0, weights)(logits, labels)[0], wanted)


def test_from_a_list_to_predictions_and_an_export(capsys):
    lines = []
    for number in range(64):
        lit = [number >> bit & 1 for bit in range(3)]
        Image.new("RGB", (16, 16), tuple(200 * each + number // 2 for each in lit)).save(f"{number}.png")
        lines.append(f"{number}.png,{';'.join(name for name, each in zip(COLOURS, lit, strict=True) if each)}\n")
    Path("list.csv").write_text("".join(lines))
    settings = ["task=multi_label", "data=csv", "data.root=list.csv", "data.val_fraction=0.25", "data.num_workers=0"]
    settings += [
        "+model.arguments={widths:[16],depths:[1],kernel_sizes:[7]}",
        "data.image_size=16",
        "data.batch_size=8",
    ]
    settings += ["data.class_weights=balanced", "augmentation.mixup=0.1", "optimizer.lr=0.03", "trainer.max_epochs=5"]
    metrics, best = train([*settings, *QUIET, "output_dir=run"]), "run/checkpoints/best.ckpt"
    assert (metrics["map"], metrics["accuracy"], metrics["samples"]) == (1, 1, 16)
    assert all(row["label"] == row["prediction"] for row in predictions("run"))
    assert evaluate([f"checkpoint={best}", "data.num_workers=0", *QUIET])["loss"] == metrics["loss"]

    assert main(["export", best, "-o", "model.safetensors"]) == 0
    capsys.readouterr()
    assert (
        main(["predict", "model.safetensors", "0.png", "5.png", "7.png", "--threshold", "0.5", "--format", "json"]) == 0
    )
    found = [{each["class"] for each in entry["predictions"]} for entry in json.loads(capsys.readouterr().out)]
    assert found == [set(), {"red", "blue"}, set(COLOURS)]
    assert main(["export", best, "-o", "model.onnx", "--fixed-size"]) == 0
    assert {entry.key: entry.value for entry in onnx.load("model.onnx").metadata_props}["multi_label"] == "true"
