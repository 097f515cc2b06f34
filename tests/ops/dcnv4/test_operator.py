"""`ops.dcnv4` with the rest of PyTorch, its backends, and its errors."""

import functools
import logging

import pytest
import torch
from accuracy import assert_close_to_exact
from dcnv4_cases import NAMES, Case, draw, exact, passes
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from widekernel import ops
from widekernel.ops import backends
from widekernel.ops.dcnv4 import arguments, cpu, definition, dispatch, eager

SMALL = Case()
SETTINGS = ((3, 3), (1, 1), (1, 1), (1, 1), 2, 1.0, False)
sample = functools.partial(ops.dcnv4, groups=2)


@pytest.fixture(params=["custom", "torch"])
def backend(request):
    return request.param


@pytest.fixture
def notices(caplog):
    backends.notify_once.cache_clear()
    eager.unbind()
    with caplog.at_level(logging.WARNING):
        yield caplog
    eager.unbind()


def check(tensors, function=sample, case=SMALL, **options):
    results = passes(function, tensors, **options)
    for name, got, want in zip(NAMES, results, exact(tensors, case), strict=True):
        assert_close_to_exact(got, want, tensors[0].dtype, name)
    return results


def geometry_of(tensors):
    return arguments.checked_geometry(tensors[0].shape, tensors[1].shape, arguments.checked_options(*SETTINGS))


class LargestResult(TorchDispatchMode):
    nbytes = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.nbytes = max(self.nbytes, result.untyped_storage().nbytes())
        return result


def test_definition_holds_nothing_much_larger_than_its_operands():
    value, offset_mask, grad_output = tensors = draw(Case(batch=1, size=(16, 512), group_channels=64))
    geometry, results = geometry_of(tensors), [torch.empty_like(tensor) for tensor in tensors]
    with LargestResult() as largest:
        definition.forward(geometry, value, offset_mask, results[2])
        definition.backward(geometry, grad_output, value, offset_mask, *results[:2])
    assert 0 < largest.nbytes < 1.2 * value.nbytes


@pytest.mark.parametrize("wanted", [(0,), (1,), (0, 1)], ids=str)
def test_only_the_gradients_asked_for(wanted, backend, device):
    tensors = draw(SMALL, device=device)
    want = exact([*tensors[:2], torch.ones_like(tensors[2])], SMALL)[1:]
    operands = [tensor.requires_grad_(index in wanted) for index, tensor in enumerate(tensors[:2])]
    sample(*operands, backend=backend).sum().backward()
    for index in wanted:
        assert_close_to_exact(operands[index].grad, want[index], torch.float32)
    with FlopCounterMode(display=False) as counter:  # which also makes the call take the registered operators
        sample(*operands, backend=backend).sum().backward()
    assert counter.get_total_flops() == (1 + len(wanted)) * tensors[2].numel() * 9 * 8
    for index in wanted:
        assert_close_to_exact(operands[index].grad, 2 * want[index], torch.float32)


def test_gradcheck(backend, device):
    operands = draw(Case(batch=1, size=(2, 3), group_channels=3, padded=False), torch.float64, device)[:2]
    with ops.use_backend(backend):
        assert torch.autograd.gradcheck(sample, [tensor.requires_grad_() for tensor in operands], nondet_tol=1e-12)


def test_a_second_derivative_is_an_error(backend):
    value, offset_mask = (tensor.requires_grad_() for tensor in draw(SMALL)[:2])
    output = sample(value, offset_mask, backend=backend)
    (gradient,) = torch.autograd.grad(output.sum(), value, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        (output.sum() + gradient.square().sum()).backward()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast(dtype, backend, device):
    tensors = draw(SMALL, dtype, device)
    with torch.autocast(device, dtype):
        output, grad_value, _ = passes(sample, [tensors[0].float(), *tensors[1:]], backend=backend)
        assert sample(tensors[0].double(), tensors[1].double(), backend=backend).dtype == torch.float64
        assert torch.equal(torch.ops.widekernel.dcnv4(tensors[0].float(), tensors[1], *SETTINGS, backend), output)
    assert grad_value.dtype == torch.float32
    for got, want in zip((output, grad_value.to(dtype)), exact(tensors, SMALL), strict=False):
        assert_close_to_exact(got, want, dtype)


@pytest.mark.parametrize(
    ("name", "wrong", "error", "message"),
    [
        ("value", lambda x: x[0], ValueError, "value must have the 4 axes"),
        ("value", lambda x: x.permute(0, 3, 1, 2), ValueError, "7 channels in the last axis of value"),
        ("value", lambda x: x[:, :0], ValueError, "value may be empty only in its batch"),
        ("value", lambda x: x.long(), TypeError, "value must be float32"),
        ("value", lambda x: x.to_sparse(), TypeError, "value must be a strided tensor"),
        ("offset_mask", None, TypeError, "offset_mask must be a tensor"),
        ("offset_mask", lambda x: x[..., :55], ValueError, r"offset_mask .* \(2, 6, 7, 54\), or that padded to 56"),
        ("offset_mask", lambda x: x[:1], ValueError, "offset_mask must have shape"),
        ("offset_mask", lambda x: x.half(), TypeError, "offset_mask is torch.float16"),
        ("offset_mask", lambda x: x.to("meta"), ValueError, "offset_mask is on meta"),
        ("groups", 0, ValueError, "groups must be at least 1"),
        ("groups", 1, ValueError, "offset_mask must have shape"),
        ("groups", 2.0, TypeError, "groups must be an integer"),
        ("kernel_size", 9, ValueError, "kernel_size .* is larger than the map"),
        ("kernel_size", [3, 3, 3], ValueError, "kernel_size must be one integer or 2"),
        ("stride", 0, ValueError, "stride must be at least 1"),
        ("stride", 2**63, ValueError, "stride must be at most"),
        ("padding", -1, ValueError, "padding must be at least 0"),
        ("padding", "same", TypeError, "padding must be one integer"),
        ("offset_scale", torch.nan, ValueError, "offset_scale must be finite"),
        ("offset_scale", torch.ones(()), TypeError, "offset_scale must be a number"),
        ("remove_center", "no", TypeError, "remove_center must be True or False"),
        ("backend", "fast", ValueError, "backend must be"),
    ],
)
def test_wrong_argument_is_named_and_the_next_call_works(name, wrong, error, message):
    call = dict(zip(("value", "offset_mask"), draw(SMALL), strict=False))
    want = sample(**call)
    with pytest.raises(error, match=message):
        sample(**call | {name: wrong(call[name]) if callable(wrong) else wrong})
    assert torch.equal(sample(**call, kernel_size=[3, 3]), want)


def test_removing_the_only_point_is_an_error():
    with pytest.raises(ValueError, match="remove_center leaves no point"):
        sample(*draw(SMALL)[:2], 1, remove_center=True)


@pytest.mark.parametrize(
    ("asked", "runs"), [("auto", "custom"), ("custom", "custom"), ("cudnn", "torch"), ("torch", "torch")]
)
def test_backend_holds_for_backward_and_recomputation(asked, runs, notices, device):
    operands = [tensor.requires_grad_() for tensor in draw(SMALL, device=device)[:2]]
    with ops.record_backends() as ran:
        with ops.use_backend(asked):
            output = checkpoint(lambda *tensors: sample(*tensors).square(), *operands, use_reentrant=False)
        output.sum().backward()
    assert ran == {runs}
    assert len(notices.messages) == (asked == "cudnn")


def test_other_devices_have_only_the_definition():
    call = (geometry_of(draw(SMALL)), torch.float16, torch.device("mps"))
    assert dispatch.decide("auto", *call).backend == "torch"
    with pytest.raises(ops.KernelError, match="no kernels for mps"):
        dispatch.decide("custom", *call)


def test_without_a_compiler_auto_falls_back_with_one_notice(monkeypatch, notices):
    monkeypatch.setattr(cpu.cpp, "library_or_reason", lambda *_: "no compiler")
    check(draw(SMALL))
    assert notices.messages == ["dcnv4 runs on backend 'torch': no compiler"]
    with pytest.raises(ops.KernelError, match="no compiler"):
        sample(*draw(SMALL)[:2], backend="custom")


def test_opcheck(backend, device):
    value, offset_mask, grad_output = draw(SMALL._replace(padded=False), device=device)
    for needed in ((True, False), (False, True)):
        operands = (grad_output, value, offset_mask, needed)
        torch.library.opcheck(torch.ops.widekernel.dcnv4_backward.default, (*operands, *SETTINGS, backend))
    operands = (value.mT.contiguous().mT.requires_grad_(), offset_mask.requires_grad_())
    torch.library.opcheck(torch.ops.widekernel.dcnv4.default, (*operands, *SETTINGS, backend))


def test_one_compiled_graph_serves_other_sizes(backend, device):
    torch.compiler.reset()
    compiled = torch.compile(ops.dcnv4, fullgraph=True, dynamic=True, backend="aot_eager")
    if (backend, device) == ("torch", "cpu"):  # AOTAutograd takes a minute over the definition with symbolic settings
        compiled = torch.compile(ops.dcnv4, fullgraph=True, dynamic=True, backend="eager")
    assert_one_graph_serves_other_sizes(compiled, backend, device)


def test_the_definition_compiles_with_its_gradients_for_all_sizes():
    torch.compiler.reset()
    compiled = torch.compile(ops.dcnv4, fullgraph=True, backend="aot_eager")

    def with_free_sizes(*tensors, **options):
        for tensor in tensors:
            torch._dynamo.mark_dynamic(tensor, [0, 1, 2])
        return compiled(*tensors, **options)

    assert_one_graph_serves_other_sizes(with_free_sizes, "torch", "cpu")


def assert_one_graph_serves_other_sizes(compiled, backend, device):
    first = Case(batch=4, offset_scale=1.5)
    second = first._replace(batch=5, size=(9, 11))
    with ops.use_backend(backend), ops.record_backends() as ran:
        check(draw(first, device=device), compiled, first, **first.options)
        with torch.compiler.set_stance("fail_on_recompile"):
            check(draw(second, device=device), compiled, second, **second.options)
    assert ran == {backend}


@pytest.mark.parametrize("channels_last", [False, True])
def test_compiled_under_backend_torch_the_graph_holds_only_pytorch(channels_last):
    torch.compiler.reset()
    graphs = []
    compiled = torch.compile(sample, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    tensors = draw(SMALL)
    if channels_last:
        tensors[0] = tensors[0].contiguous(memory_format=torch.channels_last)
    for _ in range(2):  # the second call runs no Python of the operator
        with ops.use_backend("torch"), ops.record_backends() as ran:
            output = check(tensors, compiled)[0]
        assert ran == {"torch"} and output.stride() == sample(*tensors[:2]).stride()
    assert len(graphs) == 1 and "widekernel" not in graphs[0].code


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_a_graph_captured_on_a_side_stream_replays_on_new_data(dtype, backend):
    tensors = draw(SMALL, dtype, "cuda")
    placeholders = [torch.zeros_like(tensor) for tensor in tensors]
    passes(sample, placeholders, backend=backend)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = passes(sample, placeholders, backend=backend)
    for placeholder, tensor in zip(placeholders, tensors, strict=True):
        placeholder.copy_(tensor)
    for _ in range(2):
        graph.replay()
    for name, got, want in zip(NAMES, replayed, exact(tensors, SMALL), strict=True):
        assert_close_to_exact(got, want, dtype, name)


@pytest.mark.gpu
def test_a_device_that_is_not_the_current_one():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    check(draw(SMALL, device="cuda:1"), backend="custom")


def test_meta_tensors():
    tensors = draw(SMALL, device="meta")
    assert [result.shape for result in passes(sample, tensors)] == [tensors[index].shape for index in (2, 0, 1)]


class Layer(torch.nn.Module):
    def forward(self, value, offset_mask):
        return sample(value, offset_mask)


@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated", "ignore::torch.jit.TracerWarning")
def test_exported_and_traced_graphs_hold_only_pytorch():
    operands = tuple(draw(SMALL)[:2])
    for graph in (torch.export.export(Layer(), operands).module(), torch.jit.trace(Layer(), operands)):
        with ops.record_backends() as ran:
            check(draw(SMALL), graph)
        assert not ran
