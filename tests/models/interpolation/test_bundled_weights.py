import socket

import pytest
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw, ImageFont
from torchvision.transforms.functional import pil_to_tensor
from widekernel import models, ops
from widekernel.models.interpolation.interpolators import INTERPOLATORS
from widekernel.models.interpolation.motion import Residual


@pytest.fixture(scope="module", params=["sepconv_lite", "sepconv_base"])
def name(request):
    return request.param


@pytest.fixture(scope="module")
def trained(name):
    return models.create_model(name, pretrained=True).eval().requires_grad_(False)


def pan(height, width, step, time=0.5):
    """Three views of noise at many scales, the last of them `step` pixels right of the first."""
    generator = torch.Generator().manual_seed(0)
    size = (height, width + step)
    octaves = [torch.randn(1, 3, size[0] // cell + 2, size[1] // cell + 2, generator=generator) for cell in (3, 9, 40)]
    world = (0.5 + 0.08 * sum(F.interpolate(noise, size, mode="bicubic") for noise in octaves)).clamp(0, 1)
    return [world[..., left : left + width] for left in (0, round(time * step), step)]


def psnr(made, truth):
    return -10 * (made - truth).square().mean().log10().item()


def test_weights_are_bundled_and_small(name, monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", None)  # any download would fail
    for tag, file in INTERPOLATORS[name].weights.items():
        assert models.create_model(f"{name}.{tag}", pretrained=True).filters.weight.abs().max() > 0
        assert file.stat().st_size < 15e6 and f"{name}.{tag}" in (file.parent / "README.md").read_text()


def test_a_still_caption_stays_whole_over_a_fast_pan(trained):
    letters = Image.new("L", (256, 160))
    ImageDraw.Draw(letters).text((20, 100), "It stays still", font=ImageFont.load_default(32), fill=255)
    ink = pil_to_tensor(letters)[0] / 255
    first, _, second = (0.8 * frame * (1 - ink) + ink for frame in pan(160, 256, 40))
    assert 255 * (1 - trained(first, second)[..., ink == 1]).abs().mean() < 25


@pytest.mark.parametrize(("step", "time"), [(4, 0.5), (24, 0.5), (60, 0.5), (24, 0.25), (40, 0.9)])
def test_follows_a_pan_far_better_than_a_blend(trained, step, time):
    first, middle, second = pan(160, 256, step, time)
    with ops.record_backends() as ran:
        made = trained(first, second, time)
    assert ran == {"custom"}
    assert psnr(made, middle) > psnr(first.lerp(second, time), middle) + 10


def test_a_flat_ball_that_overlaps_its_earlier_place_is_not_taken_for_a_caption(trained):
    def draw(left):
        image = Image.new("RGB", (576, 384), (90, 150, 230))
        ImageDraw.Draw(image).ellipse([left, 110, left + 160, 270], (220, 40, 40))
        ImageDraw.Draw(image).ellipse([left + 50, 118, left + 110, 262], (250, 240, 210))
        return pil_to_tensor(image.reduce(3))[None] / 255

    first, middle, second = (draw(left) for left in (150, 195, 240))
    assert psnr(trained(first, second), middle) > 44


def test_activations_stay_far_below_the_range_of_fp16(name):
    model, largest = models.create_model(name, pretrained=True).eval().requires_grad_(False), []
    for layer in model.modules():
        if isinstance(layer, Residual | torch.nn.Conv2d):
            layer.register_forward_hook(lambda layer, inputs, output: largest.append(output.abs().max()))
    model(*4 * torch.rand(2, 1, 3, 96, 96, generator=torch.Generator().manual_seed(0)).round())
    assert max(largest) < torch.finfo(torch.float16).max / 8


def test_coarse_motion_is_in_pixels(trained):
    first, _, second = pan(160, 256, 24)
    motion = trained.coarse_motion(first, second)
    assert motion.shape == (1, 2, 20, 32)
    assert motion.flatten(2).median(2).values[0].tolist() == pytest.approx([-24, 0], abs=1)
    torch.testing.assert_close(trained(first, second, motion=motion), trained(first, second))


def test_a_still_frame_and_a_flat_colour_stay_as_they_are(name, trained):
    still, *_ = pan(96, 96, 0)
    assert psnr(trained(still, still), still) > 50
    flat = torch.tensor([0.1, 0.5, 1.0]).view(1, 3, 1, 1).expand(1, 3, 40, 40)
    if name == "sepconv_lite":  # its filters sum to one
        torch.testing.assert_close(trained(flat, flat), flat)
    else:  # its learned residual must not change a 10-bit level
        assert (trained(flat, flat) - flat).abs().max() < 0.5 / 1023


@pytest.mark.parametrize("shape", [(1, 3, 1, 1), (2, 3, 16, 16), (1, 3, 179, 321), (1, 3, 5, 150), (0, 3, 8, 8)])
def test_any_size(trained, shape):
    made = trained(torch.rand(shape), torch.rand(shape))
    assert made.shape == shape and made.isfinite().all()


@pytest.mark.parametrize("time", [-0.1, 1.5, float("nan"), torch.tensor([0.2, 0.4])])
def test_refuses_a_wrong_time(trained, time):
    with pytest.raises(ValueError, match="time must"):
        trained(*torch.rand(2, 1, 3, 8, 8), time)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["custom", "torch"])
@pytest.mark.parametrize(("dtype", "decibels"), [(torch.float16, 55), (torch.float32, 60)])
def test_a_gpu_agrees_with_the_cpu(name, trained, dtype, decibels, backend):
    first, _, second = (frame.repeat(2, 1, 1, 1) for frame in pan(157, 250, 24))
    on_gpu, time = models.create_model(name, pretrained=True, device="cuda", dtype=dtype), torch.tensor([0.5, 0.3])
    with ops.use_backend(backend), ops.record_backends() as ran, torch.no_grad():
        made = on_gpu(first.cuda(), second.cuda(), time)
    assert ran == {backend} and made.dtype == torch.float32
    assert psnr(made.cpu(), trained(first, second, time)) > decibels
