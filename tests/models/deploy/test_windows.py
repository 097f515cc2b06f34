import pytest
import torch
import torch.nn.functional as F
from widekernel.models.deploy import windows


def logits(model, image, *arguments):
    return torch.cat([band.clone() for band in windows.logit_bands(model, image, *arguments)], 1)


@pytest.mark.parametrize("overlap", [0, 0.25, 0.9])
@pytest.mark.parametrize("size", [(1, 1), (16, 20), (17, 21), (5, 70), (53, 41)])
def test_a_model_of_single_pixels_gives_the_same_in_windows(size, overlap):
    image, seen = torch.randn(3, *size), []
    torch.testing.assert_close(logits(lambda x: seen.append(x.shape) or 2 * x, image, (16, 20), overlap, 2), 2 * image)
    assert all(batch <= 2 and rows <= 16 and columns <= 20 for batch, _, rows, columns in seen)


def test_windows_fade_into_each_other():
    image = torch.arange(48.0).expand(1, 4, 48)
    (row, *_), *_ = logits(lambda x: x[..., :1].expand_as(x), image, (32, 32), 0.5)  # 0 in one window, 16 in the next
    torch.testing.assert_close(row, (torch.arange(48) - 15.5).clamp(0, 16))


@pytest.mark.parametrize("size", [(9, 11), (40, 31)])
def test_logits_are_resized_before_the_choice(size, monkeypatch):
    monkeypatch.setattr(windows, "_RESIZED_VALUES", 2500)
    values = torch.randn(5, 9, 11)
    expected = F.interpolate(values[None], size, mode="bilinear")[0].argmax(0)
    assert torch.equal(windows.likeliest_classes(values.split(4, 1), (9, 11), size), expected)
