import numpy as np
import pytest
import torch
from classifier_files import TWO_STAGES, save_image, save_run_checkpoint, save_timm_weights
from PIL import Image
from torch import nn
from widekernel import models
from widekernel.cli.main import main
from widekernel.media.plots.receptive_fields import Panel, draw_fields
from widekernel.models.receptive_field import effective_receptive_field, holding_square
from widekernel.training.erf import measure_field, sample_images


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class OneKernel(nn.Conv2d):
    def forward_features(self, x):
        return self(x)


def test_the_field_of_one_layer_is_its_kernel():
    model = OneKernel(1, 1, (3, 7), padding=(1, 3))
    nn.init.constant_(model.bias, 100)
    want = torch.zeros(15, 15, dtype=torch.float64)
    want[6:9, 4:11] = model.weight.detach().abs()[0, 0]
    torch.testing.assert_close(effective_receptive_field(model, torch.rand(2, 1, 15, 15)), want / want.sum())
    nn.init.constant_(model.bias, -100)
    with pytest.raises(ValueError, match="no field"):
        effective_receptive_field(model, torch.rand(2, 1, 15, 15))


def test_squares_hold_their_fraction():
    field = torch.zeros(31, 31, dtype=torch.float64)
    field[2:11, 12:21] = 1 / 81
    assert [holding_square(field, fraction) for fraction in (0.3, 0.5, 0.9)] == [(4, 14, 5), (3, 13, 7), (2, 12, 9)]


def test_larger_kernels_show_a_wider_field(device):
    def side(kernel_size):
        save_run_checkpoint("best.ckpt", widths=[8], depths=[1], kernel_sizes=[kernel_size])
        return measure_field(models.load_classifier("best.ckpt"), sample_images([], 2, 96), "", device).squares[0.9][2]

    assert side(5) <= 4 * 5 + 12 < side(21)


def test_the_plot_is_bright_where_the_field_is():
    fields = np.zeros((2, 64, 64))
    fields[0, 30:34], fields[1, :, 30:34] = 1, 1
    sheet = np.asarray(draw_fields([Panel("é" * 200, field, {}) for field in fields]))[:520]
    left, right = np.array_split((sheet == (255, 250, 200)).all(-1), 2, axis=1)
    assert (left.any(0).sum(), left.any(1).sum()) == (right.any(1).sum(), right.any(0).sum()) == (448, 28)


def test_models_of_every_origin_stand_side_by_side(tmp_path, capsys, caplog):
    save_run_checkpoint("best.ckpt", **TWO_STAGES)
    save_timm_weights("weights.pth", "test_convnext")
    save_image(tmp_path / "photos/a.png", 0)
    (tmp_path / "photos/b.png").touch()
    arguments = "best.ckpt weights.pth test_vit --model test_convnext --untrained --images photos --size 160"
    assert main(["erf", *arguments.split()]) == 0
    *lines, last = capsys.readouterr().out.splitlines()
    titles = ["replknet_nano (best.ckpt)", "test_convnext (weights.pth)", "test_vit, untrained"]
    assert [line.partition(":")[0] for line in lines] == titles
    assert "from 1 images of 160x160" in last and "b.png" in caplog.text
    assert Image.open("erf.png").width // 448 == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("slak_nano --untrained --size 16", "try --size 64"),
        ("replknet_nano --size 64", "no pretrained weights"),
        ("test_resnet --untrained --size 64 --model test_vit", "belongs to no file"),
        ("sepconv --size 64", "frame interpolator"),
        ("test_resnet -o field.svg", "must end in .png"),
        ("test_resnet --size 100000", "at most 4096"),
        ("test_resnet --samples 100000", "at most 1024"),
        ("test_resnet --images nowhere", "nowhere does not exist"),
    ],
)
def test_refusals(arguments, message, tmp_path, capsys):
    assert main(["erf", *arguments.split()]) != 0
    assert message in capsys.readouterr().err
    assert not any(tmp_path.iterdir())


def test_unreadable_images_are_named_and_counted(tmp_path, caplog):
    Image.new("RGB", (20000, 1)).save(tmp_path / "thin.png")
    (tmp_path / "broken.png").write_text("no image")
    assert [image.size for image in sample_images([tmp_path], 4, 8)] == [(8, 8)]
    assert "broken.png" in caplog.messages[0] and caplog.messages[1] == "left out 1 unreadable file(s)"
