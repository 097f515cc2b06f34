"""`pretrained=True` against a server on this machine."""

import hashlib
import http.server
import io
import threading
from types import SimpleNamespace

import pytest
import timm
import torch
from widekernel import models
from widekernel.errors import UnavailableError
from widekernel.models.segmentation import upernet_weights

SHAPE = {"widths": (8, 8, 8, 16), "depths": (1, 1, 1, 1)}
COPIES = {
    "replknet_31b.in1k": "31B_3rdparty_in1k_20221118-fd08e268",
    "replknet_31b.in1k_384": "31B_3rdparty_in1k-384px_20221118-03a170ce",
    "replknet_31b.in22k_ft_in1k": "31B_in21k-pre_3rdparty_in1k_20221118-54ed5c46",
    "replknet_31b.in22k_ft_in1k_384": "31B_in21k-pre_3rdparty_in1k-384px_20221118-76c92b24",
    "replknet_31l.in22k_ft_in1k_384": "31L_in21k-pre_3rdparty_in1k-384px_20221118-dc3fc07c",
    "replknet_xl.meg73m_ft_in1k_320": "XL_meg73m-pre_3rdparty_in1k-320px_20221118-88259b1d",
}


@pytest.fixture
def server(monkeypatch, tmp_path):
    """Answers every request with `content`."""
    state = SimpleNamespace(content=b"", requests=[], cache=tmp_path / "hub" / "checkpoints")

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            state.requests.append(self.path)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(state.content)

        def log_message(self, *_):
            pass

    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        state.address = f"http://127.0.0.1:{running.server_port}"
        yield state
        running.shutdown()


def as_openmmlab_saves(model):
    def rename(key):
        if key.startswith("head."):
            return key.replace("head.", "head.fc.")
        return "backbone.stages.3." + key if key.startswith("norm.") else "backbone." + key

    file = io.BytesIO()
    torch.save({"state_dict": {rename(key): value for key, value in model.state_dict().items()}, "meta": {}}, file)
    return file.getvalue()


@pytest.fixture
def served(server, randomised):
    """A small RepLKNet, and the arguments that download it."""
    model = randomised(models.create_model("replknet_31b", **SHAPE))
    server.content = as_openmmlab_saves(model)
    url = f"{server.address}/replknet-31B_3rdparty_in1k_20221118-{hashlib.sha256(server.content).hexdigest()[:8]}.pth"
    return model, {"pretrained": True, "pretrained_cfg_overlay": {"url": url}, **SHAPE}


def test_the_records_name_openmmlabs_copies():
    assert timm.list_pretrained("replknet_*") == sorted(COPIES)
    for name, file in COPIES.items():
        url = timm.get_pretrained_cfg(name).url
        assert url == f"https://download.openmmlab.com/mmclassification/v0/replknet/replknet-{file}.pth"
    assert timm.get_pretrained_cfg("replknet3d_31b").url == timm.get_pretrained_cfg("replknet_31b.in1k").url


def test_it_is_fetched_once_for_every_use(served, server, images):
    model, arguments = served
    assert torch.equal(models.create_model("replknet_31b", **arguments).eval()(images), model(images))
    backbone = timm.create_model("replknet_31b", features_only=True, **arguments).eval()
    torch.testing.assert_close(backbone(images), model.forward_intermediates(images)[1], rtol=0, atol=0)
    inflated = models.create_model("replknet3d_31b", num_classes=1000, **arguments).eval()
    torch.testing.assert_close(inflated(images[:, :, None]), model(images), rtol=1e-4, atol=1e-4)
    assert len(server.requests) == 1


def test_another_class_count_is_reported_once(served, caplog):
    assert models.create_model("replknet_31b", num_classes=7, **served[1]).head.out_features == 7
    assert caplog.text.count("from 1000 classes to 7") == 1


@pytest.mark.parametrize("fault", ["other weights", "truncated", "web page"])
def test_a_file_with_another_checksum_is_refused_and_not_kept(served, server, fault):
    whole, other = server.content, as_openmmlab_saves(models.create_model("replknet_31b", **SHAPE))
    server.content = {"other weights": other, "truncated": whole[:5000], "web page": b"<html>"}[fault]
    with pytest.raises(UnavailableError, match=r"127\.0\.0\.1.* was deleted: the SHA-256 of replknet-31B"):
        models.create_model("replknet_31b", **served[1])
    assert not list(server.cache.iterdir())
    server.content = whole
    assert torch.equal(models.create_model("replknet_31b", **served[1]).head.bias, served[0].head.bias)


def test_a_broken_download_without_a_checksum_is_not_kept(server):
    server.content = b"<html>"
    with pytest.raises(UnavailableError, match="was deleted: cannot read"):
        models.create_model("x3d_xs", pretrained=True, pretrained_cfg_overlay={"url": f"{server.address}/X3D_XS.pyth"})
    assert not list(server.cache.iterdir())


def test_openmmlabs_layout_loads_as_a_checkpoint(randomised, images, tmp_path, caplog):
    model = randomised(models.create_model("replknet_nano", num_classes=7))
    (tmp_path / "weights.pth").write_bytes(as_openmmlab_saves(model))
    assert torch.equal(models.load_classifier(tmp_path / "weights.pth", "replknet_nano").model(images), model(images))
    assert not caplog.records


def test_a_folder_in_timms_layout_loads(nano, images, tmp_path):
    timm.models._hub.save_for_hf(nano, tmp_path, safe_serialization=True)
    assert torch.equal(models.create_model(f"local-dir:{tmp_path}", pretrained=True).eval()(images), nano(images))


def test_upernet_takes_the_whole_model_or_else_the_backbone_and_says_which(tmp_path, monkeypatch, caplog):
    shape = {"widths": (8, 8), "depths": (1, 1), "kernel_sizes": (7, 5)}
    monkeypatch.setattr(upernet_weights, "_NEUTRAL_ARGUMENTS", {*shape, "num_classes"})  # a small stand-in
    files = {
        "upernet_unireplknet_t_512_160k_ade20k_miou48.56.pth": ("upernet_unireplknet_t", {"head_channels": 4}),
        "unireplknet_t_in1k_224_acc83.21.pth": ("unireplknet_t", {}),
        "unireplknet_s_in1k_224_acc83.91.pth": ("unireplknet_s", {}),
    }
    saved = {name: models.create_model(name, **shape, **more).state_dict() for name, more in files.values()}
    for file, (name, _) in files.items():
        torch.save({"state_dict": saved[name]}, tmp_path / file)
    monkeypatch.setattr(timm.models._hub, "hf_hub_download", lambda repository, filename, **_: tmp_path / filename)

    def fetch(name, **arguments):
        caplog.clear()
        return models.create_model(name, pretrained=True, **shape, **arguments)

    torch.testing.assert_close(fetch("upernet_unireplknet_t").state_dict(), saved["upernet_unireplknet_t"])
    assert "took the whole model" in caplog.text
    assert fetch("upernet_unireplknet_t", num_classes=3).num_classes == 3 and "150 classes to 3" in caplog.text
    for name, arguments, backbone in (
        ("upernet_unireplknet_t.in1k", {}, "unireplknet_t"),
        ("upernet_unireplknet_t", {"head_channels": 8}, "unireplknet_t"),
        ("upernet_unireplknet_s", {}, "unireplknet_s"),
    ):
        first = fetch(name, **arguments).backbone.downsample_layers[0][0].weight
        assert torch.equal(first, saved[backbone]["downsample_layers.0.0.weight"])
        assert "only the backbone was loaded" in caplog.text
    assert "1SBHvbK4zoPSZ827F5Sp209LYIh2T7Iew" in caplog.text


def test_addresses_that_end_alike_are_cached_apart(server, monkeypatch):
    shape = {"widths": (8, 8), "depths": (1, 1), "kernel_sizes": (7, 5)}
    for name in ("slak_tiny", "slak_small"):
        entry = upernet_weights.Ade20k({"url": f"{server.address}/{name}/download"})
        monkeypatch.setitem(upernet_weights.ADE20K, f"{name}.ade20k", entry)
        state, file = models.create_model(f"upernet_{name}", head_channels=4, **shape).state_dict(), io.BytesIO()
        torch.save(state, file)
        server.content = file.getvalue()
        loaded = models.create_model(f"upernet_{name}.ade20k", pretrained=True, **shape)
        torch.testing.assert_close(loaded.state_dict(), state)
