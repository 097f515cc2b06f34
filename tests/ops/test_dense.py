"""Linear layers and 1x1 convolutions as one node. On the CPU the bias's sum runs in the emulator."""

from itertools import product

import pytest
import torch
import torch.nn.functional as F
from accuracy import relative_error
from torch import nn
from widekernel import ops
from widekernel.ops import dense
from widekernel.ops.norm import cuda, operator


@pytest.fixture(autouse=True)
def sums_at_any_size(fused_calls, monkeypatch):
    monkeypatch.setattr(cuda, "FEWEST_SUMMED", 0)
    torch.manual_seed(0)


def operands(device, axis, shape=(3, 5, 7)):
    x = torch.randn(*shape, 24, device=device).movedim(-1, axis)
    weight = torch.randn(40, 24, *[1] * (2 if axis == 1 else 0), device=device)
    return x, weight, torch.randn(40, device=device)


def definition(x, weight, bias, axis):
    return F.linear(x.movedim(axis, -1), weight.flatten(1), bias).movedim(-1, axis)


@pytest.mark.parametrize(("axis", "shape"), [(-1, (3, 5, 7)), (-1, (1,)), (1, (3, 5, 7)), (1, (3, 1, 1))], ids=str)
@pytest.mark.parametrize("twice", [False, True], ids=["once", "twice"])
def test_each_subset_of_gradients_matches_float64(axis, shape, twice, device):
    for needed in list(product([False, True], repeat=3))[1:]:
        ours = [each.requires_grad_(need) for each, need in zip(operands(device, axis, shape), needed, strict=True)]
        exact = [each.detach().double().requires_grad_(each.requires_grad) for each in ours]
        with torch.autocast(device, torch.float16):
            got = dense.attempt(*ours, axis)
        want = definition(*exact, axis)
        assert got.dtype == torch.float16 and got.stride() == want.stride() and relative_error(got, want) < 1e-3
        upstream = torch.randn(got.shape, device=device)  # not in the output's layout, if that is channels-last
        results = []
        for output, given in ((got, ours), (want, exact)):
            leaves = [each for each in given if each.requires_grad]
            first = torch.autograd.grad((output.mul_(0.25).square() * upstream).sum(), leaves, create_graph=twice)
            results.append(first)
            if twice:
                results[-1] += torch.autograd.grad(sum(each.float().square().mean() for each in first), leaves)
        assert all(relative_error(*pair) < 2e-3 for pair in zip(*results, strict=True))


def test_the_layer_itself_runs_where_the_node_would_differ(device):
    layer, x = nn.Linear(24, 40).to(device), torch.randn(6, 24, device=device)

    def is_ours(x=x):
        return "Widekernel" in type(dense.linear(layer, x).grad_fn).__name__

    assert not is_ours()
    with torch.autocast(device, torch.bfloat16):
        assert is_ours() and not is_ours(x[::2]) and not is_ours(x[:0])
        with ops.use_backend("torch"):
            assert not is_ours()
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            is_ours(x[:, :8].contiguous())
        layer.register_forward_hook(lambda *arguments: None)
        assert not is_ours()


@pytest.mark.parametrize("shape", [(700, 23), (5, 249, 3, 7), (2, 16, 4, 6, 8), (1, 1, 1, 1)], ids=str)
@pytest.mark.parametrize("channels_last", [False, True])
def test_channel_sums(shape, channels_last, device):
    form = operator.Form(shape, torch.bfloat16, channels_last and len(shape) > 2)
    gpu = operator.runtime.gpu_for(torch.empty(0, device=device).device)
    maps = gpu.empty(*form).normal_()
    want = maps.double().transpose(0, 1).flatten(1).sum(1)
    assert relative_error(cuda.channel_sums(form, torch.float32, gpu)(maps), want) < 1e-5
