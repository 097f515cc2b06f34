import json
import sys

import onnx
import onnxruntime
import pytest
import timm
import torch
from accuracy import relative_error
from classifier_files import PREPROCESSING, TWO_STAGES, save_image, save_run_checkpoint, save_timm_weights
from reference.weights import synthetic_input
from torch import nn
from widekernel import models
from widekernel.cli.main import main
from widekernel.models.deploy import onnx_export
from widekernel.models.deploy.folding import count_norms
from widekernel.training import export as exporting
from widekernel.training.predict import predict


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_onnx(path, images):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return torch.from_numpy(onnxruntime.InferenceSession(path, options).run(["logits"], {"images": images.numpy()})[0])


def input_axes(path):
    return [axis.dim_param or axis.dim_value for axis in onnx.load(path).graph.input[0].type.tensor_type.shape.dim]


@pytest.mark.parametrize(
    ("name", "arguments", "norms_left"),
    [
        ("replknet_nano", TWO_STAGES, 1),
        ("unireplknet_mini", TWO_STAGES | {"grow_kernels_to": 15}, 0),
        ("slak_nano", TWO_STAGES, 0),
        ("test_efficientnet", {"grow_kernels_to": 9}, 0),
        ("test_resnet", {}, 0),
    ],
)
def test_safetensors_open_alone_with_classes_and_preprocessing(name, arguments, norms_left, tmp_path):
    model = save_run_checkpoint("best.ckpt", name, **arguments)
    assert main(["export", "best.ckpt", "-o", "model.safetensors"]) == 0
    exported, images = models.load_model("model.safetensors"), synthetic_input((3, 3, 45, 70), 0)
    assert count_norms(exported) == norms_left
    assert relative_error(exported(images), model(images)) < 2e-5
    assert exported.pretrained_cfg["label_names"] == ["cat", "dog", "émeu"]
    assert models.read_checkpoint("model.safetensors").description.preprocessing == PREPROCESSING


def test_an_exported_timm_file_needs_no_name_and_exports_again(tmp_path):
    save_timm_weights("weights.pth", "test_efficientnet")
    assert main(["export", "weights.pth", "--model", "test_efficientnet", "-o", "once.safetensors"]) == 0
    assert main(["export", "once.safetensors", "-o", "twice.safetensors"]) == 0
    image = save_image(tmp_path / "a.png", 0)
    (want,) = predict(models.load_classifier("weights.pth", "test_efficientnet"), image)
    (got,) = predict(models.load_classifier("twice.safetensors"), image)
    assert got.classes == want.classes and got.probabilities == pytest.approx(want.probabilities, rel=1e-4)


def test_onnxruntime_agrees_at_another_batch_size_and_resolution(tmp_path):
    model = save_run_checkpoint("best.ckpt", "unireplknet_mini", widths=[8], depths=[1], kernel_sizes=[13])
    assert main(["export", "best.ckpt", "-o", "model.onnx"]) == 0
    graph = onnx.load("model.onnx")
    onnx.checker.check_model(graph, full_check=True)
    assert {entry.domain for entry in [*graph.graph.node, *graph.opset_import]} == {""} and not graph.functions
    assert "BatchNormalization" not in {node.op_type for node in graph.graph.node}
    assert {entry.key: json.loads(entry.value) for entry in graph.metadata_props} == {
        "class_names": ["cat", "dog", "émeu"],
        "preprocessing": PREPROCESSING,
    }
    assert input_axes("model.onnx") == ["batch", 3, "height", "width"]
    assert b".py" not in (tmp_path / "model.onnx").read_bytes()
    assert {path.name for path in tmp_path.iterdir()} == {"best.ckpt", "model.onnx"}
    for shape in [(5, 3, 97, 46), (1, 3, 4, 4)]:
        images = synthetic_input(shape, 0)
        assert relative_error(run_onnx("model.onnx", images), model(images)) < 2e-5


class Pooled(nn.Module):
    def __init__(self, *layers, after=lambda x: x):
        super().__init__()
        self.layers, self.after = nn.Sequential(nn.Conv2d(3, 4, 1), *layers), after

    def forward(self, x):
        return self.after(self.layers(x)).mean((2, 3))


def as_classifier(model):
    description = models.Description("classification", "test", {}, list("abcd"), PREPROCESSING, {})
    return models.TrainedClassifier(model.eval(), description)


def test_tensorflow_padding_keeps_a_free_resolution():
    model = Pooled(*(timm.layers.Conv2dSame(4, 4, size, 2, groups=4) for size in (3, 5, 3, 5, 3)))
    assert exporting.export(as_classifier(model), "model.onnx").any_resolution
    images = synthetic_input((1, 3, 131, 150), 0)
    assert relative_error(run_onnx("model.onnx", images), model(images)) < 2e-5


@pytest.mark.parametrize(
    ("after", "warned"),
    [
        (lambda x: x + torch.ones(40, 40), False),
        (lambda x: x * 2 if x.shape[-1] % 2 else x, True),
        (lambda x: x.reshape(x.shape[0] * x.shape[2] * x.shape[3], 4).reshape(x.shape), True),
    ],
    ids=["one_size_only", "branches_on_size", "windows"],
)
def test_a_graph_that_holds_at_one_resolution_takes_no_other(after, warned, caplog):
    model, images = Pooled(after=after), synthetic_input((5, 3, 40, 40), 0)
    assert exporting.export(as_classifier(model), "model.onnx").any_resolution is False
    assert input_axes("model.onnx") == ["batch", 3, 40, 40]
    assert ("takes only 40x40" in caplog.text) == warned
    assert relative_error(run_onnx("model.onnx", images), model(images)) < 2e-5


@pytest.mark.parametrize("output", ["model.safetensors", "model.onnx"])
def test_a_file_that_disagrees_does_not_replace_the_old_one(output, tmp_path, monkeypatch, capsys):
    def merge_wrongly(model, example):
        merged = models.merge_for_inference(model, example)
        merged.head.weight.data *= 1.01
        return merged

    save_run_checkpoint("best.ckpt", "slak_nano", widths=[8], depths=[1], kernel_sizes=[5])
    (tmp_path / output).write_text("old")
    monkeypatch.setattr(exporting, "merge_for_inference", merge_wrongly)
    assert main(["export", "best.ckpt", "-o", output, "--overwrite", *["--fixed-size"] * output.endswith("onnx")]) == 1
    assert "differs" in capsys.readouterr().err
    assert (tmp_path / output).read_text() == "old" and len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("best.ckpt -o model.pt", "must end in .safetensors or .onnx"),
        ("best.ckpt -o nowhere/model.onnx", "no folder nowhere"),
        ("best.ckpt -o model.safetensors --fixed-size", "is for ONNX"),
        ("best.ckpt -o model.onnx", "at most 2 GiB"),
        ("best.ckpt -o model.onnx --image-size 3", "does not take images of 3x3"),
        ("sepconv -o model.onnx", "frame interpolator"),
    ],
)
def test_refusals(arguments, message, tmp_path, monkeypatch, capsys):
    save_run_checkpoint("best.ckpt", "slak_nano", **TWO_STAGES)
    monkeypatch.setattr(onnx_export, "MAX_BYTES", 1000)
    assert main(["export", *arguments.split()]) == 1
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["best.ckpt"]


def test_missing_packages_are_named(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    assert main(["export", "best.ckpt", "-o", "model.onnx"]) == 1
    assert "needs onnxscript: pip install 'widekernel[onnx]'" in capsys.readouterr().err
