"""RepLKNet's fused layers against its plain ones. Without a GPU, the kernels run in the emulator."""

import copy

import pytest
import torch
import torch.nn.functional as F
from accuracy import relative_error
from emulator import GPUS, EmulatedGpu
from timm.layers import freeze_batch_norm_2d
from timm.utils import reparameterize_model
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from widekernel import models, ops
from widekernel.models.layers import fusion, matrix_product
from widekernel.ops.norm import cuda, eager

NORMS = 13  # in the network below


@pytest.fixture
def fused_calls(device, monkeypatch):
    calls, forward = [], cuda.forward
    monkeypatch.setattr(cuda, "forward", lambda *arguments: calls.append(arguments[2]) or forward(*arguments))
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    if device == "cpu":
        monkeypatch.setattr(eager, "gpu_of", lambda input: EmulatedGpu(GPUS[90]))
    return calls


@pytest.fixture
def network(device, randomised):
    torch.manual_seed(0)
    model = randomised(models.create_model("replknet_nano", widths=(8,), depths=(1,), kernel_sizes=(7,)))
    for block in model.stages[0].blocks:
        block.drop_path.drop_prob = 0.4
    return model.to(device).train()


def step(model, device, backend="auto", penalty=False, layout=torch.channels_last):
    """The logits, the buffers and the gradients."""
    torch.manual_seed(1)
    images = torch.randn(6, 3, 20, 20).to(device, memory_format=layout).requires_grad_()
    with ops.use_backend(backend):
        logits = model(images)
        loss = logits.float().square().mean()
        if penalty:
            loss = torch.autograd.grad(loss, images, create_graph=True)[0].square().sum()
        loss.backward()
    gradients = [each.grad for each in (images, *model.parameters()) if each.grad is not None]
    return [logits, *(torch.cat([each.flatten() for each in group]) for group in (model.buffers(), gradients))]


def assert_as_plain_pytorch(model, device, **options):
    plain = copy.deepcopy(model)
    for got, want in zip(step(model, device, **options), step(plain, device, "torch", **options), strict=True):
        assert relative_error(got, want) < 1e-4


@pytest.mark.parametrize("penalty", [False, True], ids=["first derivatives", "second derivatives"])
def test_every_norm_is_fused_and_the_step_is_the_same(network, device, fused_calls, penalty):
    assert_as_plain_pytorch(network, device, penalty=penalty)
    assert len(fused_calls) == NORMS
    kinds = {(problem.activation, problem.has_residual) for problem in fused_calls}
    assert kinds == {("none", False), ("none", True), ("relu", False), ("relu", True), ("gelu", False)}


def test_recomputation_and_offloading_of_activations(network, device, fused_calls):
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda tensor: tensor):
        assert_as_plain_pytorch(network, device)
    network.zero_grad()
    network.set_grad_checkpointing()
    assert_as_plain_pytorch(network, device)
    assert len(fused_calls) > 2 * NORMS


def test_a_hook_on_any_layer_sees_that_layers_own_output(network, device, fused_calls):
    def seen(name, backend):
        model, outputs = copy.deepcopy(network), []
        model.get_submodule(name).register_forward_hook(lambda _, inputs, output: outputs.append(output.clone()))
        with torch.no_grad(), ops.use_backend(backend):
            torch.manual_seed(1)
            model(torch.randn(2, 3, 12, 12).to(device, memory_format=torch.channels_last))
        return outputs

    for name, _ in network.stages[0].blocks.named_modules(prefix="stages.0.blocks"):
        (got,), (want,) = seen(name, "auto"), seen(name, "torch")
        torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-4, msg=name)


def each_norm(**attributes):
    def change(model):
        for layer in model.modules():
            if isinstance(layer, nn.BatchNorm2d):
                for name, value in attributes.items():
                    setattr(layer, name, value)

    return change


@pytest.mark.parametrize(
    "change",
    [
        nn.Module.eval,
        freeze_batch_norm_2d,
        nn.SyncBatchNorm.convert_sync_batchnorm,
        each_norm(momentum=None),
        each_norm(track_running_stats=False),
        each_norm(weight=None, bias=None),
    ],
    ids=["eval", "frozen", "synchronised", "cumulative", "untracked", "not affine"],
)
def test_other_norms_run_as_they_are(network, device, fused_calls, change):
    change(network)
    assert_as_plain_pytorch(network, device)
    assert not fused_calls


def test_another_activation_runs_as_it_is(network, device, fused_calls):
    network.stages[0].blocks[0].act, network.stages[0].blocks[1].act = nn.SiLU(), nn.GELU("tanh")
    assert_as_plain_pytorch(network, device)
    assert len(fused_calls) == NORMS - 2


def test_contiguous_input_other_backends_and_watched_calls_are_not_fused(network, device, fused_calls):
    step(network, device, layout=torch.contiguous_format)
    step(network, device, "cudnn")
    with FlopCounterMode(display=False):
        step(network, device)
    assert not fused_calls


@pytest.mark.parametrize(("name", "norms"), [("slak_nano", 3), ("unireplknet_mini", 5)])
def test_other_families_fuse_their_branches(name, norms, device, fused_calls, randomised):
    torch.manual_seed(0)
    model = randomised(models.create_model(name, widths=(8,), depths=(1,), kernel_sizes=(7,))).to(device).train()
    assert_as_plain_pytorch(model, device)
    assert len(fused_calls) == norms


@pytest.fixture
def products(device, monkeypatch):
    """Whether each matrix product took a ReLU."""
    calls, convolve = [], matrix_product.convolve

    def counted(conv, x, relu=False):
        calls.append(relu)
        return convolve(conv, x, relu)

    monkeypatch.setattr(matrix_product, "convolve", counted)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    if device == "cpu":
        monkeypatch.setattr(matrix_product, "_is_in_sixteen_bits", lambda x: True)
    return calls


@pytest.mark.parametrize(
    ("arguments", "options", "is_product"),
    [
        ((8, 24, 1), {}, True),
        ((3, 32, 3, 2, 1), {}, True),
        ((2, 32, (3, 5), (1, 3), (1, 2)), {}, True),
        ((8, 24, 1, 2), {}, True),
        ((8, 24, 3, 1, 1), {}, False),
        ((3, 32, 3), {"padding": "same"}, False),
        ((3, 32, 3, 1, 1), {"padding_mode": "reflect"}, False),
        ((3, 32, 3, 1, 1), {"dilation": 2}, False),
        ((8, 24, 1), {"groups": 2}, False),
    ],
    ids=str,
)
def test_dense_layers_as_matrix_products(arguments, options, is_product, device, products):
    torch.manual_seed(0)
    conv = nn.Conv2d(*arguments, **options).to(device)
    x = torch.randn(2, conv.in_channels, 6, 7).to(device, memory_format=torch.channels_last).requires_grad_()
    with torch.autocast(device, torch.bfloat16):
        got = fusion.convolve(conv, nn.Identity(), x, fusion.NO_TAIL)
        with torch.no_grad():
            rectified = fusion.convolve(conv, nn.Identity(), x, fusion.Tail(nn.ReLU()))
    want = conv(x)
    assert products == [False, True] * is_product
    assert got.is_contiguous(memory_format=torch.channels_last) or not is_product
    assert relative_error(got, want) < 8e-3 and relative_error(rectified, want.relu()) < 8e-3
    gradients = [torch.autograd.grad(y.float().square().sum(), (x, *conv.parameters())) for y in (got, want)]
    assert all(relative_error(*pair) < 8e-3 for pair in zip(*gradients, strict=True))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_a_products_gradient_has_the_weights_strides_and_other_backends_stay_plain(layout, device, products):
    conv = nn.Conv2d(8, 24, 1).to(device, memory_format=layout)
    x = torch.randn(2, 8, 6, 7).to(device, memory_format=torch.channels_last)
    for backend in ("torch", "cudnn", "custom"):
        assert not products
        with torch.autocast(device, torch.bfloat16), ops.use_backend(backend):
            y = fusion.convolve(conv, nn.Identity(), x, fusion.NO_TAIL)
    y.float().square().sum().backward()
    assert products and conv.weight.grad.stride() == conv.weight.stride()


@pytest.mark.parametrize(("widths", "hidden"), [((9, 36, 9), 40), ((12, 48, 12), 48), ((8, 33, 8), 40)], ids=str)
def test_odd_widths_are_filled_up_unless_a_hook_would_see_it(widths, hidden, device, products, monkeypatch):
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Linear(*widths[:2]), nn.GELU(), nn.Linear(*widths[1:])).to(device)
    x = torch.randn(2, 5, widths[0], device=device, requires_grad=True)
    want, shapes, linear = layers(x), [], F.linear
    monkeypatch.setattr(F, "linear", lambda *operands: shapes.append(operands[1].shape) or linear(*operands))
    with torch.autocast(device, torch.float16):
        got = fusion.feed_forward(*layers, x)
        layers[1].register_forward_hook(lambda *arguments: None)
        fusion.feed_forward(*layers, x)
    outer = 8 if widths[0] == 8 else 16
    assert shapes == [(hidden, outer), (outer, hidden), layers[0].weight.shape, layers[2].weight.shape]
    gradients = [torch.autograd.grad(y.float().square().sum(), (x, *layers.parameters())) for y in (got, want)]
    assert all(relative_error(*pair) < 2e-3 for pair in ((got, want), *zip(*gradients, strict=True)))
    assert all(gradient.is_contiguous() for gradient in gradients[0])


def test_a_merged_network_keeps_its_gradients_and_takes_relu_into_products_without_them(network, device, products):
    merged = reparameterize_model(network.eval())
    images = torch.randn(2, 3, 20, 20).to(device, memory_format=torch.channels_last).requires_grad_()
    want = merged(images.contiguous())
    with torch.autocast(device, torch.float16):
        products.clear()
        tracked = merged(images)
        assert products and not any(products)
        with torch.no_grad():
            untracked = merged(images)
    assert any(products) and torch.autograd.grad(tracked.sum(), images)[0].any()
    assert max(relative_error(tracked, want), relative_error(untracked, want)) < 5e-3


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_under_autocast_fusing_loses_no_accuracy(network, device, fused_calls, dtype):
    for block in network.stages[0].blocks:
        block.drop_path.drop_prob = 0  # its mask may depend on the dtype
    exact = step(copy.deepcopy(network), device, "torch")
    with torch.autocast(device, dtype):
        fused, plain = (step(copy.deepcopy(network), device, backend) for backend in ("auto", "torch"))
    assert len(fused_calls) == NORMS
    for got, baseline, want in zip(fused, plain, exact, strict=True):
        assert relative_error(got, want) < 3 * relative_error(baseline, want)
