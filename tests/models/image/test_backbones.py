"""The image families where timm's backbones go."""

from functools import partial

import pytest
import segmentation_models_pytorch as smp
import timm
import torch
from accuracy import relative_error
from torch import nn
from torchvision.ops import FrozenBatchNorm2d
from widekernel import models, ops
from widekernel.errors import InputError
from widekernel.models.image import unireplknet

SMALLEST = ["flash_internimage_nano", "replknet_nano", "slak_nano", "unireplknet_mini"]
WITH_BATCH_NORM = SMALLEST[1:]


def stages(model, images):
    return model.forward_intermediates(images, intermediates_only=True)


def keep_local(model):
    """Leaves out what differs on a finer grid by design: means over the map, and samples between pixels."""
    for layer in list(model.modules()):
        if isinstance(layer, unireplknet.Block):
            layer.se, layer.act[1] = nn.Identity(), nn.Identity()
        elif isinstance(layer, ops.DCNv4):
            is_offset = torch.arange(len(layer.offset_mask.bias)) % 27 < 18
            layer.offset_mask.weight[is_offset] = 0
            layer.offset_mask.bias[is_offset] = layer.offset_mask.bias[is_offset].round()
    return model


@pytest.mark.parametrize("name", [*SMALLEST, "replknet3d_nano"])
@pytest.mark.parametrize("stride", [32, 16, 8])
@torch.no_grad()
def test_a_dilated_model_computes_the_same_maps_at_more_positions(name, stride, randomised, images):
    images = images[:1, :, None] if "3d" in name else images[:1]
    plain, dilated = (keep_local(randomised(timm.create_model(name, output_stride=each))) for each in (None, stride))
    assert [info["reduction"] for info in dilated.feature_info] == [min(each, stride) for each in (4, 8, 16, 32)]
    for want, got, info in zip(stages(plain, images), stages(dilated, images), dilated.feature_info, strict=True):
        assert got.shape[-1] == 64 // info["reduction"]
        step = got.shape[-1] // want.shape[-1]
        start = int(name == "slak_nano" and step == 4)  # its second 2x2 kernel is padded on both sides
        assert relative_error(got[..., start::step, start::step], want) < 2e-5


@pytest.mark.parametrize("name", [*SMALLEST, "replknet3d_nano"])
@torch.no_grad()
def test_a_dilated_model_merges_and_grows(name, randomised, images):
    images = images[:1, :, None] if "3d" in name else images[:1]
    model = randomised(models.create_model(name, output_stride=8))
    want = model(images)
    model.reparameterize()
    models.grow_kernels(model, 15)
    assert relative_error(model(images), want) < 2e-5


@pytest.mark.parametrize("name", SMALLEST)
@pytest.mark.parametrize(
    "network", [smp.DeepLabV3Plus, partial(smp.DeepLabV3Plus, encoder_output_stride=8), smp.PAN], ids=["16", "8", "pan"]
)
def test_segmentation_models_pytorch_trains_on_it(name, network):
    model, size = network(f"tu-{name}", encoder_weights=None, classes=3, decoder_channels=8), 32
    if network is smp.PAN:
        size = 128  # it halves the last map three more times
    logits = model(torch.randn(2, 3, size, size))
    assert logits.shape == (2, 3, size, size)
    logits.square().mean().backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.encoder.parameters())


@pytest.mark.parametrize("name", WITH_BATCH_NORM)
@pytest.mark.parametrize("norm_layer", [FrozenBatchNorm2d, "frozenbatchnorm2d", nn.SyncBatchNorm])
@torch.no_grad()
def test_another_batch_norm_loads_the_weights_and_merges(name, norm_layer, randomised, images, tmp_path):
    plain = randomised(models.create_model(name))
    torch.save(plain.state_dict(), tmp_path / "weights.pth")
    model = models.create_model(name, checkpoint=tmp_path / "weights.pth", norm_layer=norm_layer).eval()
    assert not any(isinstance(layer, nn.BatchNorm2d) for layer in model.modules())
    assert relative_error(model(images), plain(images)) < 2e-5
    model.reparameterize()
    assert relative_error(model(images), plain(images)) < 2e-5


@pytest.mark.parametrize("name", [*SMALLEST, "replknet3d_nano"])
def test_group_norm_takes_every_place_and_is_not_passed_over(name, images, device, fused_calls):
    images = (images[:, :, None] if "3d" in name else images)[..., :32, :32].to(device)
    shape = {"widths": (8, 8), "depths": (1, 1)} | ({} if "flash" in name else {"kernel_sizes": (7, 5)})
    model = models.create_model(name, norm_layer=partial(nn.GroupNorm, 2), device=device, **shape)
    assert not any("running_mean" in key for key in model.state_dict())
    with ops.use_backend("torch"):
        want = model(images)
    got = model(images)
    assert "group_norm" in dict(fused_calls) and relative_error(got, want) < 1e-4
    got.square().sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_flash_internimage_gives_its_norm_layer_the_channels_first(randomised, images):
    plain = randomised(models.create_model("flash_internimage_nano", features_only=True))
    other = models.create_model("flash_internimage_nano", features_only=True, norm_layer="layernorm2d").eval()
    other.load_state_dict(plain.state_dict())
    torch.testing.assert_close(other(images), plain(images), rtol=1e-4, atol=1e-4)


def test_a_new_norm_starts_with_the_scale_and_the_dtype_of_the_old():
    model = models.create_model("replknet_nano", norm_layer="groupnorm1", dtype=torch.float64)
    assert model.stages[0].blocks[0].pw2.bn.weight.tolist() == [0.1] * 16


@pytest.mark.parametrize("name", WITH_BATCH_NORM)
@pytest.mark.parametrize("norm_layer", ["groupnorm1", timm.layers.BatchNormAct2d])
def test_a_norm_that_cannot_fold_is_refused_with_nothing_changed(name, norm_layer, images):
    model = models.create_model(name, norm_layer=norm_layer).eval()
    want = model(images)
    for merge in (model.reparameterize, lambda: timm.utils.reparameterize_model(model)):
        with pytest.raises(InputError, match="cannot fold a"):
            merge()
    assert torch.equal(model(images), want)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"output_stride": 12}, "output_stride must be"),
        ({"output_stride": 8, "small_images": True}, "max pools"),
        ({"norm_layer": "nope"}, "no norm_layer 'nope'"),
        ({"norm_layer": nn.LayerNorm}, "norm_layer must"),
        ({"norm_layer": nn.GroupNorm}, "norm_layer must"),
    ],
)
def test_bad_arguments_are_named(arguments, cause):
    with pytest.raises(InputError, match=cause):
        timm.create_model("replknet_nano", **arguments)
