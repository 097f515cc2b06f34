"""`FastInference` against the model that it was made from."""

import copy

import pytest
import torch
from accuracy import relative_error
from widekernel import models, ops
from widekernel.models.deploy.folding import count_norms
from widekernel.models.devices import true_float32

FAMILIES = ["replknet_nano", "slak_nano", "unireplknet_mini", "flash_internimage_nano", "x3d_nano", "test_convnext"]


@pytest.mark.parametrize("name", FAMILIES)
@torch.no_grad()
def test_bf16_is_as_close_to_fp32_as_autocast(name, device, randomised):
    torch.manual_seed(0)
    model = randomised(models.create_model(name, num_classes=50)).to(device).eval()
    example, other = torch.randn(2, 2, 3, *[2] * name.startswith("x3d"), 32, 32, device=device)
    fast = models.FastInference(model, example, dtype=torch.bfloat16)
    batches = (other, example, other[:1])
    for batch, got in zip(batches, [fast(batch) for batch in batches], strict=True):  # none may overwrite another
        with true_float32():
            want = model(batch)
        with torch.autocast(device, torch.bfloat16):
            assert relative_error(got, want) < 3 * relative_error(model(batch), want)
        assert got.dtype == torch.float32


def test_it_is_a_merged_copy_that_follows_the_backend(nano, images, device):
    nano, images = nano.to(device).train(), images.to(device)
    before = copy.deepcopy(nano.state_dict())
    with ops.use_backend("custom"):
        fast = models.FastInference(nano, images, dtype=torch.float32)
    torch.testing.assert_close(nano.state_dict(), before, rtol=0, atol=0)
    assert nano.training and count_norms(fast.model) == 1  # the last follows no convolution
    for backend in ("custom", "torch"):
        with ops.use_backend(backend), ops.record_backends() as ran:
            got = fast(images.cpu())
        assert ran == {backend} and relative_error(got, nano.eval()(images)) < (1e-5 if device == "cpu" else 5e-3)


@torch.inference_mode()
def test_folding_works_in_inference_mode():
    model, images = models.create_model("test_resnet"), torch.randn(2, 3, 32, 32)
    assert count_norms(models.FastInference(model, images).model) == 0


def test_bad_arguments_are_named(nano, images):
    fast = models.FastInference(nano, images)
    for call, cause in (
        (lambda: fast(images.byte()), "floating-point"),
        (lambda: fast(images[0]), "4 axes"),
        (lambda: models.FastInference(nano, images[0]), "example must be a batch"),
        (lambda: models.FastInference(nano, images.to("meta")), "example is on meta"),
        (lambda: models.FastInference(nano, images, dtype=torch.int8), "dtype must be"),
        (lambda: models.FastInference(nano.half(), images), "must be in float32"),
    ):
        with pytest.raises((ValueError, TypeError), match=cause):
            call()


@pytest.mark.parametrize("precision", [None, "ieee", "tf32"])
def test_either_of_pytorchs_tf32_switches_may_be_in_use(precision, nano, images, device, monkeypatch):
    cudnn = torch.backends.cudnn
    monkeypatch.setattr(cudnn, "allow_tf32", precision != "tf32")
    if precision:
        cudnn.conv.fp32_precision = precision  # restoring the other switch undoes this
    with true_float32():
        assert cudnn.conv.fp32_precision == "ieee" and (precision or not cudnn.allow_tf32)
    assert models.FastInference(nano.to(device), images.to(device))(images).isfinite().all()
    assert cudnn.conv.fp32_precision == (precision or "tf32") and (precision or cudnn.allow_tf32)
