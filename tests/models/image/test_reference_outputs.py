"""Stand-in files in the authors' layout give the logits of the authors' code."""

import json
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from accuracy import relative_error
from reference.weights import synthetic_input, synthetic_state_dict
from widekernel import models

REFERENCE = Path(__file__).parents[2] / "reference" / "models"
NAMES = ["replknet_31b", "unireplknet_a", "unireplknet_t", "slak_tiny", "flash_internimage_t"]


def read_manifest(name):
    return json.loads((REFERENCE / f"{name}.json").read_text())


@pytest.mark.parametrize("name", NAMES)
def test_logits_match_before_and_after_merging(name, device, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    manifest, path = read_manifest(name), tmp_path / "official.pth"
    torch.save({"model": synthetic_state_dict(manifest, manifest["weight_seed"])}, path)
    model = models.create_model(name, checkpoint=path).eval().to(device)
    path.unlink()  # up to 320 MB
    images = synthetic_input(**manifest["inputs"][0]).to(device)
    want = torch.from_numpy(np.load(REFERENCE / f"{name}.npz")["output"])
    with torch.no_grad():
        assert relative_error(model(images).cpu(), want) < manifest["rel_l2_tolerance_fp32"]
        timm.utils.reparameterize_model(model, inplace=True)
        assert relative_error(model(images).cpu(), want) < manifest["rel_l2_tolerance_fp32"]


@pytest.mark.parametrize("name", NAMES)
def test_keys_preprocessing_and_address_are_the_authors(name):
    manifest, model = read_manifest(name), models.create_model(name, device="meta")
    assert {key: list(value.shape) for key, value in model.state_dict().items()} == manifest["state_dict"]
    got, want = timm.data.resolve_model_data_config(model), manifest["preprocessing"]
    assert (list(got["mean"]), list(got["std"]), got["interpolation"]) == (want["mean"], want["std"], "bicubic")
    assert got["input_size"][1] == want["center_crop"] == want["resize_short_side"] * got["crop_pct"]
    record = timm.get_pretrained_cfg(name)
    on_hub = f"https://huggingface.co/{record.hf_hub_id}/resolve/main/{record.hf_hub_filename}"
    assert manifest["checkpoint"]["url"] == (on_hub if record.hf_hub_id else record.origin_url)
