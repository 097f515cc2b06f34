import copy

import pytest
import timm
import torch
from accuracy import relative_error
from torch import nn
from widekernel import models, ops


def kernel_sizes(model):
    return {layer.kernel_size for layer in model.modules() if isinstance(layer, ops.DepthwiseConv2d)}


@pytest.mark.parametrize(
    ("name", "arguments", "sizes"),
    [
        ("test_convnext", {}, {(31, 31)}),
        ("test_efficientnet", {"pad_type": "same"}, {(31, 31)}),  # strided, and padded as TensorFlow does
        ("convmixer_768_32", {"dim": 8, "depth": 1, "kernel_size": 5}, {(31, 31)}),
        ("inception_next_atto", {"depths": (1, 1, 1, 1)}, {(31, 31), (1, 31), (31, 1)}),
        ("replknet_nano", {}, {(31, 31), (5, 5)}),
        ("slak_nano", {}, {(51, 5), (5, 51), (49, 5), (5, 49), (47, 5), (5, 47), (31, 5), (5, 31), (5, 5)}),
        ("unireplknet_mini", {}, {(31, 31), (7, 7), (5, 5), (3, 3)}),
    ],
)
def test_a_grown_model_starts_with_the_same_outputs(name, arguments, sizes, randomised, images, tmp_path):
    if name == "convmixer_768_32":  # its entry point takes no other shape
        original = randomised(timm.models.convmixer.ConvMixer(**arguments))
        grown = copy.deepcopy(original)
        models.grow_kernels(grown, 31)
    else:
        original = randomised(timm.create_model(name, **arguments))
        torch.save(original.state_dict(), tmp_path / "weights.pth")
        grown = models.create_model(name, checkpoint=tmp_path / "weights.pth", grow_kernels_to=31, **arguments).eval()
    assert kernel_sizes(grown) == sizes
    images = images[..., :61]
    assert relative_error(grown(images), original(images)) < 2e-5
    assert relative_error(models.merge_for_inference(grown, images)(images), original(images)) < 2e-5


@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": 3, "padding": 2, "dilation": 2},
        {"kernel_size": 2, "stride": 2},
        {"kernel_size": 3, "padding": "valid"},
        {"kernel_size": 4, "padding": "same"},
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_any_geometry_is_kept(options, images):
    model = nn.Sequential(nn.Conv2d(3, 6, groups=3, **options))
    want = model(images)
    assert models.grow_kernels(model, 9) == ["0"]
    assert model[0].weight.shape[2:] == model[0].kernel_size > (7, 7)
    assert relative_error(model(images), want) < 2e-5


def test_pretrained_weights_grow_and_the_new_taps_learn(randomised, images, tmp_path, caplog):
    original = randomised(timm.create_model("test_convnext"))
    overlay = {"state_dict": original.state_dict()}
    grown = models.create_model(
        "test_convnext", True, pretrained_cfg_overlay=overlay, grow_kernels_to=15, num_classes=7
    )
    assert "from 1000 classes to 7" in caplog.text
    assert relative_error(grown.forward_features(images), original.forward_features(images)) < 2e-5
    grown(images).square().sum().backward()
    weight = grown.stages[0].blocks[0].conv_dw.weight
    assert (weight[..., 0, :] == 0).all() and (weight.grad[..., 0, :] != 0).all()


def test_a_grown_checkpoint_rebuilds_alone_grows_further_and_gives_features(randomised, images, tmp_path):
    arguments = {"num_classes": 2, "grow_kernels_to": 11}
    model, path = randomised(models.create_model("test_convnext", **arguments)), tmp_path / "best.ckpt"
    description = models.Description("classification", "test_convnext", arguments, ["a", "b"], {}, {})
    torch.save({"state_dict": model.state_dict(), "widekernel": description.to_dict()}, path)
    assert torch.equal(models.load_model(path)(images), model(images))

    wider = models.create_model("test_convnext", checkpoint=path, grow_kernels_to=21).eval()
    assert kernel_sizes(wider) == {(21, 21)} and relative_error(wider(images), model(images)) < 2e-5
    with pytest.raises(ValueError, match=r"11, 11\], not \[\d+, 1, 9, 9\]"):
        models.create_model("test_convnext", checkpoint=path, grow_kernels_to=9)

    backbone = models.create_model("test_convnext", checkpoint=path, features_only=True, out_indices=(0, 2)).eval()
    torch.testing.assert_close(backbone(images), model.forward_intermediates(images, [0, 2])[1], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "size", "message"),
    [
        ("test_convnext", 30, "odd number"),
        ("test_convnext", 100_001, "from 3 to 255"),
        ("test_convnext", "31", "odd number"),
        ("test_convnext", 3, "already 7"),
        ("test_resnet", 31, "no depthwise"),
    ],
)
def test_growth_that_cannot_happen_is_refused(name, size, message):
    with pytest.raises(ValueError, match=message):
        models.create_model(name, grow_kernels_to=size)
