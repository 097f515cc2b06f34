"""Choosing a backend, holding it through backward and recomputation, and reporting what ran."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from depthwise_cases import CASES, Case
from depthwise_runs import assert_exact, convolve, run
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch.utils.checkpoint import checkpoint
from widekernel import ops
from widekernel.ops import backends
from widekernel.ops.depthwise import cudnn

CASE = Case("13x13", (3, 8, 14, 12), 13)

each_checkpoint = pytest.mark.parametrize("reentrant", [False, True], ids=["non-reentrant", "reentrant"])


def layer_and_input(device="cpu"):
    _, weight, bias, input = CASE.tensors(torch.float32, device=device)
    return lambda input, backend=None: convolve(CASE, input, weight, bias, backend), input.requires_grad_()


def backends_of(function, *arguments):
    with ops.record_backends() as ran:
        function(*arguments)
    return ran


def on_another_thread(function, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


def python(code, **environment):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=os.environ | environment)
    assert done.returncode == 0, done.stderr
    return done


def test_blocks_nest_and_the_argument_wins():
    layer, input = layer_and_input()
    with ops.use_backend("custom"):
        with pytest.raises(KeyError), ops.use_backend("torch"):
            assert backends_of(layer, input) == {"torch"}
            assert backends_of(layer, input, "custom") == {"custom"}
            raise KeyError
        assert backends_of(layer, input) == {"custom"}
    assert backends.requested(None) == "auto"


@pytest.mark.parametrize("name", ["CUDNN", None])
def test_unknown_backend(name):
    with pytest.raises(ValueError, match=f"backend must be .*{name}"), ops.use_backend(name):
        pass


def test_choice_belongs_to_its_thread():
    with ops.use_backend("torch"):
        assert on_another_thread(backends.requested, None) == "auto"


def test_records_nest_and_end():
    layer, input = layer_and_input()
    with ops.record_backends() as outer:
        assert backends_of(layer, input, "torch") == {"torch"}
        on_another_thread(layer, input, "custom")
    assert outer == {"torch", "custom"}
    outer.clear()
    layer(input)
    assert not outer


def test_backward_keeps_the_backend_of_its_forward(device):
    layer, input = layer_and_input(device)
    with ops.use_backend("custom"):
        loss = layer(input).sum()
    with ops.use_backend("torch"):
        assert backends_of(lambda: loss.backward(retain_graph=True)) == {"custom"}
    assert backends_of(on_another_thread, loss.backward) == {"custom"}


@each_checkpoint
def test_recomputation_keeps_the_backend_of_its_forward(reentrant, device):
    layer, input = layer_and_input(device)
    losses = {}
    for backend in ("torch", "custom"):
        with ops.use_backend(backend):
            losses[backend] = checkpoint(lambda x: layer(x).tanh(), input, use_reentrant=reentrant).sum()
    assert backends_of(on_another_thread, losses["torch"].backward) == {"torch"}
    with ops.use_backend("torch"):
        assert backends_of(losses["custom"].backward) == {"custom"}


@each_checkpoint
def test_recomputation_of_auto_ignores_a_block_around_backward(reentrant):
    asked = []

    def block(input):
        asked.append(backends.requested(None))
        return input.tanh()

    loss = checkpoint(block, layer_and_input()[1], use_reentrant=reentrant).sum()
    with ops.use_backend("torch"):
        loss.backward()
    assert asked == ["auto", "auto"]


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@each_checkpoint
@pytest.mark.parametrize("outer_reentrant", [False, True])
def test_nested_checkpoints_with_a_block_inside(outer_reentrant, reentrant):
    layer, input = layer_and_input()
    calls = set()

    def inner(input):
        with ops.use_backend("custom"):
            calls.add(("inside", *backends_of(layer, input)))
        calls.add(("outside", *backends_of(layer, input)))
        return layer(input).tanh()

    def outer(input):
        return checkpoint(inner, input.tanh(), use_reentrant=reentrant).tanh()

    with ops.use_backend("torch"):
        loss = checkpoint(outer, input, use_reentrant=outer_reentrant).sum()
    calls.clear()
    loss.backward()
    assert calls == {("inside", "custom"), ("outside", "torch")}


@each_checkpoint
@pytest.mark.parametrize("compiled", ["inside", "around"])
def test_recomputation_with_compiled_code(compiled, reentrant):
    torch.compiler.reset()
    layer, input = layer_and_input()

    def compile_if(place, function):
        return torch.compile(function, fullgraph=True, backend="aot_eager") if compiled == place else function

    block = compile_if("inside", lambda x: layer(x).tanh())
    model = compile_if("around", lambda x: checkpoint(block, x, use_reentrant=reentrant))
    with ops.record_backends() as ran:
        with ops.use_backend("torch"):
            loss = model(input).sum()
        with ops.use_backend("custom"):
            loss.backward()
    assert ran == {"torch"}


def every_operator(input, weight, offset_mask, filters):
    scale = weight[:, 0, 0, 0]
    planes = ops.depthwise_conv3d(ops.depthwise_conv2d(input, weight, scale, padding=1)[:, :, None], weight[:, :, None])
    planes = ops.sepconv(ops.batch_norm(planes[:, :, 0], None, None, scale, scale, training=True), filters, filters)
    planes = ops.global_response_norm(ops.group_norm(planes, 2, scale, scale), scale, scale)
    return ops.dcnv4(ops.layer_norm(planes.permute(0, 2, 3, 1), scale, scale), offset_mask, groups=1)


def operators_compiled(graphs):
    """A compiler's backend that keeps the code of the forward and the backward."""
    return aot_autograd(fw_compiler=lambda graph, _: graphs.append(graph.code) or make_boxed_func(graph))


@pytest.mark.parametrize("backend", ["torch", "cudnn"])
def test_compiled_for_a_comparison_the_graph_holds_nothing_of_ours(backend, device, caplog, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    backends.notify_once.cache_clear()
    torch.compiler.reset()
    torch.manual_seed(0)
    shapes = (2, 8, 7, 7), (8, 1, 3, 3), (2, 4, 4, 27), (2, 2, 4, 4)
    tensors = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
    graphs = []
    compiled = torch.compile(every_operator, fullgraph=True, backend=operators_compiled(graphs))
    for _ in range(2):  # the second call runs no Python of the operators
        with ops.use_backend(backend), ops.record_backends() as ran:
            got = compiled(*tensors)
        assert ran == ({"torch", "cudnn"} if (backend, device) == ("cudnn", "cuda") else {"torch"})
    assert ("dcnv4 runs on backend 'torch': cuDNN has no such operator" in caplog.messages) == (backend == "cudnn")
    with ops.use_backend("torch"):
        want = every_operator(*tensors)
    results = [(each, *torch.autograd.grad(each.square().mean(), tensors)) for each in (got, want)]
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)
    assert len(graphs) == 2 and "widekernel" not in "".join(graphs)


@pytest.mark.parametrize("name", ["even-kernel-same", "all-at-once"])
def test_compiled_for_cudnn_all_three_passes_are_transposed_convolutions(name, device, monkeypatch):
    """Those are what ATen gives to cuDNN. The CPU stands in by claiming to have it."""
    monkeypatch.setattr(cudnn, "absence", lambda device: None)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.compiler.reset()
    case, graphs = next(case for case in CASES if case.name == name), []
    tensors = case.tensors(torch.float32, device=device)
    compiled = torch.compile(convolve, fullgraph=True, backend=operators_compiled(graphs))
    with ops.record_backends() as ran:
        assert_exact(run(case, tensors, "cudnn", compiled), case.exact(tensors), torch.float32)
    convolutions = [line for line in "".join(graphs).splitlines() if "aten.convolution" in line]
    assert ran == {"cudnn"} and ["], True, [" in line for line in convolutions] == [True] * 3
    assert "widekernel" not in "".join(graphs)


def test_cudnn_on_the_cpu_is_torch_with_one_notice(caplog):
    backends.notify_once.cache_clear()
    for batch in (31, 37):
        case = CASE._replace(shape=(batch, 2, 3, 3))
        tensors = case.tensors(torch.float32)
        with ops.record_backends() as ran:
            assert_exact(run(case, tensors, "cudnn"), case.exact(tensors), torch.float32)
        assert ran == {"torch"}
    assert caplog.messages == ["depthwise convolution runs on backend 'torch': there is no cuDNN on cpu"]


@pytest.mark.gpu
def test_disabled_cudnn_is_not_reported_as_cudnn():
    layer, input = layer_and_input("cuda")
    assert backends_of(layer, input, "cudnn") == {"cudnn"}
    with torch.backends.cudnn.flags(enabled=False):
        assert backends_of(layer, input, "cudnn") == {"torch"}


def test_without_a_compiler_auto_runs_and_custom_says_why_not(tmp_path):
    done = python(
        """
import torch
from widekernel import ops
weight = torch.ones(2, 1, 13, 13, requires_grad=True)
with ops.record_backends() as ran:
    for size in (13, 14):
        ops.depthwise_conv2d(torch.ones(1, 2, size, size), weight).sum().backward()
assert ran == {"torch"} and weight.grad.eq(5).all()
try:
    ops.depthwise_conv2d(torch.ones(1, 2, 13, 13), weight, backend="custom")
except ops.KernelError as error:
    print(error)
""",
        CXX=str(tmp_path / "missing"),
        WIDEKERNEL_CACHE_DIR=str(tmp_path),
    )
    assert done.stdout.startswith("backend 'custom' cannot run") and "compiler" in done.stdout
    assert done.stderr.count("runs on backend 'torch'") == 1


def test_import_is_light(tmp_path):
    python(
        """
import sys, torch, widekernel.ops
assert not torch.cuda.is_initialized()
assert not {"timm", "lightning", "hydra", "torchvision"} & set(sys.modules)
""",
        WIDEKERNEL_CACHE_DIR=str(tmp_path),
    )
    assert not list(tmp_path.iterdir())
