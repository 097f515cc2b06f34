import copy
import importlib.util
import pickle

import pytest
import torch
import torch.nn.functional as F
from accuracy import relative_error
from monai.networks.nets.mednext import MedNeXt, create_mednext
from torch import nn
from widekernel import models, ops
from widekernel.errors import UnavailableError, UserError

NARROW = {"init_filters": 4, "in_channels": 2, "out_channels": 3, "kernel_size": 3, "use_residual_connection": True}


@pytest.fixture
def volumes():
    torch.manual_seed(0)
    return torch.randn(1, 2, 16, 32, 16)


@pytest.fixture
def monais(tmp_path):
    """MONAI's small network at an eighth of its width, and its file."""
    torch.manual_seed(0)
    model = MedNeXt(deep_supervision=True, **NARROW).eval()
    torch.save({"model": model.state_dict()}, tmp_path / "model.pt")
    return model, tmp_path / "model.pt"


def depthwise(model):
    return [layer for layer in model.modules() if isinstance(layer, nn.modules.conv._ConvNd) and layer.groups > 1]


@pytest.mark.parametrize("size", "sbml")
def test_each_size_is_monais_on_our_layers(size):
    with torch.device("meta"):
        theirs = create_mednext(size, in_channels=4, out_channels=3, kernel_size=5)
    ours = models.create_model(f"mednext_{size}", in_chans=4, num_classes=3, kernel_size=5, device="meta")
    assert isinstance(ours, MedNeXt)
    assert [(key, each.shape) for key, each in ours.state_dict().items()] == [
        (key, each.shape) for key, each in theirs.state_dict().items()
    ]
    assert {type(layer) for layer in depthwise(ours)} == {ops.DepthwiseConv3d, ops.DepthwiseConvTranspose3d}
    assert ops.GroupNorm in map(type, ours.modules()) and ours.stem.weight.is_meta


def test_monais_file_gives_monais_outputs_and_gradients(monais, volumes, device, caplog, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    theirs, volumes = monais[0].train().to(device), volumes.to(device)
    ours = models.create_model("mednext_s", checkpoint=monais[1], device=device)

    def results(model):
        outputs = model(volumes)
        gradients = torch.autograd.grad(sum(each.square().mean() for each in outputs), list(model.parameters()))
        return outputs[0], torch.cat([each.flatten() for each in gradients])

    (got, gradient), (want, wanted_gradient) = results(ours), results(theirs)
    assert relative_error(got, want) < 2e-5 and relative_error(gradient, wanted_gradient) < 1e-3
    assert ours.num_classes == 3 and not caplog.records


@pytest.mark.parametrize("shape", [(1, 1, 5, 8, 3), (2, 1, 17, 9, 20), (1, 1, 13, 9)])
def test_any_size_gives_logits_of_that_size(shape):
    model = models.create_model("mednext_nano", spatial_dims=len(shape) - 2, deep_supervision=True)
    x = torch.randn(shape)
    assert [each.shape[2:] for each in model(x)] == [
        tuple(-(-side // 2**level) for side in shape[2:]) for level in range(4)
    ]
    logits = model.eval()(x)
    assert logits.shape == (shape[0], 2, *shape[2:])
    padded = F.pad(torch.cat([x, x]), [amount for side in shape[:1:-1] for amount in (0, -side % 8)])
    torch.testing.assert_close(logits, MedNeXt.forward(model, padded)[: len(x), :, *map(slice, shape[2:])])


@pytest.mark.parametrize("how", ["kernel_size", "grow_kernels_to", "grow_kernels"])
@torch.no_grad()
def test_growing_by_zeros_keeps_the_outputs(monais, volumes, how):
    model = models.create_model("mednext_s", checkpoint=monais[1], **{} if how == "grow_kernels" else {how: 5}).eval()
    if how == "grow_kernels":
        models.grow_kernels(model, 5)
    assert {layer.kernel_size for layer in depthwise(model)} == {(5, 5, 5)}
    assert relative_error(model(volumes), monais[0](volumes)) < 2e-5


@torch.no_grad()
def test_growing_by_resizing_is_upkern(monais, volumes):
    want = MedNeXt(deep_supervision=True, **NARROW | {"kernel_size": 5}).eval()
    want.load_state_dict(
        {
            key: F.interpolate(each, (5, 5, 5), mode="trilinear") if each.shape[2:] == (3, 3, 3) else each
            for key, each in monais[0].state_dict().items()
        }
    )
    model = models.create_model("mednext_s", checkpoint=monais[1], kernel_size=5, resize_kernels=True).eval()
    assert relative_error(model(volumes), want(volumes)) < 2e-5


@pytest.mark.parametrize(
    ("arguments", "original"),
    [
        ({"kernel_size": 5}, None),
        ({"grow_kernels_to": 5}, (3, 3, 3)),
        ({"grow_kernels_to": 5, "resize_kernels": True}, None),
        ({"grow_kernels_to": "checkpoint"}, (3, 3, 3)),
    ],
)
@torch.no_grad()
def test_our_checkpoint_rebuilds_it_and_knows_the_added_taps(arguments, original, randomised, tmp_path):
    model, x = randomised(models.create_model("mednext_nano", kernel_size=5)), torch.randn(1, 1, 9, 16, 8)
    description = models.Description("volume_segmentation", "mednext_nano", arguments, ["air", "bone"], {}, {})
    torch.save({"state_dict": model.state_dict(), "widekernel": description.to_dict()}, tmp_path / "run.ckpt")
    loaded = models.load_model(tmp_path / "run.ckpt")
    assert {getattr(layer, "original_kernel_size", None) for layer in depthwise(loaded)} == {original}
    assert loaded.pretrained_cfg["label_names"] == ["air", "bone"]
    for each in (loaded, copy.deepcopy(loaded), pickle.loads(pickle.dumps(loaded))):
        assert torch.equal(each(x), model(x))


def test_classes_and_channels_are_adapted_and_reported(tmp_path, caplog):
    source = models.create_model("mednext_nano", deep_supervision=True)
    torch.save({f"network.{key}": value for key, value in source.state_dict().items()}, tmp_path / "model.pt")
    model = models.create_model(
        "mednext_nano", checkpoint=tmp_path / "model.pt", in_chans=4, num_classes=8, deep_supervision=False
    )
    assert model(torch.randn(1, 4, 8, 16, 8)).shape == (1, 8, 8, 16, 8)
    assert torch.equal(model.bottleneck[0].conv1.weight, source.bottleneck[0].conv1.weight)
    assert "from 2 classes to 8" in caplog.text and "from 1 input channels to 4" in caplog.text


def test_a_missing_extra_is_one_line_with_the_command(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(UnavailableError, match=r"^MedNeXt needs MONAI: pip install 'widekernel\[medical\]'$"):
        models.create_model("mednext_s")


def test_bad_requests_are_named(monais, tmp_path):
    torch.save(models.create_model("mednext_nano", kernel_size=5).state_dict(), wide := tmp_path / "wide.pt")
    for call, cause in (
        (lambda: models.create_model("mednext_s", kernel_size=4), "kernel_size must be an odd number"),
        (lambda: models.create_model("mednext_s", num_classes=0), "num_classes"),
        (lambda: models.create_model("mednext_s", pretrained=True), "no pretrained weights"),
        (lambda: models.create_model("mednext_xl"), "did you mean mednext_"),
        (lambda: models.create_model("mednext_b", checkpoint=monais[1]), "does not fit mednext_b"),
        (lambda: models.create_model("mednext_nano", checkpoint=wide, kernel_size=3), r"5, 5, 5\], not"),
        (lambda: models.create_model("mednext_nano")(torch.zeros(1, 8, 8, 8)), r"\(batch, 1, depth, height, width\)"),
    ):
        with pytest.raises(UserError, match=cause):
            call()
