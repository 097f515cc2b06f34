"""`accelerate` on other people's models: their norms are fused, and whatever worked still does."""

import copy
import pickle

import pytest
import timm
import timm.layers
import torch
import torchvision
from accuracy import relative_error
from monai.networks.blocks import mednext_block
from timm.layers.grn import GlobalResponseNorm
from torch import fx, nn
from torch.nn.utils import parametrize
from torchvision.models import mobilenetv3, resnet
from torchvision.models.feature_extraction import create_feature_extractor
from torchvision.ops import Conv2dNormActivation
from widekernel import ops
from widekernel.ops.norm import module
from widekernel.ops.runtime import graphs

LAYERS = {
    "BatchNorm2d": (lambda: nn.BatchNorm2d(8), "batch_norm"),
    "SyncBatchNorm": (lambda: nn.SyncBatchNorm(8), "batch_norm"),
    "LayerNorm": (lambda: nn.LayerNorm(6), "layer_norm"),
    "LayerNorm over two axes": (lambda: nn.LayerNorm((6, 6)), None),
    "GroupNorm": (lambda: nn.GroupNorm(2, 8), "group_norm"),
    "BatchNormAct2d": (lambda: timm.layers.BatchNormAct2d(8), "batch_norm"),
    "BatchNormAct2d with Mish": (lambda: timm.layers.BatchNormAct2d(8, act_layer=nn.Mish), "batch_norm"),
    "GroupNormAct": (lambda: timm.layers.GroupNormAct(8, 2, act_layer=nn.SiLU), "group_norm"),
    "timm's LayerNorm": (lambda: timm.layers.LayerNorm(6), "layer_norm"),
    "LayerNorm2d": (lambda: timm.layers.LayerNorm2d(8), "layer_norm"),
    "torchvision's LayerNorm2d": (lambda: torchvision.models.convnext.LayerNorm2d(8), "layer_norm"),
    "GlobalResponseNorm": (lambda: GlobalResponseNorm(8, channels_last=False), "global_response_norm"),
    "Conv2dNormActivation": (lambda: Conv2dNormActivation(8, 8), "batch_norm"),
}
# With and without an expansion, a gate and a shortcut, and with both activations.
MOBILENET_BLOCKS = [
    mobilenetv3.InvertedResidualConfig(*settings, dilation=1, width_mult=1)
    for settings in [(16, 3, 16, 16, True, "RE", 2), (16, 3, 72, 16, False, "RE", 1), (16, 5, 96, 40, True, "HS", 2)]
]
SMALL_MODELS = {
    "convnext": lambda: timm.create_model("test_convnext", depths=(1, 1, 1, 1), dims=(8,) * 4, drop_path_rate=0.5),
    "efficientnet": lambda: timm.create_model("test_efficientnet"),
    "resnet": lambda: resnet.ResNet(resnet.BasicBlock, [1, 1, 1, 1]),
    "mobilenet": lambda: mobilenetv3.MobileNetV3(MOBILENET_BLOCKS, last_channel=8),
}


def with_random_weights(model):
    for parameter in model.parameters():
        if parameter.dim() == 1:
            nn.init.normal_(parameter, 0.5)
    return model


def step(model, x):
    torch.manual_seed(1)
    x = x.detach().requires_grad_()
    output = model(x)
    gradients = torch.autograd.grad(output.sin().sum(), (x, *model.parameters()))
    return output, gradients[0], torch.cat([each.flatten() for each in (*gradients[1:], *model.buffers())])


@pytest.mark.parametrize("name", LAYERS)
def test_a_norm_is_fused_and_gives_the_same(name, device, fused_calls):
    torch.manual_seed(0)
    plain = with_random_weights(LAYERS[name][0]()).to(device)
    ours, x = pickle.loads(pickle.dumps(ops.accelerate(copy.deepcopy(plain)))), torch.randn(4, 8, 6, 6, device=device)
    assert (
        isinstance(ours, type(plain))
        and str(ours) == str(plain)
        and list(ours.state_dict()) == list(plain.state_dict())
    )
    for got, want in zip(step(ours, x), step(plain, x), strict=True):
        assert relative_error(got, want) < 1e-5
    assert [called for called, _ in fused_calls] == [LAYERS[name][1]] * bool(LAYERS[name][1])


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("name", LAYERS)
def test_a_fused_norm_has_pytorchs_dtype_and_strides_under_autocast(name, layout, device, fused_calls):
    plain, x = LAYERS[name][0]().cuda(), torch.randn(4, 8, 6, 6).to("cuda", torch.bfloat16, memory_format=layout)
    with torch.autocast("cuda", torch.bfloat16):
        got, want = ops.accelerate(copy.deepcopy(plain))(x), plain(x)
    assert (got.dtype, got.stride()) == (want.dtype, want.stride()) and relative_error(got, want) < 8e-3


def test_a_convnext_block_is_fused_with_its_drop_path(device, fused_calls):
    torch.manual_seed(0)
    plain = with_random_weights(timm.models.convnext.ConvNeXtBlock(8, drop_path=0.5)).to(device)
    x = torch.randn(4, 8, 6, 6).to(device, memory_format=torch.channels_last)
    for got, want in zip(step(ops.accelerate(copy.deepcopy(plain)), x), step(plain, x), strict=True):
        assert relative_error(got, want) < 1e-5
    assert [called for called, _ in fused_calls] == ["layer_norm", "batch_norm"]


@pytest.mark.parametrize("name", ["BatchNormAct2d", "Conv2dNormActivation"])
def test_a_hook_on_a_fused_activation_sees_its_input(name, device, fused_calls):
    layer, seen = ops.accelerate(LAYERS[name][0]().to(device)), []
    list(layer.children())[-1].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].min().item()))
    assert layer(torch.randn(4, 8, 6, 6, device=device)).min() == 0 > seen[0] and len(fused_calls) == 1


@pytest.mark.gpu
def test_a_small_norm_is_left_to_pytorch_unless_host_time_is_no_concern():
    layer, x = ops.accelerate(nn.BatchNorm2d(8).cuda(), graph=True), torch.randn(4, 8, 6, 6, device="cuda")

    def ran(backend, x):
        with ops.record_backends() as names, ops.use_backend(backend):
            layer(x)
        return names

    assert [ran("auto", x) for _ in range(3)] == [set(), set(), {"custom"}]
    assert ran("custom", x) == ran("auto", x.repeat(module.FEWEST_VALUES // x.numel() + 1, 1, 1, 1)) == {"custom"}


@pytest.mark.parametrize("name", SMALL_MODELS)
@pytest.mark.parametrize("graph", [False, True])
def test_copies_tracers_and_torchscript_still_work(name, graph):
    plain, x = SMALL_MODELS[name]().eval(), torch.randn(2, 3, 32, 32)
    ours = ops.accelerate(copy.deepcopy(plain), graph=graph)
    assert (
        type(ops.accelerate(ours, graph=graph)) is type(pickle.loads(pickle.dumps(ours))) is type(copy.deepcopy(ours))
    )
    traced = fx.symbolic_trace(ours)
    norms = [
        [each.target for each in model.graph.nodes if "bn" in each.name] for model in (traced, fx.symbolic_trace(plain))
    ]
    assert norms[0] == norms[1]
    for form in (ours, traced, torch.export.export(ours, (x,)).module(), torch.jit.script(ours)):
        torch.testing.assert_close(form(x), plain(x))


def test_a_parametrized_norm_works_and_its_parametrization_can_be_removed(device, fused_calls):
    layer, x = nn.LayerNorm(6).to(device), torch.randn(3, 6, device=device)
    want = parametrize.register_parametrization(layer, "weight", nn.Sigmoid())(x)
    torch.testing.assert_close(ops.accelerate(layer)(x), want)
    assert fused_calls and type(parametrize.remove_parametrizations(layer, "weight")) is ops.LayerNorm


class Registered(nn.Conv2d):
    def __init_subclass__(cls, name):
        super().__init_subclass__()


def changed(layer, **attributes):
    for name, value in attributes.items():
        setattr(layer, name, value)
    return layer


def depthwise(kind=nn.Conv2d, **options):
    return kind(8, 8, 3, groups=8, **options)


MAP = torch.randn(2, 8, 9, 9)


@pytest.mark.parametrize(
    ("layer", "x"),
    [
        (changed(depthwise(), stride=2, padding=1, dilation=2), MAP),
        (changed(depthwise(), stride=[2, 1]), MAP),
        (depthwise(), torch.randn(9, 9, 8).permute(2, 0, 1)[None]),
        (depthwise().to(memory_format=torch.channels_last), MAP),
        (depthwise(), MAP.contiguous(memory_format=torch.channels_last)[:1].expand(2, -1, -1, -1)),
        (depthwise(dtype=torch.cfloat), MAP.cfloat()),
        (depthwise(timm.layers.Conv2dSame).to(torch.cfloat), MAP.cfloat()),
        (depthwise(Registered), MAP),
    ],
    ids=[
        "integers",
        "list",
        "permuted image",
        "channels-last weight",
        "expanded",
        "complex",
        "complex subclass",
        "registry",
    ],
)
def test_an_unusual_layer_keeps_its_result_and_its_layout(layer, x):
    want = layer(x)
    torch.testing.assert_close(ops.accelerate(copy.deepcopy(layer), graph=True)(x), want, check_stride=True)


@pytest.fixture
def replayable_calls(monkeypatch):
    """The model of each call that comes to a `Replayer`."""
    calls, call = [], graphs.Replayer.__call__

    def noted(replayer, model, *arguments):
        calls.append(model)
        return call(replayer, model, *arguments)

    monkeypatch.setattr(graphs.Replayer, "__call__", noted)
    return calls


@pytest.mark.parametrize(
    "script", [torch.jit.script, lambda layer: torch.jit.trace(layer, MAP)], ids=["script", "trace"]
)
def test_torchscript_modules_stay_as_they_are_and_get_no_graph(script, replayable_calls):
    model = nn.Sequential(script(nn.Conv2d(8, 8, 1)), depthwise())
    want = model(MAP)
    torch.testing.assert_close(ops.accelerate(model)(MAP), want)
    assert type(model[1]) is ops.DepthwiseConv2d
    for each in (model[0], model):
        with pytest.warns(UserWarning, match="without a CUDA graph.*TorchScript"):
            ops.accelerate(each, graph=True)
    torch.testing.assert_close(model(MAP), want)
    assert not replayable_calls


@pytest.mark.parametrize(
    "trace", [fx.symbolic_trace, lambda model: create_feature_extractor(model, ["2"])], ids=["fx", "extractor"]
)
def test_a_traced_model_can_change_its_mode_and_be_recompiled_and_copied(trace, replayable_calls):
    plain = trace(nn.Sequential(depthwise(), nn.BatchNorm2d(8), nn.Dropout()))
    ours = ops.accelerate(copy.deepcopy(plain), graph=True).eval()
    want, copied = plain.eval()(MAP), copy.deepcopy(ours).eval()
    ours.recompile()
    for model in (ours, copied, ops.accelerate(ours, graph=True)):
        torch.testing.assert_close(model(MAP), want)
    assert replayable_calls == [ours, copied, ours]


@pytest.mark.parametrize(
    "make",
    [lambda: torch.compile(nn.Sequential(depthwise()), backend="eager"), lambda: depthwise(timm.layers.Conv2dSame)],
    ids=["compiled", "subclass of a convolution"],
)
def test_a_model_that_is_pickled_in_its_own_way_keeps_its_result_and_its_graph(make, replayable_calls):
    model = make()
    want = model(MAP)
    loaded = pickle.loads(pickle.dumps(ops.accelerate(model, graph=True)))
    torch.testing.assert_close(loaded(MAP), want)
    assert type(loaded) is type(model) and replayable_calls == [loaded]


def test_a_layer_that_is_made_dense_afterwards_runs_as_such():
    layer = changed(ops.accelerate(depthwise()), groups=1, weight=nn.Parameter(torch.randn(8, 8, 3, 3)))
    torch.testing.assert_close(layer(MAP), torch.conv2d(MAP, layer.weight, layer.bias))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last_3d], ids=str)
@pytest.mark.parametrize("kind", ["", "Down", "Up"])
def test_mednexts_blocks_mix_channels_last_and_keep_their_layout(kind, layout, device, fused_calls):
    torch.manual_seed(0)
    block = getattr(mednext_block, f"MedNeXt{kind}Block")(8, 8, 2, 3, use_residual_connection=True)
    exact = with_random_weights(block).double()
    ours = pickle.loads(pickle.dumps(ops.accelerate(copy.deepcopy(exact).float()))).to(device, memory_format=layout)
    x = torch.randn(2, 8, 4, 4, 6).half().to(memory_format=layout)

    def results(model, x):
        output = model(x.requires_grad_())
        upstream = torch.linspace(-1, 2, output.numel()).sin().view(output.shape).to(output)
        return output, *torch.autograd.grad(output, (x, model.conv2.weight, model.conv3.bias), upstream)

    with torch.autocast(device, torch.float16):
        got = results(ours, x.to(device, copy=True))
        assert fused_calls[0][0] == "group_norm" and fused_calls[0][1].channels_last
        ours.conv2.register_forward_hook(lambda *arguments: None)
        unfused = ours(x.to(device, torch.float32))
    assert not fused_calls[-1][1].channels_last
    assert got[0].is_contiguous(memory_format=layout) and relative_error(got[0], unfused) < 2e-3
    assert all(relative_error(a.cpu(), b) < 3e-3 for a, b in zip(got, results(exact, x.double()), strict=True))
