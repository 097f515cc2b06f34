"""The 1-D and transposed layers stand in for PyTorch's, by hand and through `accelerate`, and they export."""

import copy
import io
import pickle

import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from accuracy import assert_close_to_exact, relative_error
from monai.networks.nets import MedNeXt
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from widekernel import ops

SETTINGS = [
    ("Conv1d", {"kernel_size": 7, "padding": 3}),
    ("Conv1d", {"kernel_size": 4, "padding": "same", "padding_mode": "circular", "bias": False}),
    ("ConvTranspose1d", {"kernel_size": 4, "stride": 2, "padding": 1}),
    ("ConvTranspose2d", {"kernel_size": (3, 4), "stride": 2, "output_padding": (1, 0), "dilation": (1, 2)}),
    ("ConvTranspose3d", {"kernel_size": 3, "stride": (1, 2, 2), "padding": 1, "bias": False}),
]


@pytest.fixture(autouse=True)
def _seed_and_fresh_compiler():
    torch.manual_seed(0)
    torch.compiler.reset()


def maps(axes):
    return torch.randn(2, 4, *(3, 5, 9)[-axes:], dtype=torch.float64)


def step(model, input, **options):
    input = input.detach().requires_grad_()
    output = model(input, **options)
    return [output, *torch.autograd.grad(output.sin().sum(), [input, *model.parameters()])]


def assert_same_on_our_kernels(ours, theirs, input, **options):
    with ops.use_backend("custom"), ops.record_backends() as ran:
        results = step(ours, input, **options)
    assert ran == {"custom"}
    for got, want in zip(results, step(theirs, input, **options), strict=True):
        assert_close_to_exact(got, want, torch.float64)


@pytest.mark.parametrize("out_channels", [4, 8])
@pytest.mark.parametrize(("name", "settings"), SETTINGS, ids=str)
def test_layer_equals_pytorchs_from_the_same_seed(name, settings, out_channels):
    layers = []
    for kind in (getattr(ops, f"Depthwise{name}"), getattr(nn, name)):
        torch.manual_seed(1)
        layers.append(kind(4, out_channels, groups=4, dtype=torch.float64, **settings))
    ours, theirs = layers
    converted = pickle.loads(pickle.dumps(ops.accelerate(copy.deepcopy(theirs))))
    assert type(converted) is type(ours) and str(ours) == f"Depthwise{theirs}"
    input = maps(len(ours.stride))
    for layer, x in [(ours, input), (ours, input[0]), (converted, input)]:
        assert_same_on_our_kernels(layer, theirs, x)


def test_output_size():
    theirs = nn.ConvTranspose2d(4, 4, 3, stride=2, groups=4).double()
    ours = ops.accelerate(copy.deepcopy(theirs))
    for size in [(12, 19), torch.Size([2, 4, 11, 20])]:
        assert_same_on_our_kernels(ours, theirs, maps(2), output_size=size)
    with pytest.raises(ValueError, match="valid sizes range"):
        ours(maps(2), (13, 19))


@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
def test_causal_layer(mode):
    layer, input = ops.DepthwiseConv1d(4, 8, 3, 2, "causal", 2, padding_mode=mode, dtype=torch.float64), maps(1)
    padded = F.pad(input, (4, 0), mode.replace("zeros", "constant"))
    want = F.conv1d(padded, layer.weight, layer.bias, 2, 0, 2, 4)
    torch.testing.assert_close(layer(input), want)
    torch.testing.assert_close(torch.jit.script(layer)(input), want)
    assert "padding=causal" in str(layer)


@pytest.mark.parametrize(
    ("layer", "input"),
    [
        (nn.Conv1d(4, 4, 3, groups=4), torch.randn(2, 9, 4).transpose(1, 2)),
        (nn.ConvTranspose1d(4, 4, 3, groups=4), torch.randn(2, 9, 4).transpose(1, 2)),
        (nn.ConvTranspose2d(4, 8, 3, groups=4), torch.randn(2, 5, 6, 4).permute(0, 3, 1, 2)),
        (nn.ConvTranspose2d(4, 4, 3, groups=4).to(memory_format=torch.channels_last), torch.randn(2, 4, 5, 6)),
        (nn.ConvTranspose2d(4, 8, 3, groups=4).to(memory_format=torch.channels_last), torch.randn(2, 4, 5, 6)),
        (nn.ConvTranspose2d(4, 4, 3, groups=4, dtype=torch.cfloat), torch.randn(2, 4, 5, 6).cfloat()),
    ],
    ids=["time-major", "time-major transposed", "channels-last", "its weight", "its multiplied weight", "complex"],
)
def test_a_converted_layer_keeps_its_result_and_its_layout(layer, input):
    ours = ops.accelerate(copy.deepcopy(layer))
    torch.testing.assert_close(output := ours(input), layer(input), check_stride=True)
    output.abs().sum().backward()
    assert ours.weight.grad.stride() == ours.weight.stride()


@pytest.mark.parametrize("kind", [ops.DepthwiseConv1d, ops.DepthwiseConvTranspose1d])
def test_layer_that_is_not_depthwise(kind):
    with pytest.raises(ValueError, match="groups must equal in_channels"):
        kind(4, 4, 3, groups=2)
    with pytest.raises(ValueError, match="input must have 8 channels"):
        kind(8, 8, 3).double()(maps(1))


class PadsTheLeft(nn.Conv1d):
    def forward(self, input):
        return F.conv1d(F.pad(input, (2, 0)), self.weight, self.bias, groups=self.groups)


class Trims(nn.ConvTranspose1d):
    def forward(self, input):
        return super().forward(input)[..., :-2]


class Blurs(nn.ConvTranspose2d):
    def forward(self, input):
        dense = F.conv_transpose2d(input, input.new_ones(4, 4, 1, 1))
        return F.conv_transpose2d(dense, self.weight.abs(), self.bias, 2, 1, 1, self.groups, 2)


@pytest.mark.parametrize("kind", [PadsTheLeft, Trims, Blurs])
def test_accelerated_subclass_keeps_its_behaviour(kind):
    original = kind(4, 4, 3, groups=4).double()
    layer = ops.accelerate(copy.deepcopy(original))
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for variant in (layer, pickle.loads(pickle.dumps(layer)), compiled):
        assert_same_on_our_kernels(variant, original, maps(len(layer.stride)))


class Chain(nn.Module):
    """Nothing but our operators and views, so that Inductor has no code to build."""

    def __init__(self):
        super().__init__()
        self.volume = ops.DepthwiseConvTranspose3d(4, 4, 3, 2, 1, 1, bias=False)
        self.image = ops.DepthwiseConvTranspose2d(4, 4, 2, (1, 2), bias=False)
        self.signal = ops.DepthwiseConvTranspose1d(4, 4, 4, 2, bias=False)
        self.causal = ops.DepthwiseConv1d(4, 4, 3, padding="causal", dilation=2, bias=False)

    def forward(self, volumes):
        return self.causal(self.signal(self.image(self.volume(volumes).flatten(2, 3)).flatten(2)))


def test_compiles_to_one_graph_for_all_sizes(device):
    model, counter = Chain().to(device, torch.float64), CompileCounterWithBackend("inductor")
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=counter)
    for shape in [(2, 4, 3, 5, 6), (5, 4, 2, 7, 3)]:
        assert_same_on_our_kernels(compiled, model, torch.randn(shape, dtype=torch.float64, device=device))
    assert counter.frame_count == 1


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
@pytest.mark.parametrize("tracer", ["fx", "trace", "script", "vmap"])
def test_tracers(tracer):
    model, volumes = Chain().double(), maps(3)
    tracers = {
        "fx": torch.fx.symbolic_trace,
        "trace": lambda model: torch.jit.trace(model, volumes),
        "script": torch.jit.script,
        "vmap": lambda model: lambda x: torch.vmap(model)(x[None])[0],
    }
    torch.testing.assert_close(tracers[tracer](model)(volumes), model(volumes))


def test_onnx():
    rare = ops.DepthwiseConvTranspose1d(4, 8, 3, stride=2, output_padding=2, dilation=3)
    model, file = nn.Sequential(Chain(), rare).eval(), io.BytesIO()
    free = torch.export.Dim.DYNAMIC
    program = torch.onnx.export(model, (maps(3).float(),), dynamic_shapes=[{0: free, 4: free}], verbose=False)
    file.write(program.model_proto.SerializeToString())
    session, volumes = onnxruntime.InferenceSession(file.getvalue()), torch.randn(3, 4, 3, 5, 4)
    (got,) = session.run(None, {session.get_inputs()[0].name: volumes.numpy()})
    torch.testing.assert_close(torch.from_numpy(got), model(volumes))


def test_accelerate_converts_all_of_monais_mednext(device, fused_calls):
    counts = {"blocks_down": (1,), "blocks_up": (1,), "blocks_bottleneck": 1}
    plain = MedNeXt(init_filters=4, kernel_size=5, use_residual_connection=True, **counts).to(device)
    ours, volumes = ops.accelerate(copy.deepcopy(plain)), torch.randn(2, 1, 8, 8, 8, device=device)
    depthwise = [type(layer) for layer in ours.modules() if getattr(layer, "groups", 1) > 1]
    norms = [type(layer) for layer in ours.modules() if isinstance(layer, nn.GroupNorm)]
    assert depthwise.count(ops.DepthwiseConv3d) == 4 and depthwise.count(ops.DepthwiseConvTranspose3d) == 1
    assert len(depthwise) == 5 and norms == [ops.GroupNorm] * 5
    with ops.use_backend("custom"):
        got = step(ours, volumes)
    assert [name for name, _ in fused_calls] == ["group_norm"] * 5
    want = step(plain.double(), volumes.double())
    for part in (slice(0, 1), slice(1, 2), slice(2, None)):
        assert relative_error(*(torch.cat([each.flatten() for each in run[part]]) for run in (got, want))) < 1e-4
