import socket

import pytest
import torch
import torch.nn.functional as F
from widekernel import models, ops
from widekernel.models.interpolation.interpolators import INTERPOLATORS
from widekernel.models.interpolation.motion import correlate


@pytest.fixture(scope="module")
def trained():
    return models.create_model("sepconv_lite", pretrained=True).eval().requires_grad_(False)


def pan(height, width, step, time=0.5):
    """Three views of noise at many scales, the last of them `step` pixels right of the first."""
    generator = torch.Generator().manual_seed(0)
    size = (height, width + step)
    octaves = [torch.randn(1, 3, size[0] // cell + 2, size[1] // cell + 2, generator=generator) for cell in (3, 9, 40)]
    world = (0.5 + 0.08 * sum(F.interpolate(noise, size, mode="bicubic") for noise in octaves)).clamp(0, 1)
    return [world[..., left : left + width] for left in (0, round(time * step), step)]


def psnr(made, truth):
    return -10 * (made - truth).square().mean().log10().item()


def test_weights_are_bundled_and_small(monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", None)  # any download would fail
    assert models.create_model("sepconv_lite", pretrained=True).filters.weight.abs().max() > 0
    (file,) = INTERPOLATORS["sepconv_lite"].weights.values()
    assert file.stat().st_size < 12e6 and (file.parent / "README.md").is_file()


@pytest.mark.parametrize(("step", "time"), [(4, 0.5), (24, 0.5), (60, 0.5), (24, 0.25), (40, 0.9)])
def test_follows_a_pan_far_better_than_a_blend(trained, step, time):
    first, middle, second = pan(160, 256, step, time)
    with ops.record_backends() as ran:
        made = trained(first, second, time)
    assert ran == {"custom"}
    assert psnr(made, middle) > psnr(first.lerp(second, time), middle) + 10


def test_coarse_motion_is_in_pixels(trained):
    first, _, second = pan(160, 256, 24)
    motion = trained.coarse_motion(first, second)
    assert motion.shape == (1, 2, 20, 32)
    assert motion.flatten(2).median(2).values[0].tolist() == pytest.approx([-24, 0], abs=1)
    torch.testing.assert_close(trained(first, second, motion=motion), trained(first, second))


def test_a_still_frame_and_a_flat_colour_stay_as_they_are(trained):
    still, *_ = pan(96, 96, 0)
    assert psnr(trained(still, still), still) > 50
    flat = torch.tensor([0.1, 0.5, 1.0]).view(1, 3, 1, 1).expand(1, 3, 40, 40)
    torch.testing.assert_close(trained(flat, flat), flat)


def test_starts_as_a_blend_at_each_samples_own_time():
    first, second = torch.rand(2, 3, 3, 21, 30)
    time = torch.tensor([0.1, 0.5, 0.75])
    made = models.create_model("sepconv_lite")(first, second, time)
    torch.testing.assert_close(made, first.lerp(second, time.view(3, 1, 1, 1)), atol=1e-4, rtol=0)


@pytest.mark.parametrize("shape", [(1, 3, 1, 1), (2, 3, 16, 16), (1, 3, 179, 321), (1, 3, 5, 150), (0, 3, 8, 8)])
def test_any_size(trained, shape):
    made = trained(torch.rand(shape), torch.rand(shape))
    assert made.shape == shape and made.isfinite().all()


@pytest.mark.parametrize("time", [-0.1, 1.5, float("nan"), torch.tensor([0.2, 0.4])])
def test_refuses_a_wrong_time(trained, time):
    with pytest.raises(ValueError, match="time must"):
        trained(*torch.rand(2, 1, 3, 8, 8), time)


def test_correlation_equals_shifted_products():
    first, second = torch.randn(2, 2, 5, 11, 19, dtype=torch.float64, requires_grad=True)
    padded = F.pad(second, (4,) * 4)
    want = torch.stack([(first * padded[..., y : y + 11, x : x + 19]).sum(1) for y in range(9) for x in range(9)], 1)
    got, upstream = correlate(first, second), torch.randn_like(want)
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(*(torch.autograd.grad(each, (first, second), upstream) for each in (got, want)))


@pytest.mark.gpu
def test_half_precision_weights_agree_with_the_cpu(trained):
    first, _, second = pan(160, 256, 24)
    half = models.create_model("sepconv_lite", pretrained=True, device="cuda", dtype=torch.float16)
    with ops.use_backend("custom"):
        made = half(first.cuda(), second.cuda())
    assert made.dtype == torch.float32 and psnr(made.cpu(), trained(first, second)) > 55
