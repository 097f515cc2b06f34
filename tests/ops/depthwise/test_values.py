"""Depthwise convolution against float64: settings, sizes, strides and special values."""

import itertools
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from accuracy import assert_close_to_exact
from depthwise_cases import CASES, CASES_1D, DTYPES, Case, Results, memory_format, random_case
from depthwise_runs import assert_exact, assert_runs_exactly, convolve, run
from widekernel import ops
from widekernel.ops.depthwise import aten, cpu, cudnn, eager

LARGE = Case("13x13", (3, 8, 14, 12), 13)
STRIDED = Case("stride-2", (3, 8, 9, 8), 3, stride=2)
VIDEO = Case("3x3x3", (2, 8, 3, 6, 5), 3)
FEW = [LARGE, STRIDED, VIDEO]

each_layout = pytest.mark.parametrize("channels_last", [False, True], ids=["contiguous", "channels_last"])
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


@pytest.fixture(autouse=True)
def _no_tf32():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@each_layout
@each_dtype
@each(CASES)
def test_kernels_on_the_cpu(case, dtype, channels_last):
    assert_runs_exactly(case, dtype, channels_last, "cpu", "custom")


def assert_all_run_exactly(settings, device):
    """Each setting is a case, a dtype and a layout. On a GPU threads share them out, since most compile kernels."""

    def failure(setting):
        try:
            with torch.autograd.set_multithreading_enabled(False):  # or one thread would compile every gradient
                assert_runs_exactly(*setting, device, "custom")
        except (AssertionError, RuntimeError) as error:
            return f"{setting}: {error}"

    with ThreadPoolExecutor(min(16, os.cpu_count()) if device == "cuda" else 1) as pool:
        failures = list(filter(None, pool.map(failure, settings)))
    assert not failures, "\n".join(failures)


@pytest.mark.gpu
def test_kernels_on_a_gpu(every_variant):
    """The cases take turns at the dtypes and layouts."""
    variants = list(itertools.product(DTYPES, (False, True)))
    settings = [(case, *variant) for case in FEW for variant in variants]
    for index, case in enumerate(CASES):
        turns = variants if every_variant else [variants[index % 8], variants[(index + 3) % 8]]
        settings += [(case, *variant) for variant in turns]
    assert_all_run_exactly(settings, "cuda")


def test_random_settings(device, every_variant):
    seeds = range(1000 if every_variant else 96 if device == "cuda" else 64)
    assert_all_run_exactly([(random_case(seed), DTYPES[seed % 4], seed // 4 % 2 == 1) for seed in seeds], device)


@each_layout
@each_dtype
@each(FEW)
def test_auto(case, dtype, channels_last):
    assert_runs_exactly(case, dtype, channels_last, "cpu", "auto")


@each_layout
@each_dtype
@each([*FEW, Case("long-sums", (504, 2, 6, 5), 7)])
def test_auto_keeps_the_bounds_on_pytorchs_kernels(case, dtype, channels_last, monkeypatch):
    monkeypatch.setattr(cpu, "preferred", lambda *_: False)
    monkeypatch.setattr(eager, "bindings", eager._Call)
    with ops.record_backends() as ran:
        assert_runs_exactly(case, dtype, channels_last, "cpu", "auto")
    assert ran == {"torch"}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@each_layout
@each(CASES)
def test_backend_torch(case, channels_last, device):
    assert_runs_exactly(case, torch.float64, channels_last, device, "torch")


@pytest.mark.gpu
@each_layout
@each_dtype
@each([*FEW, *(case for case in CASES if case.name in ("even-kernel-same", "all-at-once", "1x1-map"))])
def test_backend_cudnn(case, dtype, channels_last):
    assert_runs_exactly(case, dtype, channels_last, "cuda", "cudnn")


@pytest.mark.parametrize("passes", [aten, cudnn], ids=["aten", "cudnn"])
@each(CASES + CASES_1D)
def test_passes_built_on_aten(case, passes):
    """The transposed convolutions that reach cuDNN on a GPU also run on the CPU."""
    tensors = input, weight, bias, grad_output = case.tensors(torch.float64)
    geometry = case.geometry()
    results = Results(
        passes.forward(input, weight, bias, geometry),
        passes.input_gradient(grad_output, weight, geometry),
        passes.weight_gradient(input, grad_output, geometry),
        None,
    )
    assert_exact(results, case.exact(tensors)._replace(grad_bias=None), torch.float64)


def with_gaps(tensor):
    wide = torch.repeat_interleave(tensor, 2, dim=-1)
    return wide[..., ::2]


def channels_last_with_gaps(tensor):
    wide = torch.cat([tensor, tensor], 1).contiguous(memory_format=memory_format(tensor.dim(), True))
    return wide[:, : tensor.shape[1]]


def at_odd_offset(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


VIEWS = {
    "sliced": with_gaps,
    "sliced-channels-last": channels_last_with_gaps,
    "permuted": lambda tensor: tensor.transpose(-1, -2).contiguous().transpose(-1, -2),
    "expanded-batch": lambda tensor: tensor[:1].expand(tensor.shape),
    "expanded-scalar": lambda tensor: tensor.flatten()[0].expand(tensor.shape),
    "odd-offset": at_odd_offset,
    "odd-offset-channels-last": lambda tensor: at_odd_offset(tensor.movedim(1, -1)).movedim(-1, 1),
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("operand", ["input", "weight", "grad_output"])
@each([LARGE, VIDEO])
def test_any_strides(case, operand, view, device):
    tensors = case.tensors(torch.bfloat16, device=device)
    tensors = tensors._replace(**{operand: VIEWS[view](getattr(tensors, operand))}, bias=with_gaps(tensors.bias))
    results = run(case, tensors, "custom")
    assert_exact(results, case.exact(tensors), torch.bfloat16)
    layout = memory_format(len(case.shape), operand == "input" and view.endswith("channels-last"))
    assert results.output.is_contiguous(memory_format=layout)
    assert results.grad_input.is_contiguous(memory_format=layout)


@pytest.mark.parametrize("backend", ops.BACKENDS)
@each_layout
@each([LARGE, VIDEO])
def test_empty_batch(case, channels_last, backend, device):
    case = case._replace(shape=(0, *case.shape[1:]))
    tensors = case.tensors(torch.float32, channels_last, device)
    results = run(case, tensors, backend)
    assert results.output.shape == tensors.grad_output.shape
    assert results.grad_input.shape == tensors.input.shape
    assert torch.equal(results.grad_weight, torch.zeros_like(tensors.weight))
    assert torch.equal(results.grad_bias, torch.zeros_like(tensors.bias))


@each([LARGE, VIDEO])
def test_unbatched_input(case, device):
    case = case._replace(shape=(1, *case.shape[1:]))
    tensors = case.tensors(torch.bfloat16, device=device)
    results = run(case, tensors._replace(input=tensors.input[0], grad_output=tensors.grad_output[0]), "custom")
    exact = case.exact(tensors)
    assert_exact(results, exact._replace(output=exact.output[0], grad_input=exact.grad_input[0]), torch.bfloat16)


@pytest.mark.parametrize("special", [float("nan"), float("inf")])
@each_layout
@each(FEW)
def test_special_value_stays_in_its_plane(case, channels_last, special, device):
    tensors = case.tensors(torch.bfloat16, channels_last, device)
    clean = run(case, tensors, "custom")
    place = (1, 5, *(1,) * (len(case.shape) - 2))
    tensors.input[place] = tensors.grad_output[place] = special
    results, exact = run(case, tensors, "custom"), case.exact(tensors)
    assert not results.output[~exact.output.isfinite()].isfinite().any()
    for name, plane in [("output", (1, 5)), ("grad_input", (1, 5)), ("grad_weight", 5), ("grad_bias", 5)]:
        got, want = getattr(results, name), getattr(clean, name)
        assert not got[plane].isfinite().all(), name
        got[plane] = want[plane]
        assert torch.equal(got, want), name


@each_layout
@each(FEW)
def test_repeats_bit_for_bit(case, channels_last, device):
    case = case._replace(shape=(67, *case.shape[1:]))
    tensors = case.tensors(torch.float32, channels_last, device)
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        first, *others = (run(case, tensors, "custom") for _ in range(4))
    finally:
        torch.use_deterministic_algorithms(before)
    assert_exact(first, case.exact(tensors), torch.float32)
    for other in others:
        assert all(map(torch.equal, first, other))


@each_layout
def test_bias_gradient_accumulates_in_fp32(channels_last, device):
    """A bf16 running sum of ones stops at 256."""
    case = Case("long-sum", (600, 8, 14, 12), 13)
    input, weight, bias, _ = case.tensors(torch.bfloat16, channels_last, device)
    output = convolve(case, input, weight, bias.requires_grad_(), "custom")
    output.backward(torch.ones_like(output))
    assert_close_to_exact(bias.grad, torch.full((8,), 600.0 * 14 * 12, dtype=torch.float64), torch.bfloat16)


@pytest.mark.gpu
@each_layout
@each([Case("13x13", (10_800, 64, 56, 56), 13), Case("stride-2", (10_800, 64, 56, 56), 3, stride=2)])
def test_over_2_to_the_31_elements(case, channels_last):
    """Only the first and last samples are non-zero, so that they alone give the exact results."""
    if torch.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("needs 24 GiB of free GPU memory")
    ends = case._replace(shape=(2, *case.shape[1:]))
    small = ends.tensors(torch.bfloat16, channels_last, "cuda")

    def spread(tensor):
        shape, layout = (case.shape[0], *tensor.shape[1:]), memory_format(4, channels_last)
        large = torch.empty(shape, dtype=tensor.dtype, device="cuda", memory_format=layout).zero_()
        large[0], large[-1] = tensor
        return large

    large = small._replace(input=spread(small.input), grad_output=spread(small.grad_output))
    assert large.input[:-1].numel() > 2**31
    results = run(case, large, "custom")
    output, grad_input = (torch.stack([tensor[0], tensor[-1]]) for tensor in results[:2])
    assert_exact(results._replace(output=output, grad_input=grad_input), ends.exact(small), torch.bfloat16)
    del large, results
    torch.cuda.empty_cache()


def test_upstream_gradient_of_zeros_without_memory():
    input, weight = (tensor.requires_grad_() for tensor in LARGE.tensors(torch.float32)[:2])
    ops.depthwise_conv2d(input, weight, padding=6, backend="custom").sgn().sum().backward()
    assert not input.grad.any() and not weight.grad.any()


@pytest.mark.parametrize("operand", ["input", "weight", "bias", "grad_output"])
def test_lazily_negated_operand(operand):
    tensors = LARGE.tensors(torch.float32)
    tensors = tensors._replace(**{operand: torch._neg_view(getattr(tensors, operand))})
    assert_exact(run(LARGE, tensors, "custom"), LARGE.exact(tensors), torch.float32)
