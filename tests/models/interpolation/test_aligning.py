import pytest
import torch
import torch.nn.functional as F
from widekernel import models, ops
from widekernel.models.interpolation.aligning import filter_and_blend, filter_head
from widekernel.models.interpolation.motion import correlate


def test_filters_are_the_centred_output_of_the_head_plus_the_identity():
    head = filter_head(8).double()
    torch.nn.init.normal_(head.weight, std=0.1)
    aligned = torch.rand(4, 3, 6, 10, dtype=torch.float64)
    hidden = torch.randn(2, 8, 3, 5, dtype=torch.float64).to(memory_format=torch.channels_last).requires_grad_()
    time = torch.tensor([0.3, 0.5], dtype=torch.float64).view(2, 1, 1, 1)

    *filters, votes = F.pixel_shuffle(head(hidden), 2).reshape(4, 15, 6, 10).split(7, 1)
    filters = [taps - taps.mean(1, keepdim=True) + torch.eye(7)[3, :, None, None] for taps in filters]
    filtered = ops.sepconv(F.pad(aligned, (3,) * 4, mode="replicate"), *filters, backend="torch")
    want = filtered[::2].lerp(filtered[1::2], (4 * (votes[1::2] - votes[::2]) + time.logit()).sigmoid())

    got, total = filter_and_blend(aligned, hidden, head, time)
    torch.testing.assert_close((got, total), (want, votes[::2] + votes[1::2]))
    upstream = torch.randn_like(want)
    torch.testing.assert_close(*(torch.autograd.grad(each, (head.weight, hidden), upstream) for each in (got, want)))


def test_the_votes_sum_keeps_still_pixels_and_no_others():
    model = models.create_model("sepconv_lite.v1", pretrained=True).requires_grad_(False)
    scene = F.interpolate(torch.rand(1, 3, 12, 24), scale_factor=6, mode="bilinear") / 2
    first, second = scene[..., :128].clone(), scene[..., 16:].clone()
    first[..., 20:50, 60:62] = second[..., 20:50, 60:62] = 1
    torn = model(first, second)

    # The last feature becomes a constant, on which both frames vote alike.
    model.filters.weight[:, -1] = 0
    model.composer.register_forward_hook(lambda layer, inputs, hidden: hidden.index_fill(1, torch.tensor([47]), 1))
    ungated = model(first, second)
    model.filters.weight.view(2, 15, 4, 48)[:, -1, :, -1] = 1
    kept = model(first, second)
    assert torn[..., 20:50, 60:62].mean() < 0.9 and kept[..., 20:50, 60:62].min() > 0.999
    assert ((kept - ungated).abs() * ((first - second).abs().sum(1) > 0.3)).max() < 2e-3


@pytest.mark.parametrize("name", ["sepconv_lite", "sepconv_base"])
@pytest.mark.parametrize("shape", [(3, 3, 21, 30), (1, 3, 1, 1), (1, 3, 5, 76), (0, 3, 8, 8)])
def test_starts_as_a_blend_at_any_size_and_each_samples_own_time(name, shape):
    first, second, time = torch.rand(shape), torch.rand(shape), torch.rand(shape[0], 1, 1, 1)
    made = models.create_model(name)(first, second, time)
    torch.testing.assert_close(made, first.lerp(second, time), atol=1e-4, rtol=0)


def test_correlation_equals_shifted_products():
    first, second = torch.randn(2, 2, 5, 11, 19, dtype=torch.float64, requires_grad=True)
    padded = F.pad(second, (4,) * 4)
    want = torch.stack([(first * padded[..., y : y + 11, x : x + 19]).sum(1) for y in range(9) for x in range(9)], 1)
    got, upstream = correlate(first, second), torch.randn_like(want)
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(*(torch.autograd.grad(each, (first, second), upstream) for each in (got, want)))
