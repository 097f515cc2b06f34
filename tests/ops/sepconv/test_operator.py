import itertools
import logging

import pytest
import torch
from accuracy import assert_close_to_exact
from sepconv_cases import LAYOUTS, NAMES, draw, exact, passes
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from widekernel import ops
from widekernel.ops import backends
from widekernel.ops.sepconv import cpu, definition, dispatch, eager

DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.float64]
# batch, channels, height, width, vertical taps, horizontal taps
SMALL = (2, 3, 6, 19, 5, 4)
LONG = (2, 3, 6, 24, 13, 21)  # reaches tensor cores
CASES = {
    "51 taps": (1, 3, 18, 21, 51, 51),
    "several tiles and bands": (2, 2, 70, 133, 6, 3),
    "filter longer than a band": (1, 1, 9, 5, 140, 2),
    "long horizontal filter": (1, 4, 5, 9, 2, 140),
    "one pixel": (3, 4, 1, 1, 7, 9),
    "one tap": (1, 2, 5, 17, 1, 1),
    "batch x channels over 65,535": (504, 131, 1, 1, 2, 1),
    **{f"{channels} channels": (1, channels, 5, 9, 3, 5) for channels in (1, 23, 24, 25, 64, 249)},
    **{f"batch {batch}": (batch, 2, 2, 3, 3, 2) for batch in (0, 257)},
}


@pytest.fixture(params=["custom", "torch"])
def backend(request):
    return request.param


def check(tensors, function=ops.sepconv, **options):
    results = passes(function, tensors, **options)
    for name, got, want in zip(NAMES, results, exact(tensors), strict=True):
        assert_close_to_exact(got, want, tensors[0].dtype, name)
    return results


class Watch(TorchDispatchMode):
    """Notes our operators, and the most memory that any one operator returned."""

    def __init__(self):
        super().__init__()
        self.ours, self.largest = [], 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function.namespace == "widekernel":
            self.ours.append(function.name().removeprefix("widekernel::"))
        if isinstance(result, torch.Tensor):
            self.largest = max(self.largest, result.untyped_storage().nbytes())
        return result


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("case", CASES)
def test_output_and_gradients_match_float64(case, dtype, backend):
    check(draw(CASES[case], dtype), backend=backend)


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_output_and_gradients_match_float64_on_a_gpu(case, backend, every_variant):
    """Each case compiles kernels of its own, so the cases take turns at the dtypes."""
    for dtype in DTYPES if every_variant else [DTYPES[list(CASES).index(case) % len(DTYPES)]]:
        check(draw(CASES[case], dtype, "cuda"), backend=backend)


@pytest.mark.parametrize(("case", "dtype"), [(SMALL, torch.float32), (LONG, torch.bfloat16)], ids=["short", "long"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(layout, case, dtype, backend, device):
    results = check([LAYOUTS[layout](tensor) for tensor in draw(case, dtype, device)], backend=backend)
    memory_format = torch.channels_last if layout == "channels last" else torch.contiguous_format
    assert all(result.is_contiguous(memory_format=memory_format) for result in results)


def test_offsets_beyond_2_to_the_31(tmp_path):
    tensors = draw(SMALL, torch.bfloat16)
    # A sparse file: only the pages that are touched exist.
    memory = torch.from_file(str(tmp_path / "memory"), shared=True, size=2**31 + 4096, dtype=torch.bfloat16)
    tensors[0] = memory.as_strided(tensors[0].shape, (2**31, *tensors[0].stride()[1:])).copy_(tensors[0])
    check(tensors, backend="custom")


@pytest.mark.gpu
@pytest.mark.parametrize(("channels", "taps"), [(3, (13, 21)), (3, (5, 4)), (5, (5, 4))], ids=str)
def test_over_2_to_the_31_elements_on_a_gpu(channels, taps):
    """Each result in turn is that large. The operands repeat one sample, so the result must too."""
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("needs 24 GiB of free GPU memory")
    sample = draw((1, channels, 64, 64, *taps), torch.bfloat16, "cuda")
    for index, want in zip((3, 0, 1, 2), exact(sample), strict=True):
        batch = 2**31 // sample[index].numel() + 2
        tensors = [tensor.expand(batch, -1, -1, -1) for tensor in sample]
        operands = [tensor.detach().requires_grad_(place == index) for place, tensor in enumerate(tensors[:3])]
        operands[0] = operands[0].contiguous()
        result = ops.sepconv(*operands, backend="custom")
        if index < 3:
            (result,) = torch.autograd.grad(result, operands[index], tensors[3])
        assert_close_to_exact(result[-1:], want, torch.bfloat16)
        assert result[:-1].numel() > 2**31 and torch.equal(result[1:], result[:-1])


def test_no_channels_give_zero_filter_gradients(backend, device):
    output, _, *gradients = passes(ops.sepconv, draw((2, 0, 3, 4, 2, 2), device=device), backend=backend)
    assert output.shape == (2, 0, 3, 4)
    assert all(gradient.shape == (2, 2, 3, 4) and not gradient.any() for gradient in gradients)


@pytest.mark.parametrize("budget", [1, 1000, 5000])
def test_definition_in_bands_of_rows_or_samples(budget, monkeypatch):
    monkeypatch.setattr(definition, "_CPU_BAND", budget)
    check(draw((3, *SMALL[1:]), torch.bfloat16), backend="torch")


@pytest.mark.parametrize("name", ["forward", "input_gradient", "vertical_gradient", "horizontal_gradient"])
def test_definition_never_holds_more_than_a_band(name):
    input, vertical, horizontal, output = draw((1, 16, 256, 128, 3, 31))
    tensors = {"forward": output, "input": input, "vertical": vertical, "horizontal": horizontal}
    result = tensors.pop(name.removesuffix("_gradient"))
    with Watch() as watch:
        getattr(definition, name)(*tensors.values(), result)
    one_row_of_every_window = output.nbytes * 31
    assert 0 < watch.largest < one_row_of_every_window / 10


@pytest.mark.parametrize("wanted", [subset for size in (1, 2, 3) for subset in itertools.combinations(range(3), size)])
def test_only_the_gradients_asked_for(wanted, backend, device):
    tensors = draw(SMALL, device=device)
    want = exact([*tensors[:3], torch.ones_like(tensors[3])])[1:]
    operands = [tensor.requires_grad_(index in wanted) for index, tensor in enumerate(tensors[:3])]
    total = ops.sepconv(*operands, backend=backend).sum()
    with Watch() as watch:
        total.backward()
    assert watch.ours == [f"sepconv_{('input', 'vertical', 'horizontal')[index]}_gradient" for index in wanted]
    for index in wanted:
        assert_close_to_exact(operands[index].grad, want[index], torch.float32)


def test_first_and_second_derivatives(backend, device):
    operands = [tensor.requires_grad_() for tensor in draw((1, 2, 2, 3, 3, 2), torch.float64, device)[:3]]
    with ops.use_backend(backend):
        assert torch.autograd.gradcheck(ops.sepconv, operands)
        assert torch.autograd.gradgradcheck(ops.sepconv, operands, fast_mode=True)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("operand", range(4))
def test_nan_and_inf_reach_what_the_formula_says_and_no_more(operand, value, backend, device):
    tensors = draw(SMALL, device=device)
    tensors[operand][1, 1, 5, 17] = value
    results = passes(ops.sepconv, tensors, backend=backend)
    assert not all(result.isfinite().all() for result in results)
    for got, want in zip(results, exact(tensors), strict=True):
        assert torch.equal(got.isfinite(), want.isfinite())
        assert_close_to_exact(got[want.isfinite()], want[want.isfinite()], torch.float32)


def test_results_do_not_depend_on_the_threads():
    tensors, before, results = draw(CASES["several tiles and bands"]), torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append(passes(ops.sepconv, tensors, backend="custom"))
    finally:
        torch.set_num_threads(before)
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast(dtype, backend, device):
    tensors = draw(SMALL, dtype, device)
    with torch.autocast(device, dtype):
        mixed = [tensors[0].float(), *tensors[1:]]
        output, grad_input, *_ = passes(ops.sepconv, mixed, backend=backend)
        assert ops.sepconv(*(tensor.double() for tensor in tensors[:3]), backend=backend).dtype == torch.float64
    assert grad_input.dtype == torch.float32
    for got, want in zip((output, grad_input.to(dtype)), exact(tensors), strict=False):
        assert_close_to_exact(got, want, dtype)


@pytest.mark.parametrize(
    ("operand", "spoil", "error", "message"),
    [
        (0, lambda x: x[0], ValueError, "input must have the 4 axes"),
        (0, lambda x: x[:1], ValueError, r"input must have shape \(2, 3, 10, 22\)"),
        (0, lambda x: x[..., :6, :19], ValueError, "input .* padded by 4 rows and 3 columns"),
        (0, lambda x: x.long(), TypeError, "input must be float32"),
        (0, lambda x: x.to_sparse(), TypeError, "input must be a strided tensor"),
        (1, lambda x: None, TypeError, "vertical must be a tensor"),
        (1, lambda x: x[:, :0], ValueError, "vertical must have at least one tap"),
        (1, lambda x: x[:, :, :0], ValueError, "at least one pixel"),
        (1, lambda x: x.double(), TypeError, "vertical is torch.float64 but input is torch.float32"),
        (2, lambda x: x[..., 1:], ValueError, r"horizontal must have shape \(2, 4, 6, 19\)"),
        (2, lambda x: x.to("meta"), ValueError, "horizontal is on meta but input is on cpu"),
    ],
)
def test_wrong_argument_is_named_and_the_next_call_works(operand, spoil, error, message):
    operands = draw(SMALL)[:3]
    operands[operand] = spoil(operands[operand])
    with pytest.raises(error, match=message):
        ops.sepconv(*operands)
    check(draw(SMALL))


@pytest.fixture
def notices(caplog):
    backends.notify_once.cache_clear()
    eager.bindings.clear()
    dispatch.bindings.clear()
    with caplog.at_level(logging.WARNING):
        yield caplog
    eager.bindings.clear()
    dispatch.bindings.clear()


@pytest.mark.parametrize(
    ("asked", "runs"), [("auto", "custom"), ("custom", "custom"), ("cudnn", "torch"), ("torch", "torch")]
)
def test_backend_holds_for_backward_and_recomputation(asked, runs, notices, device):
    operands = [tensor.requires_grad_() for tensor in draw(SMALL, device=device)[:3]]
    with ops.record_backends() as ran:
        with ops.use_backend(asked):
            output = checkpoint(lambda *tensors: ops.sepconv(*tensors).square(), *operands, use_reentrant=False)
        output.sum().backward()
    assert ran == {runs}
    assert len(notices.messages) == (asked == "cudnn")


def test_unknown_backend():
    with pytest.raises(ValueError, match="backend must be"):
        ops.sepconv(*draw(SMALL)[:3], backend="fast")


def test_other_devices_have_only_the_definition():
    call = ((1, 3, 8, 8), torch.float16, torch.device("mps"))
    assert dispatch.decide("auto", *call).backend == "torch"
    with pytest.raises(ops.KernelError, match="no kernels for mps"):
        dispatch.decide("custom", *call)


@pytest.mark.parametrize("shape", [(1, 1, 1, 2**31), (2**20, 2**12, 1, 1)])
def test_cuda_kernels_refuse_what_they_cannot_count(shape):
    assert dispatch.decide("auto", shape, torch.float16, torch.device("cuda")).backend == "torch"
    with pytest.raises(ops.KernelError, match="input may have at most"):
        dispatch.decide("custom", shape, torch.float16, torch.device("cuda"))


def test_failed_build_falls_back_with_one_notice(monkeypatch, notices):
    def fail(variant):
        raise ops.KernelError("no compiler")

    monkeypatch.setattr(cpu.cpp, "load_library", fail)
    monkeypatch.setattr(cpu.cpp, "library_or_reason", cpu.cpp.library_or_reason.__wrapped__)
    check(draw(SMALL))
    assert notices.messages == ["sepconv runs on backend 'torch': no compiler"]
    with pytest.raises(ops.KernelError, match="no compiler"):
        ops.sepconv(*draw(SMALL)[:3], backend="custom")


@pytest.mark.parametrize(
    ("name", "order", "channels_last", "backend"),
    [
        ("sepconv", (0, 1, 2), False, "custom"),
        ("sepconv", (0, 1, 2), True, "torch"),
        ("sepconv_input_gradient", (3, 1, 2), True, "custom"),
        ("sepconv_vertical_gradient", (3, 0, 2), False, "torch"),
        ("sepconv_horizontal_gradient", (3, 0, 1), True, "custom"),
    ],
)
def test_opcheck(name, order, channels_last, backend, device):
    tensors = draw(SMALL, device=device)
    operands = [tensors[index].requires_grad_() for index in order]
    torch.library.opcheck(getattr(torch.ops.widekernel, name).default, (*operands, channels_last, backend))


def test_one_compiled_graph_serves_other_sizes(backend, device):
    torch.compiler.reset()
    compiled = torch.compile(ops.sepconv, fullgraph=True, dynamic=True, backend="aot_eager")
    with ops.use_backend(backend), ops.record_backends() as ran:
        check(draw(SMALL, device=device), compiled)
        with torch.compiler.set_stance("fail_on_recompile"):
            taps = (4, 7) if backend == "custom" else SMALL[4:]  # the definition unrolls its loop over taps
            check(draw((3, 2, 9, 11, *taps), device=device), compiled)
    assert ran == {backend}


@pytest.mark.parametrize("channels_last", [False, True])
def test_compiled_under_backend_torch_the_graph_holds_only_pytorch(channels_last):
    torch.compiler.reset()
    graphs = []
    compiled = torch.compile(ops.sepconv, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    tensors = draw(SMALL)
    if channels_last:
        tensors[0] = tensors[0].contiguous(memory_format=torch.channels_last)
    for _ in range(2):  # the second call runs no Python of the operator
        with ops.use_backend("torch"), ops.record_backends() as ran:
            output = check(tensors, compiled)[0]
        assert ran == {"torch"} and output.stride() == ops.sepconv(*tensors[:3]).stride()
    assert len(graphs) == 1 and "widekernel" not in graphs[0].code


@pytest.mark.gpu
@pytest.mark.parametrize(("case", "dtype"), [(SMALL, torch.float32), (LONG, torch.bfloat16)], ids=["short", "long"])
def test_a_graph_captured_on_a_side_stream_repeats_eager_bit_for_bit(case, dtype):
    tensors = draw(case, dtype, "cuda")
    eager = check(tensors, backend="custom")
    placeholders = [torch.zeros_like(tensor) for tensor in tensors]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = passes(ops.sepconv, placeholders, backend="custom")
    for placeholder, tensor in zip(placeholders, tensors, strict=True):
        placeholder.copy_(tensor)
    graph.replay()
    assert all(map(torch.equal, replayed, eager))


def test_meta_tensors_and_flops():
    tensors = [tensor.to("meta") for tensor in draw(SMALL)]
    with FlopCounterMode(display=False) as counter:
        results = passes(ops.sepconv, tensors)
    assert [result.shape for result in results] == [tensors[index].shape for index in (3, 0, 1, 2)]
    assert counter.get_total_flops() == 2 * tensors[3].numel() * (4 * 5 * 4 + 3 * 5 + 4)


class Layer(torch.nn.Module):
    def forward(self, input, vertical, horizontal):
        return ops.sepconv(input, vertical, horizontal)


@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
def test_exported_and_traced_graphs_hold_only_pytorch():
    tensors = draw(SMALL)
    operands = tuple(tensors[:3])
    for graph in (torch.export.export(Layer(), operands).module(), torch.jit.trace(Layer(), operands)):
        with Watch() as watch:
            graph(*operands)
        assert not watch.ours
        check(tensors, graph)


def test_function_transforms_take_the_definition():
    tensors = draw(SMALL)
    output, pull_back = torch.func.vjp(ops.sepconv, *tensors[:3])
    for got, want in zip((output, *pull_back(tensors[3])), exact(tensors), strict=True):
        assert_close_to_exact(got, want, torch.float32)
    with ops.use_backend("custom"), pytest.raises(RuntimeError, match=r"cannot run under torch\.func"):
        torch.func.vjp(ops.sepconv, *tensors[:3])


def by_keyword(function, names):
    return lambda *tensors: function(**dict(zip(names.split(), tensors, strict=True)))


@pytest.mark.parametrize(
    "function",
    [
        ops.compat.FunctionSepconv,
        ops.compat.FunctionSepconv(),
        ops.compat.FunctionSepconv.apply,
        ops.compat.sepconv_func.apply,
        ops.compat.ModuleSepconv(),
        by_keyword(ops.compat.FunctionSepconv, "tenInput tenVertical tenHorizontal"),
        by_keyword(ops.compat.FunctionSepconv, "tensorInput tensorVertical tensorHorizontal"),
        by_keyword(ops.compat.ModuleSepconv(), "tenInput tenVertical tenHorizontal"),
    ],
)
def test_call_forms_of_the_research_function(function):
    check(draw(SMALL), function)


def test_wrong_keywords_of_the_research_function():
    input, vertical, horizontal, _ = draw(SMALL)
    with pytest.raises(TypeError, match="horizontal"):
        ops.compat.FunctionSepconv(tenInput=input, tenVertical=vertical)
    with pytest.raises(TypeError, match="two names"):
        ops.compat.FunctionSepconv(tenInput=input, tensorInput=input, tenVertical=vertical, tenHorizontal=horizontal)
