import copy

import pytest
import timm
import torch
from accuracy import relative_error
from torch import nn
from widekernel import models, ops
from widekernel.models.layers import growth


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
    with pytest.raises(ValueError, match="already 11"):
        models.create_model("test_convnext", checkpoint=path, grow_kernels_to=9)

    backbone = models.create_model("test_convnext", checkpoint=path, features_only=True, out_indices=(0, 2)).eval()
    torch.testing.assert_close(backbone(images), model.forward_intermediates(images, [0, 2])[1], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "size", "message"),
    [
        ("test_convnext", 30, "odd number"),
        ("test_convnext", 100_001, "from 3 to 255"),
        ("test_convnext", "31", "odd number"),
        ("test_convnext", [], "odd number"),
        ("test_convnext", [9, 9, 8, 9], "odd number"),
        ("test_convnext", "checkpoint", "odd number"),
        ("test_convnext", [9, 9, 9], r"4 stage\(s\) .*stages.0, stages.1"),
        ("test_convnext", 3, "already 7"),
        ("test_resnet", 31, "no depthwise"),
    ],
)
def test_growth_that_cannot_happen_is_refused(name, size, message):
    with pytest.raises(ValueError, match=message):
        models.create_model(name, grow_kernels_to=size)


@pytest.mark.parametrize("name", ["test_convnext", "replknet_nano", "unireplknet_mini"])
def test_each_stage_takes_its_size(name):
    model = models.create_model(name, device="meta", grow_kernels_to=[41, 39, 37, 35])
    assert growth.grown_sizes(model) == {f"stages.{index}": [(41 - 2 * index,) * 2] for index in range(4)}


@pytest.mark.parametrize("name", ["test_convnext", "test_efficientnet"])
def test_growth_for_an_input_keeps_exactly_the_taps_that_can_learn(name, randomised):
    whole = randomised(models.create_model(name)).train()
    trimmed, images = copy.deepcopy(whole), torch.randn(2, 3, 32, 96)
    before = {key: value.clone() for key, value in whole.state_dict().items()}
    names = models.grow_kernels(whole, 21)
    models.grow_kernels(trimmed, 21, input_size=images.shape[1:])
    assert trimmed.training and all(torch.equal(value, before[key]) for key, value in trimmed.named_buffers())
    with ops.use_backend("torch"):
        whole.eval()(images).square().sum().backward()
    for layer in names:
        learns = whole.get_submodule(layer).weight.grad.abs().sum((0, 1)) > 0
        reach = 2 * (learns.nonzero() - 10).abs().amax(0) + 1
        original = before[f"{layer}.weight"].shape[2:]
        assert trimmed.get_submodule(layer).kernel_size == tuple(map(max, reach.tolist(), original))


def test_a_trimmed_and_merged_model_loads_as_saved(randomised, images, tmp_path):
    model = models.create_model("slak_nano")
    models.grow_kernels(model, 61, input_size=(3, 112, 256))
    merged = models.merge_for_inference(randomised(model), images)
    for saved in (model, merged):
        torch.save(saved.state_dict(), tmp_path / "a.pth")
        loaded = models.create_model("slak_nano", checkpoint=tmp_path / "a.pth", grow_kernels_to="checkpoint").eval()
        assert torch.equal(loaded(images), saved(images))


def test_a_volume_grows_in_depth_and_in_its_transposed_layers():
    model = nn.Sequential(nn.Conv3d(2, 2, 3, 2, 1, groups=2), nn.ConvTranspose3d(2, 2, 3, 2, 1, groups=2))
    stretched, volume = copy.deepcopy(model), torch.randn(1, 2, 7, 8, 9)
    want, kernel = model(volume), model[1].weight
    assert models.grow_kernels(model, 5, volumetric=True) == ["0", "1"]
    assert model[0].kernel_size == model[1].kernel_size == (5, 5, 5) and relative_error(model(volume), want) < 2e-5
    models.grow_kernels(stretched, 5, volumetric=True, resize=True)
    assert torch.equal(stretched[1].weight, nn.functional.interpolate(kernel, (5, 5, 5), mode="trilinear"))
    assert stretched(volume).shape == want.shape and not growth.grown_sizes(stretched)


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD])
def test_new_taps_train_as_a_parameter_of_their_own_at_a_lower_rate(kind, device):
    layer = nn.Conv2d(2, 2, 3, groups=2, bias=False).double()
    old, new = nn.Parameter(layer.weight.detach().clone()), nn.Parameter(torch.zeros(2, 1, 7, 7).double())
    models.grow_kernels(layer, 5)
    models.grow_kernels(layer, 7)
    optimizer = kind(layer.parameters(), lr=0.1, weight_decay=0.1)
    models.slow_new_taps(optimizer, layer)
    layer.to(device)
    apart = kind([{"params": old}, {"params": new, "lr": 0.003}], lr=0.1, weight_decay=0.1)
    for _ in range(3):
        new.grad = torch.randn_like(new)
        old.grad, layer.weight.grad = new.grad[..., 2:5, 2:5].clone(), new.grad.to(device, copy=True)
        optimizer.step()
        apart.step()
    want = new.detach().clone()
    want[..., 2:5, 2:5] = old.detach()
    torch.testing.assert_close(layer.weight.detach().cpu(), want, rtol=1e-5, atol=1e-8)
    assert list(layer.state_dict()) == ["weight"]
