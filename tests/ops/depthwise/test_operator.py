"""Depthwise convolution with the rest of PyTorch: autograd, autocast, tracers, streams and graphs."""

import itertools
import re

import pytest
import torch
import torch.nn.functional as F
from accuracy import assert_close_to_exact
from depthwise_cases import CASES, Case
from depthwise_runs import assert_exact, assert_runs_exactly, convolve, run
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode
from widekernel import ops
from widekernel.ops import layout
from widekernel.ops.depthwise import operator
from widekernel.ops.depthwise.dispatch import Convolution

LARGE = Case("13x13", (3, 8, 14, 12), 13)
VIDEO = Case("3x3x3", (2, 8, 3, 6, 5), 3)
TINY = [
    Case("odd", (2, 2, 4, 3), 5),
    Case("even-same", (1, 2, 3, 4), (2, 4), padding="same"),
    Case("all-at-once", (2, 2, 5, 4), (2, 3), stride=(2, 1), padding=(1, 2), dilation=(1, 2), multiplier=2),
    Case("3d", (1, 2, 3, 3, 2), (2, 3, 1), stride=(1, 2, 1)),
]
AWKWARD = ("1x1-map", "one-channel-multiplied", "even-kernel-same", "all-at-once-3d")

each_layout = pytest.mark.parametrize("channels_last", [False, True], ids=["contiguous", "channels_last"])


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


@pytest.fixture(autouse=True)
def _fresh_compiler_and_no_tf32():
    torch.compiler.reset()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


class Watcher(TorchDispatchMode):
    """Any dispatch mode sends calls through the registered operators."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "widekernel":
            self.seen.append(func)
        return func(*args, **(kwargs or {}))


def operator_calls(case, dtype, channels_last, device, backend="custom"):
    input, weight, bias, grad_output = (
        None if tensor is None else tensor.requires_grad_() for tensor in case.tensors(dtype, channels_last, device)
    )
    g = case.geometry()
    options = (g.stride, None if case.padding == "same" else g.padding, g.dilation, channels_last, backend)
    return [
        (operator.forward, (input, weight, bias, *options)),
        (operator.input_gradient, (grad_output, weight, g.input_shape, *options)),
        (operator.weight_gradient, (input, grad_output, g.kernel, *options)),
    ]


@each_layout
@each(CASES)
def test_fake_tensors_agree_with_the_kernels(case, channels_last):
    for function, operands in operator_calls(case, torch.float32, channels_last, "cpu"):
        real = function(*operands)
        fake = function(*(each.to("meta") if isinstance(each, torch.Tensor) else each for each in operands))
        assert (real.shape, real.stride(), real.dtype) == (fake.shape, fake.stride(), fake.dtype)


@pytest.mark.parametrize(
    ("case", "device"),
    [
        *(pytest.param(case, "cpu", id=case.name) for case in CASES if case.name in AWKWARD),
        pytest.param(LARGE, "cuda", id="cuda", marks=pytest.mark.gpu),
    ],
)
def test_opcheck(case, device):
    for function, operands in operator_calls(case, torch.float32, case.name != "even-kernel-same", device):
        torch.library.opcheck(function, operands)


@pytest.mark.parametrize("backend", ["custom", "torch"])
@each_layout
@each([LARGE, VIDEO])
def test_registered_operators(case, channels_last, backend, device):
    with Watcher() as watcher:
        assert_runs_exactly(case, torch.float32, channels_last, device, backend)
    assert watcher.seen == [operator.forward, operator.input_gradient, operator.weight_gradient]


@pytest.mark.parametrize("watched", [False, True], ids=["eager", "registered"])
@pytest.mark.parametrize("wanted", list(itertools.product([False, True], repeat=3))[1:], ids=str)
def test_computes_only_the_gradients_asked_for(wanted, watched, device, monkeypatch):
    passes = []

    def counted(name, original):
        return lambda *operands: passes.append(name) or original(*operands)

    for name in ("input_gradient", "weight_gradient"):
        monkeypatch.setattr(Convolution, name, counted(name, getattr(Convolution, name)))
    tensors = LARGE.tensors(torch.float32, device=device)
    operands = [tensor.requires_grad_(flag) for tensor, flag in zip(tensors, wanted, strict=False)]
    with Watcher() if watched else torch.enable_grad():
        convolve(LARGE, *operands, "custom").backward(tensors.grad_output)
    assert passes == list(itertools.compress(["input_gradient", "weight_gradient"], wanted))
    for operand, want in zip(operands, LARGE.exact(tensors)[1:], strict=True):
        if operand.requires_grad:
            assert_close_to_exact(operand.grad, want, torch.float32)


@each(TINY)
def test_first_and_second_derivatives(case, device):
    operands = [tensor.requires_grad_() for tensor in case.tensors(torch.float64, device=device)[:3]]

    def function(*operands):
        return convolve(case, *operands, "custom")

    with ops.record_backends() as ran:
        assert torch.autograd.gradcheck(function, operands, check_batched_grad=True)
        assert torch.autograd.gradgradcheck(function, operands)
    assert ran == {"custom"}


def test_output_can_be_changed_in_place(device):
    tensors = LARGE.tensors(torch.float32, device=device)
    results = run(LARGE, tensors, "custom", lambda *arguments: convolve(*arguments).mul_(2).div_(2))
    assert_exact(results, LARGE.exact(tensors), torch.float32)


def test_weight_gradient_has_the_strides_of_a_channels_last_weight(device):
    layer = ops.DepthwiseConv2d(8, 8, 13, padding=6).to(device, memory_format=torch.channels_last)
    with ops.use_backend("custom"):
        layer(LARGE.tensors(torch.float32, True, device).input).sum().backward()
    assert layer.weight.grad.stride() == layer.weight.stride()


@pytest.mark.parametrize("way", ["eager", "registered", "compiled"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast(dtype, way, device):
    rounded = LARGE.tensors(dtype, device=device)
    operands = [tensor.float().requires_grad_() for tensor in rounded[:3]]
    function = torch.compile(convolve, fullgraph=True, backend="aot_eager") if way == "compiled" else convolve
    with torch.autocast(device, dtype), Watcher() if way == "registered" else torch.enable_grad():
        output = function(LARGE, *operands, "custom")
    output.backward(rounded.grad_output)
    assert all(operand.grad.dtype == torch.float32 for operand in operands)
    assert_exact((output, *(operand.grad.to(dtype) for operand in operands)), LARGE.exact(rounded), dtype)


@pytest.mark.parametrize("backend", ["custom", "cudnn"])
def test_autocast_leaves_float64_and_backward_alone(backend, device):
    double, single = (LARGE.tensors(dtype, device=device) for dtype in (torch.float64, torch.float32))
    output = convolve(LARGE, single.input.requires_grad_(), single.weight, single.bias, backend)
    with torch.autocast(device, torch.bfloat16):
        assert convolve(LARGE, *double[:3], backend).dtype == torch.float64
        output.backward(single.grad_output)
    assert_close_to_exact(single.input.grad, LARGE.exact(single).grad_input, torch.float32)


class Both(nn.Module):
    """Nothing but our operators and a view, so that Inductor has no code to build."""

    def __init__(self):
        super().__init__()
        self.video = ops.DepthwiseConv3d(8, 8, 3, padding=1, bias=False)
        self.image = ops.DepthwiseConv2d(8, 8, 13, padding="same", bias=False)

    def forward(self, clips):
        return self.image(self.video(clips).flatten(2, 3))


def step(model, input):
    output = model(input)
    return [output.detach(), *torch.autograd.grad(output.square().mean(), list(model.parameters()))]


def test_compiles_to_one_graph_for_all_sizes(device):
    torch.manual_seed(0)
    model = Both().to(device)
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=counter)
    for shape in [(2, 8, 3, 14, 12), (5, 8, 4, 11, 15)]:
        clips = torch.randn(shape, device=device)
        with ops.use_backend("custom"), ops.record_backends() as ran:
            got = step(compiled, clips)
        assert ran == {"custom"}
        with ops.use_backend("torch"):
            want = step(model, clips)
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5)
    assert counter.frame_count == 1


@each_layout
@each([case for case in CASES if case.name in ("even-kernel-same", "all-at-once")])
def test_compiles_with_symbolic_settings(case, channels_last):
    function = torch.compile(convolve, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_runs_exactly(case, torch.float32, channels_last, "cpu", "custom", function)


def test_compiled_model_follows_use_backend(device):
    layer = ops.DepthwiseConv2d(8, 8, 13, padding=6).to(device)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    input = LARGE.tensors(torch.float32, device=device).input
    for backend in ("custom", "torch", "cudnn", "custom", "torch"):
        with ops.record_backends() as ran:
            with ops.use_backend(backend):
                output = compiled(input)
            output.sum().backward()
        assert ran == {"torch" if (backend, device) == ("cudnn", "cpu") else backend}


def test_use_backend_inside_compiled_code():
    def function(*operands):
        with ops.use_backend("custom"):
            return convolve(*operands[:-1])

    assert_runs_exactly(
        LARGE, torch.float32, False, "cpu", "custom", torch.compile(function, fullgraph=True, backend="eager")
    )


@pytest.mark.parametrize(("backend", "ours"), [("auto", True), ("torch", False)])
def test_compiled_backend_torch_is_plain_pytorch(backend, ours):
    graphs = []
    compiled = torch.compile(Both(), fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph)
    with ops.use_backend(backend):
        compiled(torch.randn(VIDEO.shape))
    assert ("widekernel" in graphs[0]) == ours


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(("backend", "ours"), [("auto", False), ("custom", True)])
def test_export(backend, ours, strict):
    model, clips = Both(), torch.randn(VIDEO.shape)
    with ops.use_backend(backend):
        program = torch.export.export(model, (clips,), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}], strict=strict)
    assert any("widekernel" in str(node.target) for node in program.graph.nodes) == ours
    clips = torch.cat([clips, clips])
    torch.testing.assert_close(program.module()(clips), model(clips))


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
@pytest.mark.parametrize("tracer", ["fx", "trace", "script"])
def test_older_tracers(tracer):
    model, clips = Both(), torch.randn(VIDEO.shape)
    trace = {"fx": torch.fx.symbolic_trace, "trace": lambda m: torch.jit.trace(m, clips), "script": torch.jit.script}
    torch.testing.assert_close(trace[tracer](model)(clips), model(clips))


def test_per_sample_gradients_run_on_the_definition():
    input, weight, _, _ = LARGE.tensors(torch.float64)

    def gradients(function):
        loss = torch.func.grad(lambda weight, sample: function(sample, weight).square().sum())
        return torch.func.vmap(loss, in_dims=(None, 0))(weight, input)

    with ops.record_backends() as ran:
        got = gradients(lambda *operands: ops.depthwise_conv2d(*operands, padding=6))
    assert ran == {"torch"}
    torch.testing.assert_close(got, gradients(lambda *operands: F.conv2d(*operands, padding=6, groups=8)))
    with pytest.raises(RuntimeError, match="backend 'custom' cannot run under"):
        gradients(lambda *operands: ops.depthwise_conv2d(*operands, padding=6, backend="custom"))


def test_forward_mode_tangent_is_not_dropped():
    input, weight, _, tangent = LARGE.tensors(torch.float64)
    with torch.autograd.forward_ad.dual_level():
        output = convolve(LARGE, torch.autograd.forward_ad.make_dual(input, tangent), weight, None)
        got = torch.autograd.forward_ad.unpack_dual(output).tangent
    torch.testing.assert_close(got, convolve(LARGE, tangent, weight, None))


@pytest.mark.parametrize("backend", ops.BACKENDS)
@each_layout
@each([LARGE, VIDEO])
def test_meta_tensors(case, channels_last, backend):
    tensors = case.tensors(torch.bfloat16, channels_last, "meta")
    with ops.record_backends() as ran:
        results = run(case, tensors, backend)
    assert not ran
    for got, like in zip(results, (tensors.grad_output, *tensors[:3]), strict=True):
        assert (got.shape, got.stride(), got.dtype, got.device) == (like.shape, like.stride(), like.dtype, like.device)


def test_fake_cuda_tensors():
    with FakeTensorMode():
        input = layout.empty(torch.empty(0, device="cuda"), LARGE.shape, channels_last=True)
        output = convolve(LARGE, input, torch.empty(8, 1, 13, 13, device="cuda"), None, "custom")
    assert (output.shape, output.stride(), output.device) == (input.shape, input.stride(), input.device)


@pytest.mark.parametrize("backend", ["custom", "cudnn", "torch"])
@each(TINY[2:])
def test_flop_counter(case, backend, device):
    input, weight, bias, grad_output = tensors = case.tensors(torch.float64, device=device)
    with FlopCounterMode(display=False) as pytorch:
        (F.conv2d if input.dim() == 4 else F.conv3d)(input, weight, bias, **case.options(), groups=input.shape[1])
    with FlopCounterMode(display=False) as ours:
        run(case, tensors, backend)
    assert ours.get_total_flops() == 3 * pytorch.get_total_flops() == 6 * grad_output.numel() * weight[0].numel()


@pytest.mark.gpu
def test_side_stream():
    tensors = LARGE.tensors(torch.bfloat16, device="cuda")
    run(LARGE, tensors, "custom")
    late = torch.zeros_like(tensors.input)
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        # A kernel on any other stream would read the input before it arrives.
        torch.cuda._sleep(100_000_000)
        results = run(LARGE, tensors._replace(input=late.copy_(tensors.input)), "custom")
    stream.synchronize()
    assert_exact(results, LARGE.exact(tensors), torch.bfloat16)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["custom", "cudnn"])
def test_cuda_graph(backend):
    torch.manual_seed(0)
    model, clips = Both().cuda(), torch.randn(2, 8, 3, 14, 12, device="cuda")
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with ops.use_backend(backend):
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step(model, clips)
        torch.cuda.current_stream().wait_stream(stream)
        with torch.cuda.graph(graph, stream=stream):
            captured = step(model, clips)
    clips.normal_()
    graph.replay()
    with ops.use_backend("torch"):
        torch.testing.assert_close(captured, step(model, clips), rtol=1e-4, atol=1e-5)


@pytest.mark.gpu
def test_device_other_than_the_current():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    with torch.cuda.device(0):
        assert_runs_exactly(LARGE, torch.bfloat16, False, "cuda:1", "custom")
        assert torch.cuda.current_device() == 0


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["custom", "cudnn"])
@each_layout
@pytest.mark.parametrize(
    ("case", "dtype"),
    [(LARGE, torch.bfloat16), (LARGE, torch.float32), (VIDEO, torch.bfloat16)],
    ids=["bf16", "fp32", "3d"],
)
def test_profile_shows_the_backend_in_each_pass(case, dtype, channels_last, backend):
    input, weight, _, grad_output = case.tensors(dtype, channels_last, "cuda")
    for_input = convolve(case, input.detach().requires_grad_(), weight, None, backend)
    for_weight = convolve(case, input, weight.detach().requires_grad_(), None, backend)
    passes = {
        "forward": lambda: convolve(case, input, weight, None, backend),
        "input gradient": lambda: for_input.backward(grad_output, retain_graph=True),
        "weight gradient": lambda: for_weight.backward(grad_output, retain_graph=True),
    }
    for name, launch in passes.items():
        launch()
        torch.cuda.synchronize()
        with torch.profiler.profile() as profile:
            launch()
            torch.cuda.synchronize()
        on_gpu = {event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA}
        ours = {kernel for kernel in on_gpu if re.match("banded_|direct_|lines_|pixels_", kernel)}
        # cuDNN's kernels have many names, but none is in PyTorch's namespace.
        foreign = {kernel for kernel in on_gpu - ours if not re.search("at::native|^Mem(cpy|set)", kernel)}
        assert not any(re.search("conv_depthwise|(im|vol)2col_kernel|col2(im|vol)", k) for k in on_gpu - foreign), (
            name,
            on_gpu,
        )
        assert (bool(ours), bool(foreign)) == (backend == "custom", backend == "cudnn"), (name, on_gpu)
