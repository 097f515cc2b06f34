"""In eager mode on a GPU, `auto` leaves a small layer to PyTorch."""

import pytest
import torch
from accuracy import assert_close_to_exact
from widekernel import ops
from widekernel.ops.depthwise import module
from widekernel.ops.runtime import capture


@pytest.fixture
def is_bound_by_host(monkeypatch):
    """The rule for a meta tensor, which stands in for one on a GPU."""
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(capture, "is_under_way", lambda: False)

    def ask(shape, kernel, dtype=torch.float16, channels_last=False, **options):
        layer = getattr(ops, f"DepthwiseConv{len(shape) - 2}d")(shape[1], shape[1], kernel, device="meta", **options)
        layout = torch.channels_last if channels_last else torch.contiguous_format
        input = torch.empty(shape, dtype=dtype, device="meta", memory_format=layout)
        return module._is_bound_by_host(layer, input, layer.weight)

    return ask


@pytest.mark.parametrize(
    ("shape", "kernel", "options", "expected"),
    [
        ((8, 64, 56, 56), 7, {}, True),
        ((16, 64, 56, 56), 7, {}, False),
        ((16, 64, 56, 56), 7, {"stride": 2}, True),
        ((1, 8, 9, 9), 9, {}, False),
        ((1, 8, 9, 9), 3, {"dilation": 2}, False),
        ((128, 64, 56, 56), 3, {}, False),
        ((128, 64, 56, 56), 3, {"channels_last": True}, True),
        ((1, 8, 9, 9), 3, {"dtype": torch.float32}, True),
        ((1, 8, 9, 9), 3, {"dtype": torch.float32, "channels_last": True}, False),
        ((8, 64, 400), 31, {"padding": "causal"}, True),
        ((8, 64, 400), 51, {}, False),
    ],
    ids=str,
)
def test_which_layers_are_small(shape, kernel, options, expected, is_bound_by_host):
    assert is_bound_by_host(shape, kernel, **options) == expected


def test_it_holds_only_for_auto_and_outside_a_graph(is_bound_by_host, monkeypatch):
    assert is_bound_by_host((1, 8, 9, 9), 3)
    with ops.use_backend("custom"):
        assert not is_bound_by_host((1, 8, 9, 9), 3)
    monkeypatch.setattr(capture, "is_under_way", lambda: True)
    assert not is_bound_by_host((1, 8, 9, 9), 3)


@pytest.mark.gpu
@pytest.mark.parametrize("padding_mode", ["zeros", "reflect"])
def test_a_small_layer_gives_the_same_on_either_backend(padding_mode):
    torch.manual_seed(0)
    layer = ops.DepthwiseConv1d(8, 8, 9, padding="causal", padding_mode=padding_mode)
    input = torch.randn(2, 8, 50)
    want = layer.double()(input.double())
    layer.float().cuda()
    for asked, runs in (("auto", "torch"), ("custom", "custom")):
        with ops.use_backend(asked), ops.record_backends() as ran:
            assert_close_to_exact(layer(input.cuda()), want, torch.float32)
        assert ran == {runs}
