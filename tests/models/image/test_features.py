"""Every way of extracting features gives the maps that `feature_info` states, in every family."""

import pytest
import timm
import torch
from timm.models import FeatureListNet, create_feature_extractor
from widekernel import models
from widekernel.errors import InputError
from widekernel.models.image.classifier import Blocks
from widekernel.models.registry import is_ours
from widekernel.models.video.clips import takes_clips

SMALLEST = [name for name in timm.list_models(["*_nano", "*_mini"]) if is_ours(name)]


def example(name):
    torch.manual_seed(0)
    return torch.randn(2, 3, *[2] * takes_clips(name), 32, 32)


def test_every_family_has_a_small_model():
    families = {timm.model_entrypoint(name).__module__ for name in timm.list_models() if is_ours(name)}
    assert {timm.model_entrypoint(name).__module__ for name in SMALLEST} == families and len(families) >= 7


@pytest.mark.parametrize("name", SMALLEST)
@pytest.mark.parametrize(
    ("feature_cls", "out_indices", "stages"),
    [
        ("getter", (2, 0), [0, 2]),
        (FeatureListNet, 2, [2, 3]),
        ("dict", (1, -1), [1, 3]),
        ("hook", (2, 0, 2), [0, 2]),
        ("fx", (3, 1, 2, 0), [0, 1, 2, 3]),
    ],
)
def test_the_maps_are_the_stages_that_feature_info_states(name, feature_cls, out_indices, stages):
    torch.manual_seed(0)
    whole = timm.create_model(name).eval()
    torch.manual_seed(0)
    backbone = timm.create_model(name, features_only=True, feature_cls=feature_cls, out_indices=out_indices).eval()
    maps, info = backbone(example(name)), backbone.feature_info
    if feature_cls == "dict":
        assert list(maps) == list(map(str, stages))
        maps = list(maps.values())
    assert [(map.shape[1], 32 // map.shape[-1]) for map in maps] == [
        *zip(info.channels(), info.reduction(), strict=True)
    ]
    torch.testing.assert_close(maps, whole.forward_intermediates(example(name), stages, intermediates_only=True))
    if feature_cls != "hook":  # which leaves the model whole
        sum(map.sum() for map in maps).backward()
        assert [key for key, parameter in backbone.named_parameters() if parameter.grad is None] == []


def test_the_names_in_feature_info_serve_torchvisions_extractor(images):
    model = timm.create_model("flash_internimage_nano", output_stride=16).eval()
    extractor = create_feature_extractor(model, [info["module"] for info in model.feature_info])
    torch.testing.assert_close(list(extractor(images).values()), model.forward_intermediates(images)[1])


@pytest.mark.parametrize("name", ["slak_nano", "x3d_nano"])
@pytest.mark.parametrize("feature_cls", ["getter", "dict", "hook"])
def test_a_backbone_checkpoints_its_gradients(name, feature_cls):
    backbone, calls = timm.create_model(name, features_only=True, feature_cls=feature_cls, out_indices=(1,)), []
    first_block = next(layer for layer in backbone.modules() if isinstance(layer, Blocks))[0]
    first_block.register_forward_pre_hook(lambda *_: calls.append(1))

    def gradients():
        maps = backbone(example(name))
        (map,) = maps.values() if feature_cls == "dict" else maps
        return torch.autograd.grad(map.square().sum(), list(first_block.parameters()))

    want = gradients()
    backbone.set_grad_checkpointing()
    torch.testing.assert_close(gradients(), want)
    assert len(calls) == 3


def test_a_grown_backbone_from_a_file_keeps_the_choice(nano, images, tmp_path):
    torch.save(nano.state_dict(), tmp_path / "weights.pth")
    arguments = {"features_only": True, "feature_cls": "dict", "out_indices": (1,), "grow_kernels_to": 33}
    backbone = models.create_model("replknet_nano", checkpoint=tmp_path / "weights.pth", **arguments).eval()
    backbone.set_grad_checkpointing()
    torch.testing.assert_close(backbone(images), {"1": nano.forward_intermediates(images)[1][1]})


@pytest.mark.parametrize(("argument", "value"), [("feature_cls", "nope"), ("out_indices", (4,)), ("out_indices", ())])
def test_bad_choices_are_named(argument, value):
    with pytest.raises(InputError, match=argument):
        timm.create_model("replknet_nano", features_only=True, **{argument: value})
