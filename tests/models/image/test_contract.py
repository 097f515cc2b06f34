"""What every registered image model promises. Full sizes run on `meta`, and each family's smallest with numbers."""

import pytest
import timm
import torch
import torch.nn.functional as F
from accuracy import relative_error
from timm.models import group_parameters, model_entrypoint
from torch import nn
from widekernel import models, ops
from widekernel.models.video.clips import takes_clips

OURS = [name for name in timm.list_models() if model_entrypoint(name).__module__.startswith("widekernel.")]
REGISTERED = [name for name in OURS if not takes_clips(name)]  # the others are in test_video_models.py
SMALLEST = ["flash_internimage_nano", "replknet_nano", "slak_nano", "unireplknet_mini"]
# The authors' counts with 1000 classes, and those of our own variants.
PARAMETERS = {
    "flash_internimage_nano": 613_672,
    "flash_internimage_t": 29_815_528,
    "flash_internimage_s": 50_067_496,
    "flash_internimage_b": 97_448_960,
    "flash_internimage_l": 223_297_080,
    "replknet_nano": 483_480,
    "replknet_31b": 79_864_168,
    "replknet_31l": 172_671_016,
    "replknet_xl": 335_435_752,
    "slak_nano": 427_528,
    "slak_tiny": 50_703_838,
    "slak_small": 91_131_820,
    "slak_base": 157_950_792,
    "unireplknet_mini": 480_788,
    "unireplknet_a": 4_649_060,
    "unireplknet_f": 6_489_328,
    "unireplknet_p": 11_080_520,
    "unireplknet_n": 18_818_880,
    "unireplknet_t": 31_693_420,
    "unireplknet_s": 56_456_704,
    "unireplknet_b": 99_089_416,
    "unireplknet_l": 220_076_056,
    "unireplknet_xl": 388_690_984,
}


def depthwise_layers(model):
    return [layer for layer in model.modules() if isinstance(layer, nn.Conv2d) and layer.groups > 1]


@pytest.mark.parametrize("name", REGISTERED)
def test_contract(name):
    device = "cpu" if name in SMALLEST else "meta"
    whole = timm.create_model(name, num_classes=1000, device=device)
    assert sum(parameter.numel() for parameter in whole.parameters()) == PARAMETERS[name]
    assert {tensor.device.type for tensor in whole.state_dict().values()} == {device}
    assert all(isinstance(layer, ops.DepthwiseConv2d) for layer in depthwise_layers(whole))
    assert whole.get_submodule(whole.pretrained_cfg["classifier"]) is whole.get_classifier()
    assert whole.get_submodule(whole.pretrained_cfg["first_conv"]).in_channels == 3

    # `meta` costs milliseconds for each layer, and a stage's later blocks repeat the shapes of its first.
    arguments = {"in_chans": 1, "depths": (1, 1, 1, 1), "drop_path_rate": 0.1, "device": device}
    grey = torch.randn(2, 1, 67, 45, device=device)
    backbone = timm.create_model(name, features_only=True, **arguments)
    assert [features.shape[1] for features in backbone(grey)] == backbone.feature_info.channels()
    assert backbone.feature_info.reduction() == [4, 8, 16, 32]

    model = timm.create_model(name, num_classes=0, **arguments)
    pooled = model(grey)
    assert pooled.shape == (2, model.num_features)
    model.reset_classifier(7)
    F.cross_entropy(model.get_classifier()(pooled), torch.tensor([0, 6], device=device)).backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    assert all(parameter.grad is not None for parameter in model.parameters())


@pytest.fixture(params=SMALLEST)
def name(request):
    return request.param


@pytest.fixture
def model(name, randomised):
    return randomised(models.create_model(name))


def test_a_training_step_on_our_kernels_is_pytorchs(model, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.manual_seed(0)
    model.train().to(device)
    images, labels = torch.randn(4, 3, 64, 64, device=device), torch.arange(4, device=device)

    def gradient(backend):
        model.zero_grad()
        with ops.use_backend(backend), ops.record_backends() as ran:
            loss = F.cross_entropy(model(images), labels)
            loss.backward()
        assert ran == {backend}
        return loss, torch.cat([parameter.grad.flatten() for parameter in model.parameters()])

    (_, want), (before, got) = gradient("torch"), gradient("custom")
    assert relative_error(got, want) < 1e-3
    torch.optim.SGD(model.parameters(), lr=1e-4).step()
    assert F.cross_entropy(model(images), labels) < before


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["unireplknet_a", "slak_tiny"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_full_size_model_takes_a_step_under_autocast(name, dtype):
    torch.manual_seed(0)
    model = models.create_model(name, num_classes=4, layer_scale=0.1).cuda()
    images, labels = torch.randn(4, 3, 224, 224, device="cuda"), torch.arange(4, device="cuda")
    with ops.use_backend("custom"), ops.record_backends() as ran:
        with torch.autocast("cuda", dtype):
            before = F.cross_entropy(model(images), labels)
        before.backward()
        assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
        torch.optim.AdamW(model.parameters(), lr=1e-5).step()
        with torch.autocast("cuda", dtype):
            assert F.cross_entropy(model(images), labels) < before
    assert ran == {"custom"}


@pytest.mark.parametrize("size", [(384, 128), (225, 225), (32, 32)])
def test_any_image_size_gives_logits(model, size):
    with torch.no_grad():
        logits = model(torch.randn(1, 3, *size))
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
def test_merging_once_or_twice_keeps_the_outputs(model, images, prepare):
    model = prepare(model).eval()
    want = model(images)
    for _ in range(2):
        model.reparameterize()
        assert relative_error(model(images), want) < 2e-5
    assert {key for key in model.state_dict() if "running_mean" in key} <= {"norm.running_mean"}
    assert not any("small_conv" in key or "dil_" in key for key in model.state_dict())
    assert all(isinstance(layer, ops.DepthwiseConv2d) for layer in depthwise_layers(model))


def test_head(model, images):
    features = model.forward_features(images)
    assert features.shape[1] == model.num_features
    assert model.forward_head(features, pre_logits=True).shape == (2, model.head_hidden_size)
    assert torch.equal(model.forward_head(features), model(images))
    model.double().reset_classifier(7)
    assert model.get_classifier().out_features == model.num_classes == 7
    assert model(images.double()).shape == (2, 7)
    model.reset_classifier(0, "")
    assert model(images.double()).shape == features.shape


def test_intermediates(model, images):
    final, stages = model.forward_intermediates(images)
    assert torch.equal(final, model.forward_features(images))
    assert [stage.shape[1:3] for stage in stages] == [
        (info["num_chs"], images.shape[2] // info["reduction"]) for info in model.feature_info
    ]
    normed = model.forward_intermediates(images, 2, norm=True, intermediates_only=True)
    widens_for_the_head = model.num_features != stages[3].shape[1]
    assert torch.equal(normed[0], stages[2]) and torch.equal(normed[1], stages[3] if widens_for_the_head else final)
    model.prune_intermediate_layers([0, 1])
    assert torch.equal(model.forward_intermediates(images, [1], norm=True)[1][0], stages[1])


@pytest.mark.parametrize("out_indices", [(0, 2), (0, 1, 2, 3)])
def test_a_backbone_keeps_no_unused_parameter(name, images, out_indices):
    backbone = timm.create_model(name, features_only=True, out_indices=out_indices)
    sum(features.sum() for features in backbone(images)).backward()
    assert [key for key, parameter in backbone.named_parameters() if parameter.grad is None] == []


@pytest.mark.parametrize("coarse", [False, True])
def test_layer_groups_rise_from_stem_to_head(model, coarse):
    groups = group_parameters(model, model.group_matcher(coarse), reverse=True)
    stages = [info["module"].removesuffix(".output") + "." for info in model.feature_info]
    by_stage = [min(group for key, group in groups.items() if key.startswith(stage)) for stage in stages]
    order = [groups[f"{model.pretrained_cfg['first_conv']}.weight"], *by_stage, groups["head.weight"]]
    assert order == sorted(set(order)) and order[0] == 0
    last = {key.partition(".")[0] for key, group in groups.items() if group == order[-1]}
    assert last <= {"norm", "conv_head", "head"}


def test_gradient_checkpointing_recomputes_and_gives_the_same_gradients(model, images):
    calls = []
    depthwise_layers(model.stages[0])[0].register_forward_hook(lambda *_: calls.append(1))
    want = torch.autograd.grad(model.train()(images).square().sum(), list(model.parameters()))
    model.set_grad_checkpointing()
    got = torch.autograd.grad(model(images).square().sum(), list(model.parameters()))
    assert len(calls) == 3
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize("family", ["replknet_nano", "slak_nano", "unireplknet_mini"])
@pytest.mark.parametrize("depths", [(1, 0, 0, 1), (0, 1, 1, 0)])
def test_weights_with_empty_stages_load(family, depths, images, tmp_path):
    saved = models.create_model(family, depths=depths).eval()
    torch.save(saved.state_dict(), tmp_path / "weights.pth")
    loaded = models.create_model(family, depths=depths, checkpoint=tmp_path / "weights.pth").eval()
    torch.testing.assert_close(loaded(images), saved(images))


def test_impossible_shapes_are_refused(name):
    even_kernel = ("dw_kernel_size", 4) if name.startswith("flash") else ("kernel_sizes", (13, 12, 13, 13))
    for argument, value in (even_kernel, ("depths", (1,))):
        with pytest.raises(ValueError, match=argument):
            models.create_model(name, **{argument: value})


@pytest.mark.parametrize("size", [7, 9, 11, 15, 17])
def test_unireplknet_merges_kernels_of_other_sizes(size, randomised, images):
    model = randomised(models.create_model("unireplknet_mini", widths=(8,), depths=(2,), kernel_sizes=((size, 5),)))
    assert relative_error(timm.utils.reparameterize_model(model)(images), model(images)) < 2e-5
