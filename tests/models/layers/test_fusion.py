"""The families' fused layers against their plain ones. Without a GPU, the kernels run in the emulator."""

import copy
from collections import Counter

import pytest
import torch
from accuracy import relative_error
from timm.layers import freeze_batch_norm_2d
from timm.utils import reparameterize_model
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from widekernel import models, ops
from widekernel.models.layers import matrix_product
from widekernel.ops import dense
from widekernel.ops.norm import fusion

NORMS = 12  # fused calls of the network below, whose two branches are one
ONE_BLOCK = {"widths": (8,), "depths": (1,), "drop_path_rate": 0.0}
FAMILIES = {
    "replknet_nano": (ONE_BLOCK | {"kernel_sizes": (7,)}, {"batch_norm": 11, "depthwise_branches": 1}),
    "slak_nano": (ONE_BLOCK | {"kernel_sizes": (7,)}, {"batch_norm": 1, "depthwise_branches": 1, "layer_norm": 3}),
    "unireplknet_mini": (
        ONE_BLOCK | {"kernel_sizes": (7,)},
        {"batch_norm": 2, "depthwise_branches": 1, "layer_norm": 3, "global_response_norm": 1, "squeeze_excite": 1},
    ),
    "flash_internimage_nano": (ONE_BLOCK, {"batch_norm": 1, "layer_norm": 5}),
    "x3d_nano": (ONE_BLOCK | {"depths": (2,)}, {"batch_norm": 8, "squeeze_excite": 1}),
    "csn_nano": (ONE_BLOCK | {"widths": (16,)}, {"batch_norm": 5}),
}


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
    images = torch.randn(6, 3, 24, 24).to(device, memory_format=layout)
    if any(isinstance(layer, nn.Conv3d) for layer in model.modules()):
        images = torch.stack([images, images.flip(0)], 2).contiguous()
    images.requires_grad_()
    with ops.use_backend(backend):
        logits = model(images)
        loss = logits.float().square().mean()
        if penalty:
            loss = torch.autograd.grad(loss, images, create_graph=True)[0].square().sum()
        loss.backward()
    gradients = [each.grad for each in (images, *model.parameters()) if each.grad is not None]
    buffers = [images.new_ones(1), *model.buffers()]
    return [logits, *(torch.cat([each.flatten() for each in group]) for group in (buffers, gradients))]


def assert_as_plain_pytorch(model, device, **options):
    plain = copy.deepcopy(model)
    for got, want in zip(step(model, device, **options), step(plain, device, "torch", **options), strict=True):
        assert relative_error(got, want) < 1e-4


@pytest.mark.parametrize("penalty", [False, True], ids=["first derivatives", "second derivatives"])
def test_every_norm_is_fused_and_the_step_is_the_same(network, device, fused_calls, penalty):
    assert_as_plain_pytorch(network, device, penalty=penalty)
    assert len(fused_calls) == NORMS
    assert {options.activation for _, options in fused_calls} == {"none", "relu", "gelu"}


def test_recomputation_and_offloading_of_activations(network, device, fused_calls):
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda tensor: tensor):
        assert_as_plain_pytorch(network, device)
    network.zero_grad()
    network.set_grad_checkpointing()
    assert_as_plain_pytorch(network, device)
    assert len(fused_calls) > 2 * NORMS


def family(name, device, randomised):
    torch.manual_seed(0)
    return randomised(models.create_model(name, **FAMILIES[name][0])).to(device).train()


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_fuses_its_norms(name, device, fused_calls, randomised):
    assert_as_plain_pytorch(family(name, device, randomised), device)
    assert Counter(operator for operator, _ in fused_calls) == FAMILIES[name][1]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_hook_on_any_layer_sees_that_layers_own_output(name, device, fused_calls, randomised):
    model = family(name, device, randomised)
    images = torch.randn(2, 3, 24, 24).to(device, memory_format=torch.channels_last)
    images = torch.stack([images, -images], 2).contiguous() if name.startswith(("x3d", "csn")) else images

    def seen(layers, backend):
        outputs = {}
        hooks = [
            layer.register_forward_hook(lambda layer, _, output: outputs.update({layer: output.clone()}))
            for layer in layers
        ]
        with torch.no_grad(), ops.use_backend(backend):
            torch.manual_seed(1)
            model(images)
        for hook in hooks:
            hook.remove()
        return outputs

    for layer, want in seen(list(model.stages[0].modules()), "torch").items():
        torch.testing.assert_close(seen([layer], "auto")[layer], want, rtol=1e-3, atol=1e-4, msg=str(layer))


@pytest.mark.parametrize("name", FAMILIES)
def test_the_fused_operators_survive_compilation_and_other_backends_have_none(name, device, fused_calls, randomised):
    def compiled(backend):
        model, graphs = family(name, device, randomised), []

        def keep(graph, examples):
            graphs.append(graph)
            # A graph of PyTorch's own operators, as asserted below, needs no proof that AOTAutograd can trace it.
            return graph if backend == "torch" else torch._dynamo.lookup_backend("aot_eager")(graph, examples)

        torch.compiler.reset()
        model.compile(backend=keep, fullgraph=True)
        with ops.record_backends() as ran:
            results = step(model, device, backend)
        targets = (str(node.target).split(".") for graph in graphs for node in graph.graph.nodes)
        return results, Counter(target[1] for target in targets if target[0] == "widekernel"), ran

    (results, ours, _), (wanted, theirs, ran) = compiled("auto"), compiled("torch")
    assert ours >= Counter(FAMILIES[name][1]) and not theirs and ran == {"torch"}
    assert all(relative_error(*pair) < 1e-4 for pair in zip(results, wanted, strict=True))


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
def test_norms_in_every_setting(network, device, fused_calls, change):
    change(network)
    assert_as_plain_pytorch(network, device)
    assert len(fused_calls) == (0 if change is freeze_batch_norm_2d else NORMS)


def test_another_activation_runs_as_it_is(network, device, fused_calls):
    network.stages[0].blocks[0].act, network.stages[0].blocks[1].act = nn.Mish(), nn.GELU("tanh")
    assert_as_plain_pytorch(network, device)
    assert "gelu" not in {options.activation for _, options in fused_calls}


def test_other_backends_are_not_fused_and_flops_stay_the_same(network, device, fused_calls):
    flops = []
    for backend in ("cudnn", "torch", "auto"):
        with FlopCounterMode(display=False) as counter, ops.use_backend(backend):
            network(torch.randn(2, 3, 24, 24, device=device))
        flops.append(counter.get_total_flops())
    step(network, device, "cudnn")
    assert not fused_calls and len(set(flops)) == 1


def test_features_have_the_inputs_layout_whichever_the_stages_take(network, device, fused_calls):
    for layout in (torch.contiguous_format, torch.channels_last):
        with torch.no_grad(), torch.autocast(device, torch.bfloat16):
            last, (first,) = network.forward_intermediates(torch.randn(2, 3, 24, 24).to(device, memory_format=layout))
        assert last.is_contiguous(memory_format=layout) and first.is_contiguous(memory_format=layout)
    assert all(options.channels_last for name, options in fused_calls if name == "depthwise_branches")


@pytest.fixture
def products(device, monkeypatch):
    """Whether each matrix product took a ReLU."""
    calls, product = [], matrix_product._product
    monkeypatch.setattr(matrix_product, "_product", lambda conv, x, relu: calls.append(relu) or product(conv, x, relu))
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr(fusion, "is_on_gpu", lambda x: True)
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
        got = matrix_product.convolve(conv, x)
        with torch.no_grad():
            rectified = matrix_product.convolve_relu(conv, nn.ReLU(), x)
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
            y = matrix_product.convolve(conv, x)
    y.float().square().sum().backward()
    assert products and conv.weight.grad.stride() == conv.weight.stride()


@pytest.mark.parametrize(("widths", "hidden"), [((9, 36, 9), 40), ((12, 48, 12), 48), ((8, 33, 8), 40)], ids=str)
def test_odd_widths_are_filled_up_unless_a_hook_would_see_it(widths, hidden, device, products, monkeypatch):
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Linear(*widths[:2]), nn.GELU(), nn.Linear(*widths[1:])).to(device)
    x = torch.randn(2, 5, widths[0], device=device, requires_grad=True)
    want, shapes, attempt = layers(x), [], dense.attempt
    monkeypatch.setattr(dense, "attempt", lambda *operands: shapes.append(operands[1].shape) or attempt(*operands))
    with torch.autocast(device, torch.float16):
        got = matrix_product.feed_forward(*layers, x)
        layers[1].register_forward_hook(lambda *arguments: None)
        matrix_product.feed_forward(*layers, x)
    outer = 8 if widths[0] == 8 else 16
    assert shapes == [(hidden, outer), (outer, hidden), layers[0].weight.shape, layers[2].weight.shape]
    gradients = [torch.autograd.grad(y.float().square().sum(), (x, *layers.parameters())) for y in (got, want)]
    assert all(relative_error(*pair) < 2e-3 for pair in ((got, want), *zip(*gradients, strict=True)))
    assert all(gradient.is_contiguous() for gradient in gradients[0])


def test_a_merged_network_keeps_its_gradients_and_takes_relu_into_products_without_them(
    network, device, products, fused_calls
):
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
@pytest.mark.parametrize("name", FAMILIES)
def test_under_autocast_fusing_loses_no_accuracy(name, device, fused_calls, randomised, dtype):
    network = family(name, device, randomised)
    exact = step(copy.deepcopy(network), device, "torch")
    with torch.autocast(device, dtype):
        fused, plain = (step(copy.deepcopy(network), device, backend) for backend in ("auto", "torch"))
    assert Counter(operator for operator, _ in fused_calls) == FAMILIES[name][1]
    for got, baseline, want in zip(fused, plain, exact, strict=True):
        assert relative_error(got, want) <= 3 * relative_error(baseline, want)
