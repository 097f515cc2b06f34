"""The user's own model, data and task, starting from the example in docs/extending.md."""

import json
import re
import shlex
import sys
from pathlib import Path

import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from training_runs import QUIET, assert_same_run, logged, predictions, saved, weights
from widekernel import models
from widekernel.cli.main import main
from widekernel.models.receptive_field import effective_receptive_field
from widekernel.training.config.user_code import import_modules
from widekernel.training.evaluate import evaluate
from widekernel.training.tasks.classification import Objective
from widekernel.training.train import train

PAGE = (Path(__file__).parents[2] / "docs" / "extending.md").read_text("utf-8")
BEST = "run/checkpoints/best.ckpt"
MINE = ["--config-dir", "conf", "imports=[mine]", "model=timm", "model.name=my_net", "data=bars", *QUIET]
SHORT = [*MINE, "data.train.count=16", "data.val.count=6", "data.batch_size=8", "trainer.max_epochs=1"]
MORE = """
    import numpy as np, torch, mine
    from timm.models import register_model

    def samples(kind, count=8, **unused):
        image, noise = mine.Bars(1, 0)[0][0], torch.randn(count, 3, 32, 32)
        make = {
            "floats": lambda at: (noise[at], torch.tensor(at % 3)),
            "numpy": lambda at: {"image": np.asarray(image), "label": np.int64(at % 3)},
            "bytes": lambda at: (torch.from_numpy(np.array(image)).permute(2, 0, 1), at % 3),
            "measured": lambda at: (noise[at], noise[at].mean()),
            "words": lambda at: (image, "cat"),
            "paths": lambda at: ("a.jpg", at % 2),
            "ragged": lambda at: (noise[at, :, at:], at % 2),
            "late": lambda at: (image, -1 if at == 5 else at % 2),
        }[kind]
        return [make(at) for at in range(count)]

    class TwoHeads(torch.nn.Module):
        def __init__(self, num_classes):
            super().__init__()
            self.aux, self.main = mine.my_net(num_classes=num_classes), mine.my_net(num_classes=num_classes)

        def forward(self, x):
            return {"features": x.mean((2, 3)), "aux": self.aux(x), "out": self.main(x)}

    @register_model
    def two_heads(num_classes, **kwargs):
        return TwoHeads(num_classes)
"""


@pytest.fixture(autouse=True)
def example(write):
    for name, text in re.findall(r"```(?:python|yaml)\n# (\S+)\n(.*?)```", PAGE, re.DOTALL):
        write(name, text)
    write("more.py", MORE)


def of_kind(kind):
    return [
        each
        for split in ("train", "val")
        for each in (f"data.{split}._target_=more.samples", f"+data.{split}.kind={kind}")
    ]


def test_the_pages_commands_learn_and_each_needs_only_what_it_names(write, capsys, refusal):
    commands = re.search(r"```sh\n(.*?)```", PAGE, re.DOTALL)[1].replace("\\\n", "").splitlines()
    fit, score, predict, export = (shlex.split(command)[1:] for command in commands)
    assert main([*fit, *QUIET]) == 0
    metrics = json.loads(Path("run/metrics.json").read_text())
    assert metrics["top1"] > 0.9 and metrics["backends"] == ["custom"]
    Path("photos").mkdir()
    for index in range(2):
        sys.modules["mine"].Bars(64, 1)[index][0].save(f"photos/{index}.png")
    for command in ([*score, *QUIET, "output_dir=scored"], [*predict, "-o", "out.json"], export):
        write.forget()
        assert "--import mine" in refusal(*(word for word in command if word not in ("--import", "mine")))
        assert "mine" not in sys.modules
        assert main(command) == 0
    assert predictions("scored") == predictions("run")
    for entry, row in zip(json.loads(Path("out.json").read_text()), predictions("run"), strict=False):
        assert entry["predictions"][0] == {
            "class": row["prediction"],
            "probability": pytest.approx(float(row["confidence"]), abs=1e-5),
        }
    assert main(["predict", "--import", "mine.py", "model.safetensors", "photos"]) == 0


def test_a_checkpoint_builds_nothing_that_it_names(write, refusal):
    train([*SHORT, "output_dir=run"])
    assert "data.val._target_" in refusal("eval", "imports=[mine]", f"checkpoint={BEST}")
    write("planted.py", "open('ran', 'w')")
    write("planted.yaml", "# @package _global_\ntask: planted.Task")
    for key, value, named in (
        ("task", "planted.Task", "--import mine"),
        ("data", {"name": "custom", "val": {"_target_": "planted.Data"}}, "data.val._target_"),
        ("data", {"name": "../../planted"}, "name it"),
        ("data", {"name": "bars"}, "data=bars; name it"),
    ):
        content = saved("run", "best")
        content["widekernel"][key] = value
        torch.save(content, "changed.ckpt")
        assert named in refusal("eval", "--config-dir", "conf", "imports=[mine]", "checkpoint=changed.ckpt")
    content["widekernel"] |= {"imports": ["planted"], "model_name": "planted_net"}
    torch.save(content, "changed.ckpt")
    assert "--import planted" in refusal("predict", "changed.ckpt", "conf")
    assert not Path("ran").exists()


def test_a_plain_module_is_fine_tuned_on_other_classes_by_its_last_layer():
    train([*SHORT, "output_dir=run"])
    train([*SHORT, *of_kind("numpy"), f"model.checkpoint={BEST}", "model.freeze_backbone=true", "output_dir=tuned"])
    before, after = weights("run", "best"), weights("tuned")
    assert [key for key in before if not torch.equal(before[key], after[key])] == ["8.weight", "8.bias"]
    assert len(after["8.weight"]) == 3


def test_eight_bit_samples_are_images_and_floats_go_in_as_they_are(capsys):
    for kind in ("numpy", "bytes"):
        train([*SHORT, *of_kind(kind), f"output_dir={kind}"])
    assert_same_run("numpy", "bytes")
    assert "as they are" not in capsys.readouterr().out
    metrics = train([*SHORT, *of_kind("floats"), "data.image_size=null", "output_dir=run"])
    assert "as they are" in capsys.readouterr().out
    torch.manual_seed(2)
    inputs, labels = map(torch.stack, zip(*sys.modules["more"].samples("floats", 6), strict=True))
    assert metrics["loss"] == pytest.approx(F.cross_entropy(models.load_model(BEST)(inputs), labels).item())
    assert models.load_classifier(BEST).input_size == (3, 32, 32)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (of_kind("words"), "the label 'cat'"),
        (of_kind("paths"), "must start with a PIL image"),
        (of_kind("ragged"), "and the first (3, 32, 32)"),
        (of_kind("late"), "[5] has the label -1"),
        (of_kind("floats")[:2], "must both give images"),
        (["data.train._target_=mine.Bras"], "data.train._target_: cannot find 'mine.Bras'"),
        (["+data.val.size=3"], "unexpected keyword argument 'size'"),
        (["data.val.count=0"], "data.val has no samples"),
        (["imports=[absent]"], "cannot import absent"),
        (["imports=[conf]"], "is a folder"),
        (["task=mine.Bars"], "no subclass"),
        (["task=regression.Regression"], "must hold tensors"),
        (["task=mine.Focal", "monitor=mae"], "top1, top5"),
    ],
)
def test_a_mistake_is_one_line(refusal, arguments, named):
    assert named in refusal("train", *SHORT, *arguments)


def test_a_task_from_scratch_keeps_its_lowest_error_and_exports():
    settings = [*SHORT, *of_kind("measured"), "task=regression.Regression", "trainer.max_epochs=3", "optimizer.lr=0.1"]
    metrics = train([*settings, "output_dir=run"])
    assert metrics["mae"] == min(logged("run", "val/mae")) < max(logged("run", "val/mae"))
    scored = evaluate(
        [
            *MINE[:2],
            "imports=[mine,regression]",
            f"checkpoint={BEST}",
            "data=bars",
            *of_kind("measured"),
            "data.val.count=6",
            *QUIET,
        ]
    )
    assert scored["mae"] == metrics["mae"]
    assert main(["export", BEST, "-o", "model.safetensors"]) == 0


def test_own_parts_reach_every_rank():
    metrics = train(
        [
            *SHORT,
            "task=mine.Focal",
            "data.batch_size=2",
            "trainer.devices=2",
            "+trainer.strategy=ddp_find_unused_parameters_true",
            "output_dir=run",
        ]
    )
    assert metrics["samples"] == 6
    assert [(row["file"], row["label"]) for row in predictions("run")] == [
        (str(at), ("across", "upright")[at % 2]) for at in range(6)
    ]


def test_auxiliary_outputs_train_and_stay_out_of_predictions_and_exports():
    train([*SHORT, "imports=[more]", "model.name=two_heads", "output_dir=run"])
    model, images, labels = models.load_model(BEST), torch.randn(4, 3, 32, 32), torch.tensor([0, 1, 1, 0])
    output = model(images)
    loss, accuracy = Objective(model, 0.0, auxiliary_weight=0.25)(images, labels)
    torch.testing.assert_close(
        loss, F.cross_entropy(output["out"], labels) + F.cross_entropy(output["aux"], labels) / 4
    )
    assert accuracy == (output["out"].argmax(1) == labels).float().mean()
    assert main(["predict", BEST, "run/curves.png"]) == main(["export", BEST, "-o", "model.safetensors"]) == 0
    assert main(["export", BEST, "-o", "model.onnx", "--fixed-size"]) == 0
    (logits,) = onnxruntime.InferenceSession("model.onnx").run(None, {"images": images.numpy()})
    torch.testing.assert_close(torch.from_numpy(logits), output["out"], rtol=1e-4, atol=1e-5)


def test_every_head_is_a_classifier_and_no_hidden_layer_of_their_width(tmp_path):
    import_modules(["more"])
    model = models.create_model("two_heads", num_classes=16)  # the width of its convolutions
    assert model.pretrained_cfg["classifier"] == ("aux.8", "main.8")
    torch.save(model.state_dict(), tmp_path / "weights.pt")
    adapted = models.create_model("two_heads", checkpoint=tmp_path / "weights.pt", num_classes=3)
    assert torch.equal(adapted.aux[3].weight, model.aux[3].weight) and len(adapted.aux[8].weight) == 3


def test_erf_and_bench_take_a_plain_module():
    options = ["--modes", "inference", "--layouts", "contiguous", "--backends", "torch", "--budget", "0.001"]
    assert main(["bench", "--import", "mine", "--models", "my_net", "--image-size", "32", *options]) == 0
    model = models.create_model("my_net").eval()
    rows = effective_receptive_field(model, torch.randn(2, 3, 63, 63)).sum(1).nonzero()
    assert (rows.min(), rows.max()) == (18, 44)  # 13 taps at a stride of 2, over 3 pixels each
