"""What a classifier's run reports, and its options for uneven, oblong and upside-down data."""

import json
import math
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from classifier_files import save_image
from PIL import Image
from training_runs import QUIET, logged, predictions
from widekernel import models
from widekernel.cli.main import main
from widekernel.training.data.balancing import class_weights, sampling_weights
from widekernel.training.data.image.preprocessing import Preprocess
from widekernel.training.engine import curves
from widekernel.training.engine.loaders import training_draws
from widekernel.training.evaluate import evaluate
from widekernel.training.predict import predict
from widekernel.training.tasks.augmentation import BatchAugmentation
from widekernel.training.tasks.classification import Classification, Objective
from widekernel.training.train import configure_training, train

BEST = "run/checkpoints/best.ckpt"


@pytest.fixture
def pets(quick):
    for number in range(24):
        save_image(Path("pets", "=chât" if number < 4 else "dog", f"{number}.png"), number)
    return [*quick, "data=folder", "data.root=pets", "data.num_workers=0", "data.val_fraction=0.25", "output_dir=run"]


def test_each_validation_file_has_the_row_that_predict_gives(pets):
    metrics = train([*pets, "data.image_size=[32,48]"])
    rows, classifier = predictions("run"), models.load_classifier(BEST)
    assert classifier.input_size == (3, 32, 48) and Counter(row["label"] for row in rows) == {"'=chât": 1, "dog": 5}
    losses = []
    for row, made in zip(rows, predict(classifier, [row["file"] for row in rows]), strict=True):
        assert row["label"].lstrip("'") == made.file.parent.name and row["prediction"].lstrip("'") == made.classes[0]
        assert float(row["confidence"]) == pytest.approx(made.probabilities[0], abs=1e-5)
        losses.append(-math.log(made.probabilities[made.classes.index(made.file.parent.name)]))
    assert metrics["loss"] == logged("run", "val/loss")[0] == pytest.approx(np.mean(losses), rel=1e-4)
    recalls = [row["recall"] for row in json.loads(Path("run/classes.json").read_bytes())]
    assert metrics["balanced_accuracy"] == np.mean(recalls)
    assert main(["predict", BEST, "pets/dog/5.png", "--image-size", "64x32"]) == 0

    Path(rows[1]["file"]).write_bytes(b"damaged")
    evaluate([f"checkpoint={BEST}", "data.num_workers=0", "output_dir=scored", *QUIET])
    assert [row["file"] for row in predictions("scored")] == [row["file"] for row in rows if row is not rows[1]]


def test_the_curves_have_the_training_accuracy_and_span_a_resume(quick, monkeypatch):
    drawn, draw, accuracies, accuracy = [], curves.draw_curves, [], Objective.accuracy
    monkeypatch.setattr(curves, "draw_curves", lambda panels, *rest: drawn.append(panels) or draw(panels, *rest))
    monkeypatch.setattr(Objective, "accuracy", lambda *some: accuracies.append(accuracy(*some)) or accuracies[-1])
    for epochs in (1, 2):
        train([*quick, f"trainer.max_epochs={epochs}", "resume=true", "output_dir=run"])
    assert list(drawn[1]) == ["loss", "top1", "lr"] and list(drawn[1]["loss"]["val"]) == [3, 6]
    assert drawn[1]["top1"]["train"] == dict(enumerate(map(float, accuracies), 1))
    assert Image.open("run/curves.png").size == (1260, 320)


@pytest.mark.parametrize(("name", "warns"), [("test_convnext.r160_in1k", True), ("test_convnext", False)])
def test_a_weight_tag_without_its_weights_gets_a_warning(quick, capsys, name, warns):
    train([*(each for each in quick if "widths" not in each), f"model.name={name}", "+trainer.fast_dev_run=true"])
    assert ("starts from random weights" in capsys.readouterr().out) is warns


@pytest.mark.parametrize(("given", "weights"), [("balanced", [2, 2 / 3]), ("[3,1]", [2, 2 / 3]), ("{7:5}", [2.5, 0.5])])
def test_class_weights_keep_the_mean_weight_at_one(given, weights):
    config = configure_training({"data.class_weights": given}).data
    assert class_weights(config, ["7", "dog"], np.array([0, 1, 1, 1])) == pytest.approx(weights)


def test_a_weight_scales_its_own_samples_whole_loss_with_or_without_mixing():
    logits, labels, weights = torch.randn(4, 2), torch.tensor([0, 1, 1, 1]), torch.tensor([50.0, 0.5])
    plain, weighted = (Objective(torch.nn.Identity(), 0.1, each) for each in (None, weights))
    wanted = (50 * plain(logits[:1], labels[:1])[0] + 0.5 * 3 * plain(logits[1:], labels[1:])[0]) / 4
    for given in (labels, torch.eye(2)[labels]):
        torch.testing.assert_close(weighted(logits, given)[0], wanted)


def test_a_run_gets_its_weights_and_its_sampler(pets, monkeypatch):
    seen, compute_loss = [], Classification.compute_loss

    def watching(task, batch):
        seen.extend(batch[1].tolist())
        assert task.fast_loss.objective.class_weights.tolist() == pytest.approx([12 / 7, 6 / 7])
        return compute_loss(task, batch)

    monkeypatch.setattr(Classification, "compute_loss", watching)
    train([*pets, "data.class_weights=[2,1]", "data.balanced_sampling=true", "trainer.max_epochs=3"])
    assert 0.35 < np.mean(seen) < 0.65  # five sixths without the sampler


def test_balanced_draws_are_the_same_on_any_number_of_ranks():
    labels = np.repeat([0, 1, 2], [2700, 270, 30])
    (whole,), *parts = (
        training_draws(3000, 3000 // ranks, 0, 0, rank, ranks, sampling_weights(labels))
        for rank, ranks in ((0, 1), (0, 2), (1, 2))
    )
    assert np.bincount(labels[whole[:, 0]]) == pytest.approx([1000] * 3, rel=0.1)
    assert (whole[::2] == parts[0][0]).all() and (whole[1::2] == parts[1][0]).all()


def test_vertical_flips_and_oblong_crops():
    overrides = {"data.min_crop_area": "1", "data.flip_probability": "0", "data.vertical_flip_probability": "1"}
    config = configure_training(overrides | {"augmentation.vertical_flip_probability": "1"})
    pixels = np.random.default_rng(0).integers(256, size=(8, 24, 3), dtype=np.uint8)
    preprocessing = {"input_size": [3, 8, 24], "mean": [0] * 3, "std": [1] * 3, "interpolation": "bilinear"}
    assert (Preprocess(preprocessing, config.data)(Image.fromarray(pixels)).numpy() == pixels[::-1]).all()
    batch = torch.randn(2, 3, 4, 4)
    assert torch.equal(BatchAugmentation(config.augmentation, 2, [0] * 3)(batch, torch.zeros(2))[0], batch.flip(2))


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("data.class_weights=[1,2,3]", "3 values for 2 classes"),
        ("data.class_weights={cow:2}", "names cow"),
        ("data.class_weights=[-1,1]", "data.class_weights must be"),
        ("data.class_weights=balanced data.balanced_sampling=true", "twice"),
        ("data.image_size=[32,32,32]", "data.image_size must be"),
        ("data.val_fraction=1", "data.val_fraction"),
        ("task=multi_label", "data=csv"),
    ],
)
def test_a_mistake_is_one_line(pets, refusal, arguments, named):
    assert named in refusal("train", *pets, *arguments.split())
