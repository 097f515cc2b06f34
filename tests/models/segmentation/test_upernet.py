import copy
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from accuracy import relative_error
from reference.weights import synthetic_input, synthetic_state_dict
from timm.optim import param_groups_layer_decay
from widekernel import models, ops
from widekernel.errors import InputError, UserError
from widekernel.models.deploy.folding import count_norms
from widekernel.models.segmentation.upernet import CellAverage, resize_by_products

REFERENCE = Path(__file__).parents[2] / "reference" / "models"
OURS = ["replknet_nano", "unireplknet_mini", "slak_nano", "flash_internimage_nano"]
TIMMS = ["test_convnext", "test_resnet", "test_vit"]


def small(backbone, **arguments):
    return models.create_model(f"upernet_{backbone}", **{"num_classes": 3, "head_channels": 8} | arguments)


def save_run(model, path, **arguments):
    name, arguments = model.pretrained_cfg["architecture"], {"num_classes": 3, "head_channels": 8} | arguments
    description = models.Description("segmentation", name, arguments, ["a", "b", "c"], {"mean": [0.1] * 3}, {})
    torch.save({"state_dict": model.state_dict(), "widekernel": description.to_dict()}, path)


@pytest.mark.parametrize("name", ["upernet_unireplknet_t", "upernet_replknet_31b"])
@torch.no_grad()
def test_the_authors_file_gives_the_authors_logits(name, device, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    manifest, path = json.loads((REFERENCE / f"{name}.json").read_text()), tmp_path / "official.pth"
    torch.save({"state_dict": synthetic_state_dict(manifest, manifest["weight_seed"]), "meta": {"iter": 1}}, path)
    model = models.create_model(name, checkpoint=path).eval().to(device)
    path.unlink()  # up to 450 MB
    assert {key: list(value.shape) for key, value in model.state_dict().items()} == manifest["state_dict"]
    assert sum(parameter.numel() for parameter in model.parameters()) == manifest["num_parameters"]
    images, tolerance = synthetic_input(**manifest["inputs"][0]).to(device), manifest["rel_l2_tolerance_fp32"]
    main, auxiliary = (
        torch.from_numpy(np.load(REFERENCE / f"{name}.npz")[key]) for key in ("output", "output_auxiliary")
    )
    maps = model.forward_features(images)
    assert relative_error(model.decode_head(maps).cpu(), main) < tolerance
    assert relative_error(model.auxiliary_head(maps).cpu(), auxiliary) < tolerance
    timm.utils.reparameterize_model(model, inplace=True)
    assert count_norms(model) == 0
    assert relative_error(model(images).cpu(), F.interpolate(main, images.shape[2:], mode="bilinear")) < tolerance


@pytest.mark.parametrize(
    ("backbone", "added"),
    [
        ("slak_tiny", {f"norm{stage}.{leaf}" for stage in range(4) for leaf in ("weight", "bias")}),
        ("replknet_31l", set()),
        ("replknet_xl", {f"stages.{stage}.norm.{leaf}" for stage in range(4) for leaf in ("weight", "bias")}),
        ("flash_internimage_t", {f"levels.{stage}.blocks.0.gamma{each}" for stage in range(4) for each in (1, 2)}),
        ("flash_internimage_s", set()),
    ],
)
def test_a_backbone_gains_the_layers_of_its_authors_segmentation_model(backbone, added):
    arguments = {"depths": (1, 1, 1, 1), "device": "meta"}
    classifier = dict(models.create_model(backbone, **arguments).named_parameters()).keys()
    kept = dict(models.create_model(f"upernet_{backbone}", **arguments).backbone.named_parameters()).keys()
    assert kept - classifier == added
    assert {key.partition(".")[0] for key in classifier - kept} <= {"norm", "head", "conv_head"}


def test_flash_internimages_added_scale_multiplies_each_branch(randomised):
    block, x = randomised(small("flash_internimage_nano")).backbone.levels[0].blocks[0], torch.randn(2, 5, 6, 16)
    want = x + block.gamma1 * block.dcn(block.norm1(x).flatten(1, 2), (5, 6)).view_as(x)
    torch.testing.assert_close(block(x), want + block.gamma2 * block.mlp(block.norm2(want)))


@pytest.mark.parametrize("backbone", [*OURS, *TIMMS, "dla34"])
@pytest.mark.parametrize("batch", [1, 2])
def test_it_trains_every_parameter_at_any_size(backbone, batch):
    model, images = small(backbone), torch.randn(batch, 3, 67, 45)
    logits, auxiliary = model(images)
    assert logits.shape == auxiliary.shape == (batch, 3, 67, 45)
    (logits.square().mean() + auxiliary.square().mean()).backward()
    unused = [key for key, parameter in model.named_parameters() if parameter.grad is None]
    assert not unused or backbone == "dla34"  # timm's own has projections that it never runs
    assert model.eval()(images).shape == logits.shape


def test_the_heads_norms_are_fused_and_give_pytorchs_gradients(device, fused_calls):
    torch.manual_seed(0)
    model = small("test_resnet", drop_rate=0.0).to(device)
    maps = [
        torch.randn(4, width, 8 >> level, 8 >> level, device=device) for level, width in enumerate(model.pyramid.widths)
    ]

    def gradients():
        return torch.autograd.grad(model.decode_head(maps).square().sum(), list(model.decode_head.parameters()))

    with ops.use_backend("torch"):
        want = gradients()
    got = gradients()
    assert [(name, options.activation) for name, options in fused_calls] == [("batch_norm", "relu")] * 12
    assert relative_error(*(torch.cat([each.flatten() for each in side]) for side in (got, want))) < 1e-3


@pytest.mark.gpu
@pytest.mark.parametrize("backbone", [*OURS, "test_convnext"])
@pytest.mark.parametrize("deterministic", [False, True])
def test_it_replays_as_a_graph_under_autocast(backbone, deterministic, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.manual_seed(0)
    eager, images = small(backbone, drop_rate=0.0).cuda(), torch.randn(4, 3, 96, 128, device="cuda")
    replayed = ops.accelerate(copy.deepcopy(eager), graph=True)
    torch.use_deterministic_algorithms(deterministic)
    try:
        for _ in range(5):
            with torch.autocast("cuda", torch.bfloat16):
                got, want = replayed(images), eager(images)
            sum(each.square().mean() for each in (*got, *want)).backward()
    finally:
        torch.use_deterministic_algorithms(False)
    assert relative_error(got[0], want[0]) < 5e-2


@pytest.mark.parametrize("size", [(1, 1), (2, 5), (7, 12)])
def test_the_deterministic_pool_is_pytorchs(size, monkeypatch):
    x = torch.randn(2, 3, *size)
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    for cells in (1, 2, 3, 6):
        torch.testing.assert_close(CellAverage(cells)(x), F.adaptive_avg_pool2d(x, cells))


@pytest.mark.parametrize("backbone", [*OURS, *TIMMS])
@torch.no_grad()
def test_a_backbones_file_fills_the_backbone_and_says_so(backbone, images, tmp_path, caplog):
    classifier = models.create_model(backbone, num_classes=7).eval()
    torch.save({"model": classifier.state_dict()}, tmp_path / "weights.pth")
    model = small(backbone, checkpoint=tmp_path / "weights.pth").eval()
    given, kept = classifier.state_dict(), model.backbone.state_dict()
    assert len(given.keys() & kept.keys()) > len(given) / 2
    assert all(torch.equal(kept[key], given[key]) for key in given.keys() & kept.keys())
    assert len(caplog.records) == 1 and "only the backbone was loaded" in caplog.text


@pytest.mark.parametrize("backbone", ["slak_nano", "test_convnext"])
@torch.no_grad()
def test_our_checkpoint_rebuilds_it_grown_or_merged(backbone, randomised, images, tmp_path):
    model, path = randomised(small(backbone, grow_kernels_to=15)), tmp_path / "run.ckpt"
    for form in (model, models.merge_for_inference(model, images)):
        save_run(form, path, grow_kernels_to="checkpoint")
        loaded = models.load_model(path)
        assert relative_error(loaded(images), model(images)) < 2e-5
    assert count_norms(loaded) == 0
    assert (loaded.pretrained_cfg["label_names"], loaded.pretrained_cfg["mean"]) == (["a", "b", "c"], [0.1] * 3)
    assert torch.equal(pickle.loads(pickle.dumps(loaded))(images), loaded(images))


def test_a_fine_tuned_classifier_hands_on_its_shape(tmp_path):
    arguments = {"widths": [8, 16], "depths": [1, 1], "kernel_sizes": [7, 5], "num_classes": 2}
    description = models.Description("classification", "replknet_nano", arguments, ["a", "b"], {}, {})
    state = models.create_model("replknet_nano", **arguments).state_dict()
    torch.save({"state_dict": state, "widekernel": description.to_dict()}, tmp_path / "run.ckpt")
    model = models.create_model("upernet_replknet_nano", checkpoint=tmp_path / "run.ckpt", head_channels=8)
    assert (model.pyramid.widths, model.num_classes) == ([8, 16], 150)
    assert "num_classes" not in models.read_checkpoint(tmp_path / "run.ckpt").arguments_for("upernet_replknet_nano")


@torch.no_grad()
def test_a_whole_file_decides_the_shape_and_is_adapted(randomised, images, tmp_path, caplog):
    model, path = randomised(small("slak_nano", kernel_sizes=(9, 7, 7, 5))), tmp_path / "weights.pth"
    torch.save({"state_dict": {f"model.{key}": value for key, value in model.state_dict().items()}}, path)
    for arguments in ({}, {"auxiliary": False}):
        loaded = models.create_model("upernet_slak_nano", checkpoint=path, **arguments)
        assert torch.equal(loaded.eval()(images), model(images))
    assert loaded.train()(images).shape == (2, 3, 64, 64)
    caplog.clear()
    adapted = models.create_model("upernet_slak_nano", checkpoint=path, num_classes=5, in_chans=1).eval()
    assert adapted(images[:, :1]).shape == (2, 5, 64, 64)
    assert torch.equal(adapted.decode_head.bottleneck.conv.weight, model.decode_head.bottleneck.conv.weight)
    assert caplog.text.count("from 3 classes to 5") == 2 and "from 3 input channels to 1" in caplog.text
    with pytest.raises(InputError, match="does not fit upernet_replknet_nano"):
        models.create_model("upernet_replknet_nano", checkpoint=path)


def test_layer_decay_leaves_the_heads_and_the_output_norms_at_the_full_rate():
    model = small("unireplknet_mini")
    groups = param_groups_layer_decay(model, layer_decay=0.5, no_weight_decay_list=model.no_weight_decay())
    scale = {parameter: group["lr_scale"] for group in groups for parameter in group["params"]}
    backbone = model.backbone
    assert scale[model.decode_head.conv_seg.weight] == scale[backbone.norm0.weight] == 1
    assert scale[backbone.downsample_layers[0][0].weight] < scale[backbone.stages[3][0].gamma] == 0.5


@pytest.mark.parametrize(
    ("name", "arguments", "cause"),
    [
        ("upernet_replknet31b", {}, "unknown model 'replknet31b'; did you mean"),
        ("upernet_x3d_nano", {}, "needs an image classifier"),
        ("upernet_sepconv_lite", {}, "needs an image classifier"),
        ("upernet_mednext_s", {}, "needs an image classifier"),
        ("upernet_replknet_nano.nope", {}, "tag"),
        ("upernet_replknet_nano", {"num_classes": 0}, "num_classes"),
        ("upernet_replknet_nano", {"pretrained": True}, "no pretrained weights"),
        ("upernet_replknet_31b.ade20k", {"pretrained": True}, "1ZV1CP1KzeSdH6_wKw4ytVe9BlCGHf89s"),
    ],
)
def test_bad_requests_are_named(name, arguments, cause):
    with pytest.raises(UserError, match=cause):
        models.create_model(name, **arguments)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(("old", "new"), [((1, 1), (5, 4)), ((3, 6), (11, 11)), ((6, 6), (2, 3)), ((4, 5), (64, 80))])
def test_resizing_by_products_is_bilinear(old, new, layout, device):
    x = torch.randn(2, 3, *old, dtype=torch.float64, device=device).to(memory_format=layout).requires_grad_()
    got, want = resize_by_products(x, new), F.interpolate(x, new, mode="bilinear")
    upstream = torch.randn_like(want)
    torch.testing.assert_close(*((each, torch.autograd.grad(each, x, upstream)) for each in (got, want)))
