"""`checkpoints/` holds a real file of each format version. Never regenerate one: every release has to open them."""

import json
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from widekernel import models
from widekernel.models.checkpoints.checkpoint import FORMAT_VERSION

CHECKPOINTS = Path(__file__).parent


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_every_version_rebuilds_model_classes_and_preprocessing(version, images):
    model = models.load_model(CHECKPOINTS / f"version_{version}.ckpt")
    want = json.loads((CHECKPOINTS / f"version_{version}.json").read_text())
    assert model.pretrained_cfg["label_names"] == want["class_names"]
    assert json.loads(json.dumps(timm.data.resolve_model_data_config(model))) == want["preprocessing"]
    got = model(images).detach().numpy()
    assert np.linalg.norm(got - want["logits"]) / np.linalg.norm(want["logits"]) < 2e-5


@pytest.fixture
def edited(tmp_path):
    def save(edit):
        content = torch.load(CHECKPOINTS / "version_1.ckpt", weights_only=True)
        edit(content)
        torch.save(content, tmp_path / "edited.ckpt")
        return tmp_path / "edited.ckpt"

    return save


def test_entries_added_by_a_later_release_are_ignored(edited):
    assert models.load_model(edited(lambda content: content["widekernel"].update(later=1))).num_classes == 10


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda content: content["widekernel"].update(format_version=FORMAT_VERSION + 1), "upgrade widekernel"),
        (lambda content: content["widekernel"].pop("format_version"), "no format_version"),
        (lambda content: content["widekernel"].pop("class_names"), "lacks class_names"),
        (lambda content: content.pop("widekernel"), "does not say for which model"),
    ],
)
def test_an_unusable_description_is_explained(edited, edit, message):
    with pytest.raises(ValueError, match=f"edited.ckpt.*{message}"):
        models.load_model(edited(edit))


def test_a_new_head_does_not_inherit_the_class_names():
    model = models.create_model("replknet_nano", checkpoint=CHECKPOINTS / "version_1.ckpt", num_classes=3)
    assert model.num_classes == 3 and "label_names" not in model.pretrained_cfg
