"""1-D and transposed depthwise convolution: their values, and how they work with the rest of PyTorch."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from accuracy import assert_close_to_exact
from depthwise_cases import CASES_1D, DTYPES, TRANSPOSED_CASES, Case, TransposedCase
from depthwise_runs import assert_exact, assert_runs_exactly, convolve, run
from emulator import GPUS, EmulatedGpu
from torch.utils.flop_counter import FlopCounterMode
from trials.dry_run import PASSES, launches
from widekernel import ops
from widekernel.ops.depthwise import arguments, cpu, cuda, cudnn, dispatch, eager, operator

CASES = CASES_1D + TRANSPOSED_CASES
NAMED = {case.name: case for case in CASES}
CAUSAL, IMAGE, VOLUME = NAMED["causal-31"], NAMED["transposed-7x7"], NAMED["transposed-5x5x5"]
FEW = [CAUSAL, IMAGE, VOLUME]
AWKWARD = [NAMED["causal-all-at-once"], NAMED["transposed-all-at-once-3d"]]

each_layout = pytest.mark.parametrize("channels_last", [False, True], ids=["contiguous", "channels_last"])
each_way = pytest.mark.parametrize("registered", [False, True], ids=["eager", "registered"])


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


def way(registered):
    """Any dispatch mode sends calls through the registered operators."""
    return FlopCounterMode(display=False) if registered else torch.enable_grad()


@pytest.fixture(autouse=True)
def _fresh_compiler_and_no_tf32():
    torch.compiler.reset()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture
def unbound(monkeypatch):
    """For tests that change what a call is bound to."""
    monkeypatch.setattr(eager, "bindings", eager._Call)


@each(CASES)
def test_kernels(case, device, every_variant):
    """On a GPU, where each setting compiles kernels, the cases take turns at the dtypes and layouts."""
    settings = list(itertools.product(DTYPES, (False, True)))
    if device == "cuda" and not every_variant:
        settings = [settings[(CASES.index(case) + step) % 8] for step in (0, 3)]
    for dtype, channels_last in settings:
        assert_runs_exactly(case, dtype, channels_last, device, "custom")


@pytest.mark.parametrize(
    ("name", "dtype", "channels_last"),
    [
        ("causal-31", torch.bfloat16, False),
        ("causal-255-on-40", torch.float32, False),
        ("transposed-5x5x5", torch.bfloat16, True),
        ("transposed-stride-1", torch.float16, False),
    ],
    ids=str,
)
def test_cuda_kernels_in_the_emulator(name, dtype, channels_last, unbound, monkeypatch):
    def emulated(_, geometry):
        return cuda.Passes(geometry, dtype, dtype, EmulatedGpu(GPUS[90]))

    monkeypatch.setattr(dispatch, "_WithGeometry", emulated)
    assert_runs_exactly(NAMED[name], dtype, channels_last, "cpu", "custom")


@each_layout
@each(CASES)
def test_registered_operators(case, channels_last):
    for backend in ("custom", "torch"):
        with way(registered=True):
            assert_runs_exactly(case, torch.float64, channels_last, "cpu", backend)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@each(CASES)
def test_backend_torch(case, device):
    assert_runs_exactly(case, torch.float64, True, device, "torch")


@each(CASES)
def test_backend_cudnn(case, device, unbound, monkeypatch):
    """The calls that reach cuDNN on a GPU also run on the CPU."""
    if device == "cpu":
        monkeypatch.setattr(cudnn, "absence", lambda device: None)
    assert_runs_exactly(case, torch.float64, CASES.index(case) % 2 == 1, device, "cudnn")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@each(FEW)
def test_auto_keeps_the_bounds_on_pytorchs_kernels(case, dtype, unbound, monkeypatch):
    monkeypatch.setattr(cpu, "preferred", lambda *_: False)
    assert_runs_exactly(case, dtype, False, "cpu", "auto")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_million_samples_under_255_taps(dtype, device):
    """The oracle is an FFT, since PyTorch's float64 convolution would unfold gigabytes. The signal has a mean."""
    case = Case("long", (1, 1, 10**6), 255, padding="causal")
    tensors = case.tensors(dtype, device=device)
    tensors = tensors._replace(input=tensors.input + 3, grad_output=tensors.grad_output + 3)
    input, weight, bias = operands = [tensor.double().requires_grad_() for tensor in tensors[:3]]
    spectrum = torch.fft.rfft(input, 2**20) * torch.fft.rfft(weight.flip(2), 2**20)
    output = torch.fft.irfft(spectrum)[..., : 10**6] + bias
    exact = (output, *torch.autograd.grad(output, operands, tensors.grad_output.double()))
    assert_exact(run(case, tensors, "custom"), exact, dtype)


@pytest.mark.gpu
@each([Case("causal", (2200, 64, 16384), 31, padding="causal"), TransposedCase("up", (11_000, 64, 28, 28), 4, 2, 1)])
def test_over_2_to_the_31_elements(case):
    """Only the first and last samples are non-zero, so that they alone give the exact results."""
    if torch.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("needs 24 GiB of free GPU memory")
    ends = case._replace(shape=(2, *case.shape[1:]))
    small = ends.tensors(torch.bfloat16, device="cuda")

    def spread(tensor):
        large = tensor.new_zeros(case.shape[0], *tensor.shape[1:])
        large[0], large[-1] = tensor
        return large

    results = run(case, small._replace(input=spread(small.input), grad_output=spread(small.grad_output)), "custom")
    assert results.output[:-1].numel() > 2**31
    output, grad_input = (torch.stack([tensor[0], tensor[-1]]) for tensor in results[:2])
    assert_exact(results._replace(output=output, grad_input=grad_input), ends.exact(small), torch.bfloat16)
    del results
    torch.cuda.empty_cache()


VIEWS = {
    "sliced": lambda tensor: torch.repeat_interleave(tensor, 2, dim=-1)[..., ::2],
    "permuted": lambda tensor: tensor.transpose(-1, -2).contiguous().transpose(-1, -2),
    "expanded": lambda tensor: tensor[:1].expand(tensor.shape),
    "odd-offset": lambda tensor: tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor),
}


@pytest.mark.parametrize("view", VIEWS)
@each([CAUSAL, IMAGE])
def test_any_strides(case, view, device):
    tensors = case.tensors(torch.bfloat16, device=device)
    for name in tensors._fields:
        if name != "bias" or view != "permuted":
            changed = tensors._replace(**{name: VIEWS[view](getattr(tensors, name))})
            results = run(case, changed, "custom")
            assert_exact(results, case.exact(changed), torch.bfloat16)
            assert results.output.is_contiguous()


@pytest.mark.parametrize("backend", ops.BACKENDS)
@each(FEW + AWKWARD)
def test_empty_batch(case, backend, device):
    case = case._replace(shape=(0, *case.shape[1:]))
    tensors = case.tensors(torch.float32, device=device)
    results = run(case, tensors, backend)
    assert (results.output.shape, results.grad_input.shape) == (tensors.grad_output.shape, tensors.input.shape)
    assert torch.equal(results.grad_weight, torch.zeros_like(tensors.weight)) and not results.grad_bias.any()


@pytest.mark.parametrize("special", [float("nan"), float("inf")])
@each(FEW)
def test_special_value_stays_in_its_plane(case, special, device):
    tensors = case.tensors(torch.bfloat16, device=device)
    clean = run(case, tensors, "custom")
    tensors.input[1, 2].view(-1)[7] = tensors.grad_output[1, 2].view(-1)[7] = special
    results = run(case, tensors, "custom")
    for got, want, plane in zip(results, clean, [(1, 2), (1, 2), 2, 2], strict=True):
        assert not got[plane].isfinite().all()
        got[plane] = want[plane]
        assert torch.equal(got, want)


@each(FEW)
def test_repeats_bit_for_bit(case, device):
    case = case._replace(shape=(67, *case.shape[1:]))
    tensors = case.tensors(torch.bfloat16, device=device)
    assert all(map(torch.equal, run(case, tensors, "custom"), run(case, tensors, "custom")))


@each_way
@pytest.mark.parametrize("wanted", list(itertools.product([False, True], repeat=3))[1:], ids=str)
def test_transposed_computes_only_the_gradients_asked_for(wanted, registered, monkeypatch):
    passes = []

    def counted(name, original):
        return lambda *operands: passes.append(name) or original(*operands)

    for name in ("forward", "weight_gradient"):
        monkeypatch.setattr(dispatch.Convolution, name, counted(name, getattr(dispatch.Convolution, name)))
    tensors = IMAGE.tensors(torch.float32)
    operands = [tensor.requires_grad_(flag) for tensor, flag in zip(tensors, wanted, strict=False)]
    with way(registered):
        convolve(IMAGE, *operands, "custom").mul_(1).backward(tensors.grad_output)  # in place, as activations are
    assert passes == list(itertools.compress(["forward", "weight_gradient"], wanted))
    for operand, want in zip(operands, IMAGE.exact(tensors)[1:], strict=True):
        if operand.requires_grad:
            assert_close_to_exact(operand.grad, want, torch.float32)


@each([Case("causal", (1, 2, 5), 3, 2, "causal", 2), TransposedCase("transposed", (1, 2, 2, 2), 2, 2, 1, 2, 3, 2)])
def test_first_and_second_derivatives(case, device):
    operands = [tensor.requires_grad_() for tensor in case.tensors(torch.float64, device=device)[:3]]

    def function(*operands):
        return convolve(case, *operands, "custom")

    assert torch.autograd.gradcheck(function, operands, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(function, operands)


def test_opcheck(device):
    input, weight, bias, output = (each.requires_grad_() for each in IMAGE.tensors(torch.float32, True, device))
    options = ([2, 2], [3, 3], [1, 1], True, "custom")
    torch.library.opcheck(operator.transposed, (input, weight, bias, output.shape, *options))
    operands = [each.requires_grad_() for each in CAUSAL.tensors(torch.float32, device=device)[:3]]
    torch.library.opcheck(operator.forward, (*operands, [1], [], [1], False, "custom"))


@each_way
@each([CAUSAL, IMAGE, AWKWARD[1]])
def test_autocast(case, registered, device):
    rounded = case.tensors(torch.bfloat16, device=device)
    operands = [tensor.float().requires_grad_() for tensor in rounded[:3]]
    with torch.autocast(device, torch.bfloat16), way(registered):
        output = convolve(case, *operands, "custom")
    output.backward(rounded.grad_output)
    assert_exact((output, *(each.grad.bfloat16() for each in operands)), case.exact(rounded), torch.bfloat16)


@pytest.mark.parametrize("backend", ["custom", "torch", "cudnn"])
@each([NAMED["causal-all-at-once"], TransposedCase("transposed", (2, 3, 5), 3, 2, 1, 2, 3, multiplier=2)])
def test_compiles_with_symbolic_settings(case, backend, device, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(cudnn, "absence", lambda device: None)
    function = torch.compile(convolve, fullgraph=True, dynamic=True, backend="aot_eager")
    with ops.use_backend(backend):
        assert_runs_exactly(case, torch.float32, False, device, backend, lambda *each: function(*each[:-1]))


@each_layout
@each(CASES)
def test_meta_tensors_agree_with_the_kernels(case, channels_last):
    real, meta = (run(case, case.tensors(torch.float32, channels_last, each), "custom") for each in ("cpu", "meta"))
    assert (real.output.stride(), real.output.dtype) == (meta.output.stride(), meta.output.dtype)
    assert [each.shape for each in real if each is not None] == [each.shape for each in meta if each is not None]


@pytest.mark.parametrize("backend", ["custom", "torch"])
@each([CAUSAL, IMAGE, NAMED["transposed-all-at-once"]])
def test_flop_counter(case, backend):
    input, weight, bias, _ = tensors = case.tensors(torch.float64)
    with FlopCounterMode(display=False) as pytorch:
        if case is CAUSAL:
            F.conv1d(F.pad(input, (30, 0)), weight, bias, groups=input.shape[1])
        else:
            F.conv_transpose2d(input, weight, bias, groups=input.shape[1], **case.options())
    with FlopCounterMode(display=False) as ours:
        run(case, tensors, backend)
    assert ours.get_total_flops() == 3 * pytorch.get_total_flops() > 0


@pytest.mark.gpu
@each(FEW)
def test_cuda_graph_on_a_side_stream(case):
    tensors = case.tensors(torch.bfloat16, device="cuda")
    run(case, tensors, "custom")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = run(case, tensors, "custom")
    tensors.input.normal_()
    graph.replay()
    assert_exact(results, case.exact(tensors), torch.bfloat16)


@pytest.mark.parametrize(
    ("kernel", "padding", "channels_last"),
    [((4,), "causal", False), ((31,), "causal", False), ((255,), 127, False), ((7, 7), 3, False), ((5, 5, 5), 2, True)],
    ids=str,
)
def test_200_sizes_need_at_most_12_variants_per_pass(kernel, padding, channels_last):
    """Signals have stride 1, and the others are transposed with stride 2."""
    draw, variants, axes = random.Random(0), {name: set() for name in PASSES}, len(kernel)
    for _ in range(200):
        batch, *size = (round(most ** draw.random()) for most in (16, *[10**5 if axes == 1 else 128] * axes))
        shapes = (batch, 8, *size), (8, 1, *kernel)
        if axes == 1:
            geometry = arguments.checked_geometry(*shapes, None, 1, padding, 1, channels_last)
        else:
            window = arguments.check_window(axes, (2, padding, 0, 1))
            geometry = arguments.transposed_geometry(*shapes, window, channels_last)
        for name in PASSES:
            variants[name] |= {launch.variant for launch in launches(name, geometry, torch.bfloat16, GPUS[90])}
    assert max(map(len, variants.values())) <= 12, {name: len(found) for name, found in variants.items()}


@each_way
@pytest.mark.parametrize(
    ("name", "wrong", "error"),
    [
        ("input", torch.ones(6, 6), ValueError),
        ("weight", torch.ones(8, 1, 3, 3), ValueError),
        ("weight", torch.ones(4, 2, 3), ValueError),
        ("weight", torch.ones(4, 0, 3, 3), ValueError),
        ("weight", None, TypeError),
        ("bias", torch.ones(4), ValueError),
        ("stride", 0, ValueError),
        ("padding", "same", TypeError),
        ("padding", 7, ValueError),
        ("output_padding", 2, ValueError),
        ("output_padding", [0, -1], ValueError),
        ("output_padding", 0.0, TypeError),
        ("dilation", (1, 1, 1), ValueError),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_wrong_argument_of_a_transposed_convolution(name, wrong, error, registered):
    right = {"input": torch.ones(2, 4, 6, 6), "weight": torch.ones(4, 2, 3, 3), "bias": torch.ones(8), "stride": 2}
    with way(registered):
        assert ops.depthwise_conv_transpose2d(**right).shape == (2, 8, 13, 13)
        with pytest.raises(error, match=name):
            ops.depthwise_conv_transpose2d(**{**right, name: wrong})


def test_only_signals_are_causal():
    with pytest.raises(ValueError, match="padding must be integers, 'same' or 'valid'"):
        ops.depthwise_conv2d(torch.ones(1, 2, 3, 3), torch.ones(2, 1, 1, 3), padding="causal")
    with pytest.raises(ValueError, match="padding must be an integer, 'causal'"):
        ops.depthwise_conv1d(torch.ones(1, 2, 3), torch.ones(2, 1, 3), padding="casual")
    got = ops.depthwise_conv1d(torch.tensor([[1.0, 2, 3]]), torch.tensor([[[10.0, 1]]]), None, [1], "causal")
    assert got.tolist() == [[1, 12, 23]]


def test_registered_transposed_operator_checks_before_it_launches():
    input, weight, bias, output = IMAGE.tensors(torch.float32)
    options = ([2, 2], [3, 3], [1, 1], False, "custom")
    with pytest.raises(ValueError, match="input must have shape"):
        operator.transposed(input[..., 1:], weight, bias, output.shape, *options)
    with pytest.raises(ValueError, match="output_shape"):
        operator.transposed(input, weight, bias, output[:, :4].shape, *options)
