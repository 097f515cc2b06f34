"""`widekernel export` on UPerNet and MedNeXt."""

import onnx
import onnxruntime
import pytest
import torch
from accuracy import relative_error
from classifier_files import randomise
from reference.weights import synthetic_input
from widekernel import models
from widekernel.cli.main import main

UPERNET = {"num_classes": 3, "head_channels": 4, "widths": [8, 8], "depths": [0, 1], "kernel_sizes": [7, 7]}
ONE_HALVING = {"blocks_down": [1], "blocks_up": [1], "init_filters": 4, "num_classes": 3, "kernel_size": 5}


@pytest.fixture(autouse=True)
def work_in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save_run(name, arguments, input_size):
    model = randomise(models.create_model(name, **arguments))
    description = models.Description("segmentation", name, arguments, ["a", "b", "c"], {"input_size": input_size}, {})
    torch.save({"state_dict": model.state_dict(), "widekernel": description.to_dict()}, "best.ckpt")
    return model


@pytest.mark.parametrize(
    ("name", "arguments", "shapes", "sides"),
    [
        ("upernet_replknet_nano", UPERNET, [(2, 3, 32, 32), (5, 3, 37, 90), (1, 3, 7, 3)], ["height", "width"]),
        (
            "mednext_nano",
            ONE_HALVING,
            [(2, 1, 8, 8, 8), (3, 1, 5, 22, 9), (1, 1, 90, 90, 90), (1, 1, 1, 9, 4)],
            ["depth", "height", "width"],
        ),
    ],
)
@torch.no_grad()
def test_onnxruntime_reproduces_it_at_any_size(name, arguments, shapes, sides, capsys):
    model = save_run(name, arguments, list(shapes[0][1:]))
    assert main(["export", "best.ckpt", "-o", "model.onnx"]) == 0
    assert f"Output: logits (batch, 3, {', '.join(sides)})" in capsys.readouterr().out
    onnx.checker.check_model(onnx.load("model.onnx"), full_check=True)
    session = onnxruntime.InferenceSession("model.onnx")
    assert session.get_outputs()[0].shape == ["batch", 3, *sides]
    for shape in shapes:
        input = synthetic_input(shape, 0).clamp(min=1)  # mostly flat, as around a body
        assert relative_error(torch.from_numpy(session.run(None, {"images": input.numpy()})[0]), model(input)) < 2e-5


@pytest.mark.parametrize(
    ("name", "arguments", "shape"),
    [("upernet_slak_nano", {"head_channels": 4}, (1, 3, 40, 33)), ("mednext_nano", {"in_chans": 2}, (1, 2, 9, 8, 8))],
)
@torch.no_grad()
def test_another_projects_file_exports_with_a_description(name, arguments, shape):
    model, input = randomise(models.create_model(name, num_classes=3, **arguments)), synthetic_input(shape, 0)
    torch.save({"state_dict": model.state_dict()}, "theirs.pth")
    assert main(["export", "theirs.pth", "--model", name, "--image-size", "32", "-o", "model.safetensors"]) == 0
    loaded = models.load_classifier("model.safetensors", segmenters=True)
    assert loaded.input_size[0] == shape[1] and loaded.description.class_names == ["0", "1", "2"]
    assert relative_error(loaded.model(input), model(input)) < 2e-5


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("export backbone.pth --model upernet_replknet_nano -o a.onnx", "has no classifier layer"),
        ("export upernet_resnet18.a1_in1k -o a.onnx", "no pretrained weights for all its layers"),
        ("export upernet_replknet_31b -o a.onnx", "Google Drive"),
        ("export mednext_s -o a.onnx", "no pretrained weights"),
        ("erf upernet_replknet_nano --untrained", "is a segmentation model"),
    ],
)
def test_random_heads_are_never_exported(command, cause, capsys):
    torch.save(models.create_model("replknet_nano").state_dict(), "backbone.pth")
    assert main(command.split()) != 0
    assert cause in capsys.readouterr().err
