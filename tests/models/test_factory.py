"""What timm refuses is the user's mistake, and keeps its built-in type."""

import pytest
import timm
import torch
from widekernel import models
from widekernel.errors import UserError
from widekernel.models.checkpoints.records import find_record


@pytest.mark.parametrize(
    ("name", "arguments", "kind", "cause"),
    [
        ("resnet18.nope", {}, RuntimeError, "Invalid pretrained tag"),
        ("resnet18", {"act_layer": "nope"}, ValueError, "unknown name 'nope'"),
        ("nope:resnet18", {}, ValueError, "nope"),
        ("replknet_nano", {"in_chans": -1}, RuntimeError, "negative dimension"),
        ("replknet_nano", {"drop_rate": 3.0}, ValueError, "between 0 and 1"),
        ("replknet_nano", {"pretrained": True}, RuntimeError, "^replknet_nano has no pretrained weights"),
    ],
)
def test_a_refused_request_is_a_user_error(name, arguments, kind, cause):
    with pytest.raises(kind, match=cause) as caught:
        models.create_model(name, **arguments)
    assert isinstance(caught.value, UserError)


def test_an_unknown_tag_has_no_record():
    with pytest.raises(UserError, match="nope"):
        find_record("resnet18.nope")


def test_a_model_that_fails_with_its_defaults_is_no_user_error(monkeypatch):
    monkeypatch.setattr(timm, "create_model", lambda name: int("fault"))
    with pytest.raises(ValueError, match="fault") as caught:
        models.create_model("replknet_nano")
    assert not isinstance(caught.value, UserError)


def test_our_name_builds_our_model_after_another_file_takes_it_over(tmp_path):
    ours, record = timm.model_entrypoint("unireplknet_mini"), find_record("unireplknet_mini")
    torch.save(models.create_model("unireplknet_mini", num_classes=7).state_dict(), tmp_path / "weights.pth")

    def unireplknet_mini(**_):
        return torch.nn.Identity()

    with pytest.warns(UserWarning, match="Overwriting"):
        timm.models.register_model(unireplknet_mini)
    try:
        assert isinstance(timm.create_model("unireplknet_mini"), torch.nn.Identity)
        assert isinstance(models.create_model("unireplknet_mini"), models.UniRepLKNet)
        loaded = models.create_model("unireplknet_mini.untrained", checkpoint=tmp_path / "weights.pth")
        assert (loaded.num_classes, loaded.pretrained_cfg["input_size"]) == (7, record.input_size)
        with pytest.raises(UserError, match=r"tag \(nope\)"):
            models.create_model("unireplknet_mini.nope")
    finally:
        with pytest.warns(UserWarning, match="Overwriting"):
            timm.models.register_model(ours)
