import argparse
import collections
import copy
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from lightning.fabric.utilities.data import AttributeDict
from omegaconf import OmegaConf
from saved_objects import History, Settings
from widekernel import models, ops
from widekernel.errors import UserError
from widekernel.models.image.replknet import LargeKernel
from yacs.config import CfgNode


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights.pth"


def load(path, **kwargs):
    return models.create_model("replknet_nano", checkpoint=path, **kwargs).eval()


def prefixed(prefix):
    return lambda state: {prefix + key: value for key, value in state.items()}


def beside(**objects):
    return lambda state: {"model": state, **objects}


WRAPPINGS = {
    "bare": lambda state: state,
    "official": lambda state: {"model": state, "epoch": 299},
    "timm": lambda state: {"state_dict": state, "arch": "replknet_nano"},
    "timm_ema": lambda state: {"state_dict": {"stale": torch.zeros(1)}, "state_dict_ema": state},
    "ddp": prefixed("module."),
    "compiled": prefixed("_orig_mod."),
    "ddp_around_compiled": lambda state: {"model": prefixed("module._orig_mod.")(state)},
    "namespace": lambda state: {"model": state, "args": argparse.Namespace(lr=4e-3, output=Path("runs"))},
    "numpy": lambda state: {"model": state, "optimizer": {"lr": np.float64(1e-3)}, "schedule": np.arange(3.0)},
    "yacs": beside(config=CfgNode({"MODEL": {"NAME": "flash", "DEPTHS": [4, 4]}})),
    "omegaconf": beside(hyper_parameters=AttributeDict(config=OmegaConf.create({"lr": 0.1, "steps": [1, 2]}))),
    "containers": beside(
        losses=collections.defaultdict(list, train=[1.0]),
        recent=collections.deque([1, 2], maxlen=5),
        history=History([3]),
        settings=Settings({Path("key"): {frozenset([1])}}),
    ),
    "inside_a_dict_subclass": lambda state: AttributeDict(state_dict=AttributeDict(state), model=CfgNode({"A": 1})),
    "only_ema": lambda state: {"model_ema": prefixed("module.")(state), "epoch": 3},
    "averaged_model": lambda state: {"model_ema": prefixed("module.")(state) | {"n_averaged": torch.tensor(9)}},
    "deepspeed": lambda state: {"module": state},
    "tutorial": lambda state: {"model_state_dict": state, "loss": torch.tensor(0.5)},
    "any_entry": lambda state: {"net": state, "best": torch.tensor(0.5), "scaler": {"scale": torch.tensor(2.0)}},
    "lightning": lambda state: {"state_dict": prefixed("model._orig_mod.")(state)},
    "nested_prefixes": prefixed("net.backbone.module."),
    "no_counters": lambda state: {key: value for key, value in state.items() if "num_batches" not in key},
}


@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_any_wrapping_loads(nano, images, path, wrapping, caplog):
    torch.save(WRAPPINGS[wrapping](nano.state_dict()), path)
    assert torch.equal(load(path)(images), nano(images))
    assert not caplog.records


def test_the_entry_that_was_taken_is_named_and_another_can_be(nano, images, path, caplog):
    average = models.create_model("replknet_nano").eval()
    torch.save({"model": nano.state_dict(), "model_ema": average.state_dict()}, path)
    assert torch.equal(load(path)(images), nano(images))
    assert "under 'model', not those under 'model_ema'" in caplog.text
    assert torch.equal(load(models.read_checkpoint(path, entry="model_ema"))(images), average(images))
    with pytest.raises(ValueError, match=r"entry 'ema' holds no weights; 'model', 'model_ema' would"):
        models.read_checkpoint(path, entry="ema")


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("test_resnet", {}), ("slak_nano", {"kernel_sizes": (9, 7, 7, 5)}), ("replknet_nano", {"in_chans": 1})],
)
def test_the_network_is_found_among_a_wrappers_other_layers(name, arguments, randomised, images, path, caplog):
    model = randomised(models.create_model(name, num_classes=5, **arguments))
    others = {"ema": models.create_model(name, **arguments), "loss": torch.nn.CrossEntropyLoss(torch.ones(5))}
    torch.save({"state_dict": torch.nn.ModuleDict(others | {"net": model}).state_dict()}, path)
    images = images[:, : arguments.get("in_chans", 3)]
    assert torch.equal(models.load_classifier(path, name).model(images), model(images))
    assert "under 'net.', and left out 'ema', 'loss'" in caplog.text


def test_a_prefix_hides_no_fault(nano, path):
    torch.save(torch.nn.ModuleDict({"student": nano, "teacher": nano}).state_dict(), path)
    with pytest.raises(ValueError, match=r"weights.pth: it holds several networks, under 'student.', 'teacher.'"):
        load(path)
    torch.save({f"model.{key}": value for key, value in nano.state_dict().items() if key != "norm.bias"}, path)
    with pytest.raises(ValueError, match=r"1 key missing \(norm.bias\)"):
        load(path)


def test_an_interpolator_loads_from_under_a_prefix(path):
    state = models.create_model("sepconv_lite", pretrained=True).state_dict()
    torch.save(prefixed("model.")(state), path)
    torch.testing.assert_close(models.create_model("sepconv_lite", checkpoint=path).state_dict(), state)


def test_safetensors_and_the_older_pytorch_format_load(nano, images, path):
    safetensors.torch.save_file(nano.state_dict(), path.with_suffix(".safetensors"))
    torch.save(WRAPPINGS["omegaconf"](nano.state_dict()), path, _use_new_zipfile_serialization=False)
    for file in (path, str(path.with_suffix(".safetensors"))):
        assert torch.equal(load(file)(images), nano(images))


@pytest.mark.parametrize("zipped", [True, False])
def test_no_code_from_a_file_runs(nano, images, path, tmp_path, zipped):
    marker = tmp_path / "ran"

    class TouchesWhenLoaded:
        def __reduce__(self):
            return open, (str(marker), "w")

    torch.save({"model": nano.state_dict(), "extra": TouchesWhenLoaded()}, path, _use_new_zipfile_serialization=zipped)
    assert torch.equal(load(path)(images), nano(images))
    assert not marker.exists()


@pytest.mark.parametrize("everything", [False, True], ids=["branches_only", "batchnorm_too"])
def test_merged_weights_load(nano, images, path, everything):
    merged = copy.deepcopy(nano)
    for layer in [merged] if everything else [layer for layer in merged.modules() if isinstance(layer, LargeKernel)]:
        layer.reparameterize()
    assert "stages.0.blocks.0.large_kernel.lkb_reparam.bias" in merged.state_dict()
    torch.save(merged.state_dict(), path)
    assert torch.equal(load(path)(images), merged(images))
    through_timm = timm.create_model("replknet_nano", pretrained=True, pretrained_cfg_overlay={"file": str(path)})
    assert torch.equal(through_timm.eval()(images), merged(images))


@pytest.mark.parametrize("classes", [7, 0])
def test_another_class_count_is_adapted_and_reported(nano, images, path, classes, caplog):
    torch.save(nano.state_dict(), path)
    model = load(path, num_classes=classes)
    assert model(images).shape == (2, classes or model.num_features)
    assert torch.equal(model.forward_features(images), nano.forward_features(images))
    assert f"from 1000 classes to {classes}" in caplog.text


def test_the_class_count_defaults_to_the_files(nano, images, path):
    nano.reset_classifier(21)
    torch.save(nano.state_dict(), path)
    assert torch.equal(load(path)(images), nano(images))


@pytest.mark.parametrize(("saved", "wanted"), [(3, 1), (1, 3)])
def test_other_input_channels_are_adapted_and_reported(randomised, images, path, saved, wanted, caplog):
    source = randomised(models.create_model("replknet_nano", in_chans=saved))
    torch.save(source.state_dict(), path)
    grey = images[:, :1]
    got, want = load(path, in_chans=wanted)(grey.repeat(1, wanted, 1, 1)), source(grey.repeat(1, saved, 1, 1))
    assert (got - want).norm() / want.norm() < 2e-5
    assert f"from {saved} input channels to {wanted}" in caplog.text


def test_a_backbone_takes_a_checkpoint(nano, images, path):
    torch.save(nano.state_dict(), path)
    got = load(path, features_only=True, out_indices=(1, 2))(images)
    torch.testing.assert_close(got, nano.forward_intermediates(images, [1, 2])[1], rtol=0, atol=0)


@pytest.mark.parametrize("suffix", [".pth", ".safetensors"])
@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_truncated_file_is_named(nano, path, suffix, kept):
    path = path.with_suffix(suffix)
    (torch.save if suffix == ".pth" else safetensors.torch.save_file)(nano.state_dict(), path)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept)])
    with pytest.raises(ValueError, match=rf"{path.name}.*truncated"):
        load(path)


def test_another_models_weights_are_summarised(path):
    torch.save(timm.create_model("test_resnet").state_dict(), path)
    with pytest.raises(ValueError, match=r"weights.pth.*\d+ keys missing \(stem.*\d+ keys unexpected \(conv1") as error:
        load(path, num_classes=7)
    assert len(str(error.value)) < 500


def test_another_width_or_one_missing_key_is_refused(nano, path):
    torch.save(nano.state_dict(), path)
    with pytest.raises(ValueError, match=r"of another shape \(stem.0.conv.weight is"):
        load(path, widths=(8, 8, 8, 8))
    torch.save({key: value for key, value in nano.state_dict().items() if key != "norm.bias"}, path)
    with pytest.raises(ValueError, match=r"1 key missing \(norm.bias\)"):
        load(path, num_classes=7)


def test_files_without_weights_are_named(path):
    with pytest.raises(FileNotFoundError, match=path.name):
        load(path)
    with pytest.raises(IsADirectoryError, match=path.parent.name):
        load(path.parent)
    for content in ({"epoch": 3}, torch.nn.Linear(2, 2)):
        torch.save(content, path)
        with pytest.raises(ValueError, match=f"{path.name} holds no"):
            load(path)


def test_pretrained_says_what_to_fetch():
    with pytest.raises(RuntimeError, match=r"drive.google.com/file/d/1PYJiMszZYNrkZOeYwjccvxX8UHMALB7z.*checkpoint="):
        models.create_model("replknet_31b.in22k", pretrained=True)
    with pytest.raises(RuntimeError, match="16jcPsPwo5rko7ojWS9k_W-svHX-iFknY"):
        timm.create_model("replknet_31l.in22k", pretrained=True)
    with pytest.raises(RuntimeError, match="replknet_nano has no pretrained weights"):
        models.create_model("replknet_nano", pretrained=True)


def test_an_unknown_name_gets_suggestions():
    with pytest.raises(ValueError, match=r"'replknet31b'.*replknet_31b"):
        models.create_model("replknet31b")


def test_a_timm_model_loads_onto_our_layers(images, path):
    original = timm.create_model("test_convnext").eval()
    torch.save(original.state_dict(), path)
    model = models.create_model("test_convnext", checkpoint=path).eval()
    assert any(isinstance(layer, ops.DepthwiseConv2d) for layer in model.modules())
    torch.testing.assert_close(model(images), original(images))


def test_tensors_without_data_are_a_user_error(path):
    torch.save(models.create_model("replknet_nano").to("meta").state_dict(), path)
    with pytest.raises(UserError, match="cannot load the tensors"):
        load(path)
