"""What every video model promises, the authors' logits for X3D and CSN, and inflation for RepLKNet."""

import json
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from accuracy import relative_error
from reference.weights import synthetic_input, synthetic_state_dict
from timm.models import group_parameters
from torch import nn
from widekernel import models, ops
from widekernel.models.checkpoints.checkpoint import write_safetensors
from widekernel.models.deploy.folding import count_norms
from widekernel.models.video.clip_resnet import WindowAverage
from widekernel.models.video.clips import CLIP_FORMATS, clip_preprocessing

REFERENCE = Path(__file__).parents[2] / "reference" / "models"
SMALLEST = ["x3d_nano", "csn_nano", "replknet3d_nano"]
# The authors' parameter counts, frames, frame strides, training and test sizes, and head windows.
PUBLISHED = {
    "x3d_xs": (3_794_274, 4, 12, 160, 182, (4, 5, 5)),
    "x3d_s": (3_794_274, 13, 6, 160, 182, (13, 5, 5)),
    "x3d_m": (3_794_274, 16, 5, 224, 256, (16, 7, 7)),
    "x3d_l": (6_153_384, 16, 5, 312, 356, (16, 10, 10)),
    "csn_r101": (22_213_776, 32, 2, 224, 256, (4, 7, 7)),
}


@pytest.fixture(params=SMALLEST)
def name(request):
    return request.param


@pytest.fixture
def model(name, randomised):
    return randomised(models.create_model(name))


@pytest.fixture
def clips():
    return synthetic_input((2, 3, 4, 32, 32), seed=2)


def test_every_video_model_has_a_clip_format():
    families = [f"{name.rpartition('_')[0]}_*" for name in SMALLEST]
    assert sorted(CLIP_FORMATS) == sorted(timm.list_models(families))


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_figures(name):
    model = timm.create_model(name, device="meta")
    found = clip_preprocessing(model)
    (window,) = [layer.window for layer in model.modules() if isinstance(layer, WindowAverage)]
    count, (_, frames, _, size) = sum(parameter.numel() for parameter in model.parameters()), found["input_size"]
    assert (count, frames, found["frame_stride"], found["training_size"], size, window) == PUBLISHED[name]


@pytest.mark.parametrize("name", ["x3d_s", "csn_r101"])
def test_official_files_give_the_authors_logits_before_and_after_folding(name, device, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    manifest, path = json.loads((REFERENCE / f"{name}.json").read_text()), tmp_path / "official.pyth"
    torch.save({"model_state": synthetic_state_dict(manifest, manifest["weight_seed"]), "epoch": 300}, path)
    model = models.create_model(name, checkpoint=path).eval().to(device)
    assert {key: list(value.shape) for key, value in model.state_dict().items()} == manifest["state_dict"]
    assert model.pretrained_cfg["url"] == manifest["checkpoint"]["url"]
    assert all(clip_preprocessing(model)[key] == manifest["preprocessing"][key] for key in ("mean", "std"))
    clip = synthetic_input(**manifest["inputs"][0])[:1].to(device)
    want = torch.from_numpy(np.load(REFERENCE / f"{name}.npz")["output"])[:1]
    with torch.no_grad():
        assert relative_error(model(clip).cpu(), want) < manifest["rel_l2_tolerance_fp32"]
        timm.utils.reparameterize_model(model, inplace=True)
        assert count_norms(model) == 0
        assert relative_error(model(clip).cpu(), want) < manifest["rel_l2_tolerance_fp32"]


def test_a_training_step_on_our_kernels_is_pytorchs(model, clips, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    model.train().to(device)
    clips, labels = torch.cat([clips, clips.flip(-1)]).to(device), torch.arange(4, device=device)

    def gradient(backend):
        model.zero_grad()
        with ops.use_backend(backend), ops.record_backends() as ran:
            F.cross_entropy(model(clips), labels).backward()
        assert ran == {backend}
        return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])

    assert relative_error(gradient("custom"), gradient("torch")) < 1e-3
    grouped = [layer for layer in model.modules() if isinstance(layer, nn.Conv3d) and layer.groups > 1]
    assert all(isinstance(layer, ops.DepthwiseConv3d) for layer in grouped)


@pytest.mark.parametrize("shape", [(1, 182, 242), (5, 45, 67), (32, 17, 9)])
def test_any_clip_gives_logits(model, shape):
    with torch.no_grad():
        logits = model(torch.randn(1, 3, *shape))
    assert logits.shape == (1, 400) and logits.isfinite().all()


def test_images_are_refused(model):
    with pytest.raises(ValueError, match=r"frames.*\(3, 3, 32, 32\)"):
        model(torch.randn(3, 3, 32, 32))


@pytest.mark.parametrize(("shape", "kernel"), [((6, 8, 9), (4, 5, 5)), ((2, 5, 9), (2, 5, 5)), ((1, 1, 1), 1)])
def test_the_heads_window_shrinks_to_fit(shape, kernel):
    x = torch.randn(2, 3, *shape)
    torch.testing.assert_close(WindowAverage((4, 5, 5))(x), F.avg_pool3d(x, kernel, stride=1))


def test_folding_twice_keeps_the_outputs_and_such_weights_load(name, model, clips, tmp_path):
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm3d):
            layer.eps = 0.3
    want = timm.layers.convert_sync_batchnorm(model).eval()(clips)
    for _ in range(2):
        model.reparameterize()
        assert relative_error(model(clips), want) < 2e-5
    assert count_norms(model) == (name == "replknet3d_nano")  # its last norm follows a sum
    torch.save(model.state_dict(), tmp_path / "folded.pth")
    loaded = models.create_model(name, checkpoint=tmp_path / "folded.pth")
    assert all(torch.equal(value, loaded.state_dict()[key]) for key, value in model.state_dict().items())


def test_timms_interface(name, model, clips):
    assert model.get_submodule(model.pretrained_cfg["classifier"]) is model.get_classifier()
    features = model.forward_features(clips)
    assert features.shape[1] == model.num_features
    assert model.forward_head(features, pre_logits=True).shape == (2, model.head_hidden_size)
    model.reset_classifier(7)
    assert model(clips).shape == (2, 7)

    groups = group_parameters(model, model.group_matcher(), reverse=True)
    layers = [model.pretrained_cfg["first_conv"], *(stage["module"] for stage in model.feature_info)]
    order = [min(group for key, group in groups.items() if key.startswith(f"{layer}.")) for layer in layers]
    order.append(groups[f"{model.pretrained_cfg['classifier']}.weight"])
    assert order == sorted(set(order))

    want = torch.autograd.grad(model(clips).square().sum(), list(model.parameters()))
    model.set_grad_checkpointing()
    torch.testing.assert_close(torch.autograd.grad(model(clips).square().sum(), list(model.parameters())), want)

    backbone = timm.create_model(name, features_only=True, out_indices=(0, 2))
    maps = backbone(clips)
    assert [(map.shape[1], 32 // map.shape[-1]) for map in maps] == [
        *zip(backbone.feature_info.channels(), backbone.feature_info.reduction(), strict=True)
    ]
    sum(map.sum() for map in maps).backward()
    assert all(parameter.grad is not None for parameter in backbone.parameters())


@pytest.mark.parametrize("through_timm", [False, True])
def test_weights_adapt_to_grey_clips_and_other_classes(name, model, clips, tmp_path, through_timm):
    torch.save({"model_state": model.state_dict()}, path := tmp_path / "weights.pth")
    source = (
        {"pretrained": True, "pretrained_cfg_overlay": {"file": str(path)}} if through_timm else {"checkpoint": path}
    )
    adapted = models.create_model(name, in_chans=1, num_classes=7, **source).eval()
    grey = clips[:, :1]
    assert adapted(grey).shape == (2, 7)
    assert relative_error(adapted.forward_features(grey), model.forward_features(grey.expand_as(clips))) < 2e-5


def test_grown_kernels_keep_the_outputs_and_their_depth(randomised, clips):
    model = randomised(models.create_model("x3d_nano"))
    want = model(clips)
    models.grow_kernels(model, 7)
    kernels = {layer.kernel_size for layer in model.modules() if isinstance(layer, ops.DepthwiseConv3d)}
    assert kernels == {(3, 7, 7), (5, 1, 1)}
    assert relative_error(model(clips), want) < 2e-5


@pytest.mark.parametrize("merged", [False, True])
def test_an_inflated_replknet_gives_the_2d_logits_on_a_still_clip(nano, images, merged, tmp_path, caplog):
    want, want_features = nano(images), nano.forward_features(images)
    if merged:
        nano.reparameterize()
    torch.save(nano.state_dict(), tmp_path / "flat.pth")
    model = models.create_model("replknet3d_nano", checkpoint=tmp_path / "flat.pth").eval()
    assert "inflated" in caplog.text
    for frames in (1, 2, 4):
        still = images[:, :, None].expand(-1, -1, frames, -1, -1)
        assert relative_error(model(still), want) < 2e-5
    assert all(relative_error(frame, want_features) < 2e-5 for frame in model.forward_features(still).unbind(2))
    model.reparameterize()
    assert relative_error(model(still), want) < 2e-5
    large = [layer.kernel_size for key, layer in model.named_modules() if key.endswith("lkb_reparam")]
    assert large == [(3, 31, 31), (3, 29, 29), (3, 27, 27), (3, 13, 13)]


def test_inflation_takes_the_shape_that_our_checkpoint_records(randomised, images, tmp_path):
    arguments = {"widths": [8, 8], "depths": [1, 1], "kernel_sizes": [7, 5], "small_images": True, "num_classes": 3}
    flat = randomised(models.create_model("replknet_nano", **arguments))
    description = models.Description("classification", "replknet_nano", arguments, ["a", "b", "c"], {}, {})
    write_safetensors(tmp_path / "flat.safetensors", flat.state_dict(), description)
    model = models.create_model("replknet3d_nano", checkpoint=tmp_path / "flat.safetensors").eval()
    assert relative_error(model(images[:, :, None].expand(-1, -1, 3, -1, -1)), flat(images)) < 2e-5


def test_fresh_large_kernels_of_the_nano_answer_to_motion_alone():
    model = models.create_model("replknet3d_nano")
    large = model.get_submodule("stages.0.blocks.0.large_kernel.lkb_origin.conv")
    moving = torch.randn(1, large.in_channels, 3, 8, 8)
    still = moving[:, :, :1].expand_as(moving)
    assert large(still)[:, :, 1].abs().max() < 1e-5 < 0.1 < large(moving)[:, :, 1].std()
    assert large.weight.count_nonzero() == large.in_channels * 27
