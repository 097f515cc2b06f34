import copy
import io
import json
import urllib.error
import urllib.request
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from reference.weights import synthetic_input, synthetic_state_dict
from widekernel import models, ops

REFERENCE = Path(__file__).parents[2] / "reference" / "models"


@pytest.fixture(scope="module")
def official(tmp_path_factory):
    """By name: a file in the authors' layout, the model loaded from it, and the original's inputs and outputs."""
    cases = {}
    for name in ("sepconv", "sepconv_plus"):
        manifest = json.loads((REFERENCE / f"{name}.json").read_text())
        path = tmp_path_factory.mktemp(name) / "network.pytorch"
        torch.save(synthetic_state_dict(manifest, manifest["weight_seed"]), path, _use_new_zipfile_serialization=False)
        model = models.create_model(name, checkpoint=path).eval()
        cases[name] = SimpleNamespace(name=name, manifest=manifest, path=path, model=model)
    return cases


@pytest.fixture(params=["sepconv", "sepconv_plus"])
def case(request, official):
    return official[request.param]


def frames(*size):
    return [synthetic_input((1, 3, *size), seed, unit_range=True) for seed in (1, 2)]


def assert_matches_original(model, case, output="output"):
    first, second = (synthetic_input(**spec).flip(1) for spec in case.manifest["inputs"])  # the original takes BGR
    want = torch.from_numpy(np.load(REFERENCE / f"{case.name}.npz")[output]).double().flip(1)
    with torch.no_grad():
        got = model(first, second).double()
    assert got.shape == want.shape
    assert (got - want).norm() / want.norm() < case.manifest["rel_l2_tolerance_fp32"]


def assert_same_weights(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("backend", ["custom", "torch"])
def test_matches_the_original(case, backend):
    assert sum(parameter.numel() for parameter in case.model.parameters()) == case.manifest["num_parameters"]
    with ops.use_backend(backend), ops.record_backends() as ran:
        assert_matches_original(case.model, case)
    assert ran == {backend}


def test_paper_padding_matches_the_original(official):
    case = official["sepconv"]
    model = models.create_model("sepconv", checkpoint=case.path, paper_padding=True)
    assert_matches_original(model, case, "output_paper_padding")


def test_sepconv_also_loads_the_authors_newer_keys(official, tmp_path):
    model = official["sepconv"].model
    torch.save({key.replace("module", "net"): value for key, value in model.state_dict().items()}, tmp_path / "a.pth")
    assert_same_weights(models.create_model("sepconv", checkpoint=tmp_path / "a.pth"), model)


def test_the_other_models_weights_are_refused(official):
    with pytest.raises(ValueError, match=r"does not fit sepconv_plus: \d+ keys missing"):
        models.create_model("sepconv_plus", checkpoint=official["sepconv"].path)


@pytest.mark.parametrize("size", [(1, 1), (2, 37), (129, 16)])
@torch.no_grad()
def test_any_size(case, size):
    middle = case.model(*frames(*size))
    assert middle.shape == (1, 3, *size) and middle.isfinite().all()


def test_gradients_reach_every_weight_and_both_frames(case):
    inputs = [frame.requires_grad_() for frame in frames(20, 24)]
    gradients = torch.autograd.grad(case.model(*inputs).square().sum(), [*inputs, *case.model.parameters()])
    assert all(gradient.isfinite().all() and gradient.any() for gradient in gradients)


@torch.no_grad()
def test_compiles_as_one_graph(case):
    compiled = torch.compile(case.model, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(*frames(9, 12)), case.model(*frames(9, 12)))


@torch.no_grad()
def test_sepconv_plus_keeps_a_flat_colour(official):
    flat = torch.full((1, 3, 8, 8), 0.5)  # no deviation to divide by
    torch.testing.assert_close(official["sepconv_plus"].model(flat, flat), flat)


@pytest.mark.parametrize(("total", "want"), [(0.0, 0.0), (0.009, 0.0045), (-0.009, -0.0045), (-0.011, 0.5)])
@torch.no_grad()
def test_sepconv_plus_does_not_divide_by_a_vanishing_filter_sum(official, total, want):
    model = copy.deepcopy(official["sepconv_plus"].model)
    for head, filter_sum in ((model.netVerone, total), (model.netHorone, 1), (model.netVertwo, 0)):
        head.netMain[-1].weight.zero_()
        head.netMain[-1].bias.fill_(filter_sum / 51)
    flat = torch.full((1, 3, 2, 2), 0.5)
    torch.testing.assert_close(model(flat, flat), torch.full_like(flat, want))


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda x: x.numpy(), TypeError, "second must be a tensor"),
        (lambda x: x[0], ValueError, "second must be RGB frames"),
        (lambda x: x[:, :1], ValueError, "second must be RGB frames"),
        (lambda x: x[:, :, :0], ValueError, "second must be RGB frames"),
        (lambda x: x.byte(), TypeError, "second must hold floating-point values"),
        (lambda x: x[..., 1:], ValueError, "one shape"),
        (lambda x: x.double(), TypeError, "one dtype"),
        (lambda x: x.to("meta"), ValueError, "one device"),
    ],
)
def test_wrong_frames(case, spoil, error, message):
    first, second = frames(4, 4)
    with pytest.raises(error, match=message):
        case.model(first, spoil(second))


def test_wrong_names_and_arguments():
    with pytest.raises(ValueError, match="did you mean sepconv_plus"):
        models.create_model("sepconv_pluss")
    with pytest.raises(ValueError, match="unknown weights 'l2' for sepconv; it has l1, lf"):
        models.create_model("sepconv.l2")
    with pytest.raises(TypeError, match="frame interpolator and takes no num_classes"):
        models.create_model("sepconv", num_classes=10)


@pytest.fixture
def server(monkeypatch, tmp_path):
    """Stands in for the network: answers each request with `reply`, or raises it."""
    server = SimpleNamespace(requests=[], reply=b"", folder=tmp_path / "checkpoints")

    def urlopen(url, timeout):
        server.requests.append(url)
        if isinstance(server.reply, Exception):
            raise server.reply
        return io.BytesIO(server.reply)

    monkeypatch.setattr(urllib.request, "urlopen", urlopen)
    monkeypatch.setattr(torch.hub, "get_dir", lambda: str(tmp_path))
    return server


def test_pretrained_states_the_licence_and_fetches_once(case, server, caplog):
    server.reply = case.path.read_bytes()
    for _ in range(2):
        caplog.clear()
        assert_same_weights(models.create_model(case.name, pretrained=True), case.model)
        assert "may not be used commercially" in caplog.text
        assert case.manifest["source"]["repo"] in caplog.text
    assert server.requests == [case.manifest["checkpoint"]["url"]]


@pytest.mark.parametrize("fault", ["offline", "web page", "truncated", "other weights"])
def test_failed_download_names_the_address_and_leaves_nothing(official, server, fault):
    weights = official["sepconv_plus"].path.read_bytes()
    server.reply = {
        "offline": urllib.error.URLError("no route"),
        "web page": b"<html>Sign in</html>",
        "truncated": weights[:100_000],
        "other weights": weights,
    }[fault]
    with pytest.raises(RuntimeError, match=r"sepconv\.lf from http.*network-lf\.pytorch.*checkpoint=FILE"):
        models.create_model("sepconv.lf", pretrained=True)
    assert not list(server.folder.iterdir())


def test_damaged_download_says_what_to_do(server):
    server.folder.mkdir()
    (server.folder / "widekernel-sepconv_plus.paper.pth").write_bytes(b"")
    with pytest.raises(ValueError, match="Delete the file"):
        models.create_model("sepconv_plus", pretrained=True)
