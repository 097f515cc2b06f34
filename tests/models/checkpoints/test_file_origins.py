"""Each way of saving weights, for files of each origin: the authors', timm's and ours."""

import argparse

import pytest
import safetensors.torch
import timm
import torch
from accuracy import relative_error
from widekernel import models, ops
from widekernel.models.checkpoints.checkpoint import write_safetensors
from yacs.config import CfgNode


def save_official(model, name, path):
    torch.save({"model": model.state_dict(), "args": argparse.Namespace(lr=4e-3), "config": CfgNode({"A": 1})}, path)


def save_with_timms_trainer(model, name, path):
    folder, optimizer = str(path.parent), torch.optim.SGD(model.parameters())
    saver = timm.utils.CheckpointSaver(model, optimizer, argparse.Namespace(model=name), checkpoint_dir=folder)
    saver.save_checkpoint(epoch=0, metric=1.0)
    (path.parent / "model_best.pth.tar").replace(path)


def save_for_timms_hub(model, name, path):
    timm.models._hub.save_for_hf(model, path.parent, safe_serialization=True)
    (path.parent / "model.safetensors").replace(path)


def describe(name):
    return models.Description("classification", name, {"num_classes": 1000}, list(map(str, range(1000))), {}, {})


def save_ours(model, name, path):
    torch.save({"state_dict": model.state_dict(), "widekernel": describe(name).to_dict()}, path)


def save_our_export(model, name, path):
    write_safetensors(path, model.state_dict(), describe(name))


@pytest.fixture(
    params=[
        ("unireplknet_mini", save_official),
        ("slak_nano", save_official),
        ("test_convnext", save_with_timms_trainer),
        ("test_efficientnet", save_for_timms_hub),
        ("test_efficientnet", save_ours),
        ("unireplknet_mini", save_our_export),
    ],
    ids=lambda param: f"{param[0]}-{param[1].__name__}",
)
def saved(request, randomised, tmp_path):
    name, save = request.param
    model, path = randomised(timm.create_model(name)), tmp_path / "weights"
    save(model, name, path)
    return name, model, path, save


def test_it_loads_merged_or_not(saved, images):
    name, model, path, save = saved
    loaded = models.create_model(name, checkpoint=path).eval()
    assert any(isinstance(layer, ops.DepthwiseConv2d) for layer in loaded.modules())
    assert relative_error(loaded(images), model(images)) < 2e-5
    save(models.merge_for_inference(model, images), name, path)
    assert relative_error(models.create_model(name, checkpoint=path).eval()(images), model(images)) < 2e-5


def test_classes_and_channels_are_adapted_and_reported(saved, images, caplog):
    name, model, path, _ = saved
    adapted, grey = models.create_model(name, checkpoint=path, num_classes=7, in_chans=1).eval(), images[:, :1]
    assert adapted(grey).shape == (2, 7)
    assert relative_error(adapted.forward_features(grey), model.forward_features(grey.repeat(1, 3, 1, 1))) < 2e-5
    assert "from 1000 classes to 7" in caplog.text and "from 3 input channels to 1" in caplog.text


def test_another_model_and_a_truncated_file_are_refused(saved):
    name, _, path, _ = saved
    with pytest.raises(ValueError, match=r"does not fit test_convnext2: \d+ keys"):
        models.create_model("test_convnext2", checkpoint=path, num_classes=7)
    path.write_bytes(path.read_bytes()[:-1000])
    with pytest.raises(ValueError, match=r"weights .*truncated"):
        models.create_model(name, checkpoint=path)


def test_branches_that_timm_merged_load(randomised, images, tmp_path):
    arguments = {"embed_dim": (16, 32), "depth": (1, 1), "legacy": False}
    model = randomised(timm.create_model("repvit_m0_9", **arguments))
    safetensors.torch.save_file(timm.utils.reparameterize_model(model).state_dict(), tmp_path / "merged.safetensors")
    loaded = models.create_model("repvit_m0_9", checkpoint=tmp_path / "merged.safetensors", **arguments).eval()
    assert relative_error(loaded(images), model(images)) < 2e-5


def test_a_norm_that_is_merely_missing_is_not_taken_for_folded(tmp_path):
    state = timm.create_model("test_efficientnet").state_dict()
    torch.save({key: value for key, value in state.items() if not key.startswith("bn1.")}, tmp_path / "weights.pth")
    with pytest.raises(ValueError, match=r"4 keys missing \(bn1"):
        models.create_model("test_efficientnet", checkpoint=tmp_path / "weights.pth")


def test_the_authors_layout_of_a_timm_family_loads(randomised, images, tmp_path, caplog):
    model = randomised(timm.create_model("test_convnext"))
    names = {"stem.": "downsample_layers.0.", "conv_dw": "dwconv", "mlp.fc": "pwconv", ".blocks.": "."}
    names |= {"head.norm": "norm", "head.fc": "head"}
    names |= {f"stages.{index}.downsample": f"downsample_layers.{index}" for index in (1, 2, 3)}
    state = model.state_dict()
    for timms, theirs in names.items():
        state = {key.replace(timms, theirs): value for key, value in state.items()}
    torch.save({"model": state}, tmp_path / "official.pth")
    loaded = models.load_classifier(tmp_path / "official.pth", "test_convnext").model
    assert relative_error(loaded(images), model(images)) < 2e-5
    assert "converted to timm's layout" in caplog.text


def test_blocks_that_were_compiled_singly_load(nano, images, tmp_path):
    state = {key.replace("stages.1.", "stages.1._orig_mod."): value for key, value in nano.state_dict().items()}
    torch.save(state, tmp_path / "weights.pth")
    assert torch.equal(
        models.create_model("replknet_nano", checkpoint=tmp_path / "weights.pth").eval()(images), nano(images)
    )


def test_slak_takes_its_strip_lengths_from_the_file(randomised, images, tmp_path):
    model = randomised(models.create_model("slak_nano", kernel_sizes=(31, 29, 27, 13)))
    save_official(model, "slak_nano", tmp_path / "weights.pth")
    assert torch.equal(
        models.create_model("slak_nano", checkpoint=tmp_path / "weights.pth").eval()(images), model(images)
    )


def test_a_download_is_unwrapped_and_checked_even_for_a_new_class_count(randomised, images, tmp_path, monkeypatch):
    shape, asked = {"widths": (8, 8), "depths": (1, 1), "kernel_sizes": (3, 13)}, []
    model = randomised(timm.create_model("unireplknet_a", **shape))
    save_official(model, "unireplknet_a", tmp_path / "weights.pth")

    def download(repository, filename, **_):
        asked.append((repository, filename))
        return tmp_path / "weights.pth"

    monkeypatch.setattr(timm.models._hub, "hf_hub_download", download)
    loaded = models.create_model("unireplknet_a", pretrained=True, num_classes=7, **shape).eval()
    assert asked == [("DingXiaoH/UniRepLKNet", "unireplknet_a_in1k_224_acc77.03.pth")]
    assert torch.equal(loaded.forward_features(images), model.forward_features(images))
    with pytest.raises(ValueError, match=r"keys missing \(stages.1.1"):
        models.create_model("unireplknet_a", pretrained=True, num_classes=7, **shape | {"depths": (1, 2)})


@pytest.mark.parametrize(
    ("name", "address"),
    [
        ("test_convnext.r160_in1k", " from https://huggingface.co/timm/test_convnext.r160_in1k"),
        ("x3d_xs", r" from https://\S+/X3D_XS.pyth"),
        ("hf-hub:owner/model", ""),
    ],
)
def test_a_failed_download_names_the_weights(name, address, tmp_path, monkeypatch):
    def offline(*_, **__):
        raise ConnectionError("no route.\n\nTry again.")

    monkeypatch.setattr(timm.models._hub, "hf_hub_download", offline)
    monkeypatch.setattr(torch.hub, "urlopen", offline)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    with pytest.raises(OSError, match=rf"weights of {name}{address}: no route. Try again. A file .* checkpoint"):
        models.create_model(name, pretrained=True)


def test_slak_says_what_to_fetch():
    with pytest.raises(RuntimeError, match=r"1Iut2f5FMS_77jGPYoUJDQzDIXOsax1u4.*checkpoint="):
        models.create_model("slak_tiny", pretrained=True)
