"""Our layers stand in for PyTorch's: by hand, through `accelerate`, and under the research kernels' names."""

import copy
import importlib
import pickle
import sys
from pathlib import Path

import pytest
import timm
import torch
import torchvision
from accuracy import assert_close_to_exact
from timm.layers import Conv2dSame, ScaledStdConv2dSame, StdConv2d
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from widekernel import ops
from widekernel.ops import compat

SETTINGS = [
    (2, {"kernel_size": 7, "padding": 3}),
    (2, {"kernel_size": (4, 3), "padding": "same", "dilation": (1, 2), "bias": False}),
    (2, {"kernel_size": 3, "padding": "valid", "stride": 2}),
    (2, {"kernel_size": 5, "padding": (2, 1), "padding_mode": "reflect"}),
    (2, {"kernel_size": 4, "padding": "same", "padding_mode": "circular"}),
    (3, {"kernel_size": (3, 5, 7), "padding": (1, 2, 3), "stride": (1, 2, 2)}),
    (3, {"kernel_size": (5, 1, 1), "padding": "same", "padding_mode": "replicate"}),
]
ATTRIBUTES = ("in_channels", "out_channels", "kernel_size", "stride", "padding", "dilation", "groups", "padding_mode")


def assert_same_on_our_kernels(ours, theirs, input, backend="custom"):
    """Both are float64."""
    results = []
    with ops.use_backend(backend), ops.record_backends() as ran:
        for model in (ours, theirs):
            output = model(input.requires_grad_())
            results.append([output, *torch.autograd.grad(output.sin().sum(), [input, *model.parameters()])])
    assert ran == {backend}
    for got, want in zip(*results, strict=True):
        assert_close_to_exact(got, want, torch.float64)


def image(channels=4, axes=2, device="cpu"):
    return torch.randn(2, channels, *(6, 9, 8)[-axes:], dtype=torch.float64, device=device)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("batched", [True, False])
@pytest.mark.parametrize(("axes", "settings"), SETTINGS, ids=str)
def test_layer_equals_pytorchs_from_the_same_seed(axes, settings, batched):
    layers = []
    for kind in (ops.DepthwiseConv2d, nn.Conv2d) if axes == 2 else (ops.DepthwiseConv3d, nn.Conv3d):
        torch.manual_seed(1)
        layers.append(kind(4, 8, groups=4, dtype=torch.float64, **settings))
    assert_same_on_our_kernels(*layers, image(axes=axes) if batched else image(axes=axes)[0])


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
@pytest.mark.parametrize(
    ("kind", "layout"), [(ops.DepthwiseConv2d, torch.channels_last), (ops.DepthwiseConv3d, torch.channels_last_3d)]
)
def test_padding_modes_keep_channels_last(kind, layout, mode):
    layer = kind(4, 4, 3, padding=1, padding_mode=mode, dtype=torch.float64)
    input = image(axes=len(layer.stride)).contiguous(memory_format=layout)
    output = layer(input)
    assert output.is_contiguous(memory_format=layout)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for other in (layer(input.contiguous()), compiled(input), torch.vmap(layer)(input[None])[0]):
        torch.testing.assert_close(other, output)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    "build",
    [
        lambda: ops.DepthwiseConv2d(4, 4, 13, padding=6),
        lambda: ops.DepthwiseConv2d(4, 8, 5, padding=2, padding_mode="reflect"),
        lambda: compat.DepthWiseConv2dImplicitGEMM(4, (7, 3)),
        lambda: compat.DepthWiseConv2dImplicitGEMM(4, 4, bias=True),
    ],
)
def test_conv2d_rebuilt_from_our_attributes(build, device):
    ours = build().to(device, torch.float64)
    theirs = nn.Conv2d(**{name: getattr(ours, name) for name in ATTRIBUTES}, bias=ours.bias is not None)
    theirs.to(device, torch.float64).load_state_dict(ours.state_dict())
    assert_same_on_our_kernels(ours, theirs, image(device=device))
    assert ours(image(device=device)).shape[2:] == image().shape[2:]


@pytest.mark.parametrize("kind", [ops.DepthwiseConv2d, ops.DepthwiseConv3d, compat.DepthwiseConv3d])
def test_layer_that_is_not_depthwise(kind):
    with pytest.raises(ValueError, match="groups must equal in_channels"):
        kind(4, 4, 3, groups=2)
    with pytest.raises(ValueError, match="out_channels"):
        kind(4, 6, 3, groups=4)


def test_half_the_channels_are_not_taken_for_a_multiplier():
    with pytest.raises(ValueError, match="input must have 8 channels"):
        ops.DepthwiseConv2d(8, 8, 3).double()(image(channels=4))


def test_accelerate_changes_only_classes():
    model = nn.Sequential(nn.Conv2d(1, 4, 1), nn.Conv2d(4, 4, 3, groups=2), nn.Conv2d(4, 8, 3, groups=4)).double()
    original, layers, parameters = copy.deepcopy(model), list(model), list(model.parameters())
    hooked = []
    model[2].register_forward_hook(lambda *_: hooked.append(True))
    assert ops.accelerate(ops.accelerate(model)) is model
    assert [type(layer) for layer in model] == [nn.Conv2d, nn.Conv2d, ops.DepthwiseConv2d]
    assert all(now is before for now, before in zip([*model, *model.parameters()], layers + parameters, strict=True))
    assert list(model.state_dict()) == list(original.state_dict())
    assert_same_on_our_kernels(model, original, image(channels=1))
    assert hooked == [True]


def test_accelerate_refuses_what_is_not_a_module():
    with pytest.raises(TypeError, match="model"):
        ops.accelerate({})


class OwnConstructor(nn.Conv3d):
    def __init__(self, channels):
        super().__init__(channels, channels, 3, groups=channels)


class OwnConvForward(nn.Conv2d):
    def _conv_forward(self, input, weight, bias):
        return nn.functional.conv2d(input, weight=weight.flip(-1), bias=bias, padding=1, groups=self.groups)


class CallsSuper(nn.Conv2d):
    def forward(self, input):
        dense = nn.functional.conv2d(input, input.new_ones(4, 4, 1, 1))
        return super().forward(dense) * 2


SUBCLASSES = {
    "Conv2dSame": lambda: Conv2dSame(4, 4, 5, stride=2, groups=4),
    "StdConv2d": lambda: StdConv2d(4, 4, 5, groups=4),
    "ScaledStdConv2dSame": lambda: ScaledStdConv2dSame(4, 4, 3, stride=2, groups=4),
    "OwnConstructor": lambda: OwnConstructor(4),
    "OwnConvForward": lambda: OwnConvForward(4, 4, 3, groups=4),
    "CallsSuper": lambda: CallsSuper(4, 4, 3, groups=4),
}


@pytest.mark.parametrize("name", SUBCLASSES)
def test_accelerated_subclass_keeps_its_behaviour(name):
    original = SUBCLASSES[name]().double()
    layer = ops.accelerate(ops.accelerate(copy.deepcopy(original)))
    assert isinstance(layer, type(original))
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for variant in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), compiled):
        assert_same_on_our_kernels(variant, original, image(axes=len(layer.kernel_size)))
    assert_same_on_our_kernels(layer, original, image(axes=len(layer.kernel_size)), backend="torch")


def test_accelerated_parametrization_works_and_can_be_removed():
    original, layer = (parametrizations.weight_norm(nn.Conv2d(4, 4, 3, groups=4).double()) for _ in range(2))
    layer.load_state_dict(original.state_dict())
    assert_same_on_our_kernels(ops.accelerate(layer), original, image())
    assert type(parametrize.remove_parametrizations(layer, "weight")) is ops.DepthwiseConv2d


MODELS = {
    "timm-convnext": lambda: timm.create_model("convnext_atto"),
    "timm-tf-efficientnet": lambda: timm.create_model("tf_efficientnet_lite0"),
    "timm-mixnet": lambda: timm.create_model("tf_mixnet_s"),
    "timm-inception-next": lambda: timm.create_model("inception_next_atto"),
    "timm-pvt": lambda: timm.create_model("pvt_v2_b0"),
    "torchvision-mobilenet": torchvision.models.mobilenet_v3_small,
    "torchvision-shufflenet": torchvision.models.shufflenet_v2_x0_5,
}


@pytest.mark.parametrize("name", MODELS)
def test_accelerate_other_peoples_models(name):
    model, images = MODELS[name]().double(), torch.randn(3, 3, 48, 40, dtype=torch.float64)
    layers = [m for m in model.modules() if isinstance(m, nn.Conv2d) and m.groups == m.in_channels > 1]
    outputs = []
    for layer in layers:
        layer.register_forward_hook(lambda _, __, output: outputs.append(output.clone()))
    with torch.no_grad():
        torch.manual_seed(0)
        want = [model(images), *outputs]
        outputs.clear()
        torch.manual_seed(0)
        with ops.use_backend("custom"), ops.record_backends() as ran:
            got = [ops.accelerate(model)(images), *outputs]
    assert ran == {"custom"}
    assert all(isinstance(layer, ops.DepthwiseConv2d) for layer in layers)
    torch.testing.assert_close(got, want)


def test_implicit_gemm_imports_as_a_top_level_module(monkeypatch):
    monkeypatch.syspath_prepend(Path(compat.__file__).parent)
    try:
        layer = importlib.import_module("depthwise_conv2d_implicit_gemm").DepthWiseConv2dImplicitGEMM(4, 31)
    finally:
        sys.modules.pop("depthwise_conv2d_implicit_gemm", None)
    assert isinstance(layer, ops.DepthwiseConv2d)
    assert (layer.padding, layer.groups, layer.bias) == ((15, 15), 4, None)


def test_compat_conv3d():
    ours = compat.DepthwiseConv3d(4, 8, 3, (1, 2, 2), 1, 1, 4).double()
    theirs = nn.Conv3d(4, 8, 3, (1, 2, 2), 1, 1, 4).double()
    theirs.load_state_dict(ours.state_dict())
    clips = image(axes=3)
    assert_same_on_our_kernels(ours, theirs, clips)
    torch.testing.assert_close(
        compat.depthwise_conv3d(clips, ours.weight, ours.bias, (1, 2, 2), 1, 1, 4), theirs(clips)
    )
    with pytest.raises(ValueError, match="groups must equal input's 4 channels"):
        compat.depthwise_conv3d(clips, ours.weight)
