import copy
import json
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from reference.weights import synthetic_input, synthetic_state_dict
from timm.models import group_parameters
from timm.utils import reparameterize_model
from torch import nn
from widekernel import models, ops

REFERENCE = Path(__file__).parents[1] / "reference" / "models"
MANIFEST = json.loads((REFERENCE / "replknet_31b.json").read_text())


def relative_error(got, want):
    return ((got.double() - want.double()).norm() / want.double().norm()).item()


def convolutions(model):
    return [layer for layer in model.modules() if isinstance(layer, nn.Conv2d)]


@pytest.fixture(scope="module")
def official_31b(tmp_path_factory):
    path = tmp_path_factory.mktemp("official") / "replknet_31b.pth"
    torch.save({"model": synthetic_state_dict(MANIFEST, MANIFEST["weight_seed"])}, path)
    model = models.create_model("replknet_31b", checkpoint=path).eval()
    path.unlink()  # 320 MB
    return model


@pytest.mark.parametrize("merged", [False, True], ids=["training_form", "merged"])
def test_31b_matches_the_original(official_31b, merged, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    model = (reparameterize_model if merged else copy.deepcopy)(official_31b).to(device)
    with torch.no_grad():
        got = model(synthetic_input(**MANIFEST["inputs"][0]).to(device)).cpu()
    want = torch.from_numpy(np.load(REFERENCE / "replknet_31b.npz")["output"])
    assert relative_error(got, want) < MANIFEST["rel_l2_tolerance_fp32"]


def test_31b_has_the_official_keys_and_preprocessing():
    model = models.create_model("replknet_31b", device="meta")
    assert {key: list(value.shape) for key, value in model.state_dict().items()} == MANIFEST["state_dict"]
    got, want = timm.data.resolve_model_data_config(model), MANIFEST["preprocessing"]
    assert (list(got["mean"]), list(got["std"]), got["interpolation"]) == (want["mean"], want["std"], "bicubic")
    assert got["input_size"][1] == want["center_crop"] == want["resize_short_side"] * got["crop_pct"]


@pytest.mark.parametrize(
    ("name", "parameters", "kernels"),
    [
        ("replknet_nano", 483_480, {3, 5, 13, 27, 29, 31}),
        ("replknet_31b", 79_864_168, {3, 5, 13, 27, 29, 31}),
        ("replknet_31l", 172_671_016, {3, 5, 13, 27, 29, 31}),
        ("replknet_xl", 335_435_752, {3, 13, 27}),
    ],
)
def test_variants(name, parameters, kernels):
    model = timm.create_model(name, device="meta")
    assert sum(parameter.numel() for parameter in model.parameters()) == parameters
    assert all(tensor.is_meta for tensor in model.state_dict().values())
    depthwise = [layer for layer in convolutions(model) if layer.groups > 1]
    assert all(isinstance(layer, ops.DepthwiseConv2d) for layer in depthwise)
    assert {layer.kernel_size[0] for layer in depthwise} == kernels
    assert model.eval()(torch.empty(2, 3, 224, 224, device="meta")).shape == (2, 1000)


def test_weight_records_keep_the_authors_preprocessing():
    assert timm.get_pretrained_cfg("replknet_xl").mean == timm.get_pretrained_cfg("replknet_xl").std == (0.5,) * 3
    record = timm.get_pretrained_cfg("replknet_31b.in1k_384")
    assert (record.input_size, record.crop_pct, record.crop_mode) == ((3, 384, 384), 1.0, "squash")


@pytest.mark.parametrize("size", [(384, 128), (225, 225), (1, 1)])
def test_any_image_size_gives_logits(nano, size):
    logits = nano(torch.randn(1, 3, *size))
    assert logits.shape == (1, 1000) and logits.isfinite().all()


def set_eps(model):
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.eps = 0.3
    return model


@pytest.mark.parametrize(
    "prepare",
    [lambda model: model, set_eps, timm.layers.convert_sync_batchnorm, nn.SyncBatchNorm.convert_sync_batchnorm],
    ids=["plain", "other_eps", "timm_sync_bn", "torch_sync_bn"],
)
def test_merging_once_or_twice_keeps_the_outputs(nano, images, prepare):
    model = prepare(nano).eval()
    want = model(images)
    for _ in range(2):
        model.reparameterize()
        assert relative_error(model(images), want) < 2e-5
    assert [key for key in model.state_dict() if "running_mean" in key] == ["norm.running_mean"]
    assert not any("small_conv" in key or "lkb_origin" in key for key in model.state_dict())
    assert all(isinstance(layer, ops.DepthwiseConv2d) for layer in convolutions(model) if layer.groups > 1)


def test_merging_the_xl_form(randomised, images):
    model = randomised(models.create_model("replknet_xl", widths=(8, 8, 8, 8), depths=(1, 1, 1, 1)))
    assert relative_error(reparameterize_model(model)(images), model(images)) < 2e-5


def test_stochastic_depth_rises_linearly_and_is_shared_by_a_pair():
    model = models.create_model("replknet_nano", drop_path_rate=0.3)
    rates = [block.drop_path.drop_prob for stage in model.stages for block in stage.blocks]
    assert rates == pytest.approx([0, 0, 0.1, 0.1, 0.2, 0.2, 0.3, 0.3])


def test_head_contract(nano, images):
    features = nano.forward_features(images)
    assert features.shape[1] == nano.num_features
    assert nano.forward_head(features, pre_logits=True).shape == (2, nano.head_hidden_size)
    assert torch.equal(nano.forward_head(features), nano(images))
    nano.double().reset_classifier(7)
    assert nano.get_classifier().out_features == nano.num_classes == 7
    assert nano(images.double()).shape == (2, 7)
    nano.reset_classifier(0, "")
    assert nano(images.double()).shape == features.shape


def test_intermediates(nano, images):
    final, stages = nano.forward_intermediates(images)
    assert torch.equal(final, nano.forward_features(images))
    assert [stage.shape[1:3] for stage in stages] == [
        (info["num_chs"], images.shape[2] // info["reduction"]) for info in nano.feature_info
    ]
    normed = nano.forward_intermediates(images, 2, norm=True, intermediates_only=True)
    assert torch.equal(normed[0], stages[2]) and torch.equal(normed[1], final)
    nano.prune_intermediate_layers([0, 1])
    assert (len(nano.stages), len(nano.transitions)) == (2, 1)
    assert torch.equal(nano.forward_intermediates(images, [1], norm=True)[1][0], stages[1])


def test_features_only(images):
    backbone = timm.create_model("replknet_nano", features_only=True, out_indices=(0, 2)).eval()
    assert [features.shape[1] for features in backbone(images)] == backbone.feature_info.channels()
    assert backbone.feature_info.reduction() == [4, 16]


@pytest.mark.parametrize(("coarse", "count"), [(False, 10), (True, 6)])
def test_layer_groups_run_from_stem_to_head(nano, coarse, count):
    groups = group_parameters(nano, nano.group_matcher(coarse), reverse=True)
    assert (groups["stem.0.conv.weight"], groups["head.weight"]) == (0, count - 1)
    assert groups["transitions.0.0.conv.weight"] == groups["stages.0.blocks.1.pw1.conv.weight"]
    assert groups["norm.weight"] == count - 2


def test_gradient_checkpointing_recomputes_and_gives_the_same_gradients(nano, images):
    calls = []
    nano.stages[0].blocks[0].large_kernel.register_forward_hook(lambda *_: calls.append(1))
    want = torch.autograd.grad(nano.train()(images).square().sum(), list(nano.parameters()))
    nano.set_grad_checkpointing()
    got = torch.autograd.grad(nano(images).square().sum(), list(nano.parameters()))
    assert len(calls) == 3
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [({"kernel_sizes": (31, 30, 27, 13)}, "odd"), ({"small_kernel": 15}, "small_kernel"), ({"depths": (1,)}, "depths")],
)
def test_impossible_shapes_are_refused(arguments, named):
    with pytest.raises(ValueError, match=named):
        models.create_model("replknet_nano", **arguments)
