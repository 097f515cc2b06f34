"""The CPU depthwise kernels against PyTorch in float64."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from accuracy import assert_close_to_exact
from widekernel.errors import UserError
from widekernel.ops.depthwise import cpu, dispatch
from widekernel.ops.depthwise.geometry import Geometry
from widekernel.ops.runtime import cpp, threads
from widekernel.ops.runtime.errors import KernelError
from widekernel.ops.runtime.plan import ELEMENTS, Variant

both_layouts = pytest.mark.parametrize("channels_last", [False, True], ids=["contiguous", "channels_last"])


def make_geometry(shape, kernel, stride=1, padding=None, dilation=1, multiplier=1, channels_last=False, after=None):
    """Padding defaults to half the kernel's reach, and that after the map to that before it."""
    batch, channels, *size = shape
    kernel, stride, dilation = (v if isinstance(v, tuple) else (v,) * len(size) for v in (kernel, stride, dilation))
    reach = [(k - 1) * d for k, d in zip(kernel, dilation, strict=True)]
    padding = padding or tuple(r // 2 for r in reach)
    axes = zip(size, padding, after or padding, reach, stride, strict=True)
    out_size = tuple((n + p + q - r - 1) // s + 1 for n, p, q, r, s in axes)
    return Geometry(
        batch, channels, multiplier, tuple(size), out_size, kernel, stride, padding, dilation, channels_last
    )


def random_geometry(rng):
    axes = rng.choice([2, 2, 3])
    dense = rng.random() < 0.4

    def draw(*choices):
        return tuple(rng.choice(choices) for _ in range(axes))

    while True:
        size = (*draw(1, 2, 3, 5, 9)[1:], rng.randint(1, 34))
        geometry = make_geometry(
            (rng.choice([1, 2, 5]), rng.choice([1, 3, 8, 17]), *size),
            kernel=(*draw(1, 2, 3, 5)[1:], rng.choice([1, 2, 3, 4, 7, 12, 19, 31])),
            stride=1 if dense else draw(1, 1, 2, 3, 4, 6),
            dilation=1 if dense else draw(1, 1, 2, 3, 4),
            padding=(*draw(0, 1, 2, 6)[1:], rng.randint(0, 20)),
            after=(*draw(0, 1, 2, 6)[1:], rng.randint(0, 20)),
            multiplier=rng.choice([1, 1, 2, 3]),
            channels_last=rng.random() < 0.5,
        )
        if min(geometry.out_size) > 0:
            return geometry


def layout_of(geometry):
    if not geometry.channels_last:
        return torch.contiguous_format
    return torch.channels_last if len(geometry.size) == 2 else torch.channels_last_3d


def make_operands(geometry, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    shapes = geometry.input_shape, geometry.weight_shape, geometry.weight_shape[:1], geometry.output_shape
    x, weight, bias, dy = (torch.randn(shape, generator=generator).to(dtype) for shape in shapes)
    layout = layout_of(geometry)
    return x.contiguous(memory_format=layout), weight, bias, dy.contiguous(memory_format=layout)


def three_passes(geometry, x, weight, bias, dy):
    return (
        cpu.forward(x, weight, bias, geometry),
        cpu.input_gradient(dy, weight, geometry),
        cpu.weight_gradient(x, dy, geometry),
    )


def reference(geometry, x, weight, bias, dy):
    g = geometry
    x, weight = (tensor.double().contiguous().detach().requires_grad_() for tensor in (x, weight))
    pads = []
    for n, out, k, s, d, p in zip(g.size, g.out_size, g.kernel, g.stride, g.dilation, g.padding, strict=True):
        pads = [p, max(0, (out - 1) * s + (k - 1) * d + 1 - p - n), *pads]
    convolve = F.conv2d if len(g.size) == 2 else F.conv3d
    y = convolve(F.pad(x, pads), weight, None if bias is None else bias.double(), g.stride, 0, g.dilation, g.channels)
    return y.detach(), *torch.autograd.grad(y, (x, weight), dy.double())


def check(geometry, dtype=torch.float32, operands=None):
    operands = operands or make_operands(geometry, dtype)
    layouts = layout_of(geometry), layout_of(geometry), torch.contiguous_format
    results = zip(three_passes(geometry, *operands), reference(geometry, *operands), layouts, strict=True)
    for name, (got, want, layout) in zip(("output", "grad_input", "grad_weight"), results, strict=True):
        assert_close_to_exact(got, want, dtype, f"{name} of {geometry}")
        assert got.is_contiguous(memory_format=layout)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(autouse=True)
def one_thread_by_default(set_threads):
    """The reference makes thousands of tiny parallel calls, which crawl on a busy machine."""
    set_threads(1)


CASES = {
    "31 on 14": dict(shape=(3, 9, 14, 14), kernel=31),
    "31 on 7": dict(shape=(3, 24, 7, 7), kernel=31),
    "31 on 4": dict(shape=(5, 25, 4, 4), kernel=31),
    "13 on 12x4": dict(shape=(1, 23, 12, 4), kernel=13),
    "51x5": dict(shape=(1, 3, 30, 17), kernel=(51, 5)),
    "5x51": dict(shape=(1, 3, 17, 60), kernel=(5, 51)),
    "101x101": dict(shape=(1, 1, 20, 24), kernel=101),
    "kernel longer than one sum": dict(shape=(1, 2, 2, 400), kernel=(1, 301)),
    "even": dict(shape=(2, 8, 9, 10), kernel=(4, 6), padding=(1, 2), after=(2, 3)),
    "1x1 map": dict(shape=(3, 249, 1, 1), kernel=3),
    "large batch": dict(shape=(504, 3, 5, 5), kernel=3),
    "stride 2": dict(shape=(4, 16, 14, 14), kernel=3, stride=2),
    "stride past the kernel": dict(shape=(2, 5, 17, 40), kernel=2, stride=(3, 5)),
    "dilation": dict(shape=(2, 5, 20, 21), kernel=5, dilation=(2, 7)),
    "multiplier": dict(shape=(2, 11, 9, 9), kernel=5, multiplier=2),
    "bands of rows": dict(shape=(2, 2, 150, 90), kernel=5),
    "bands of strided rows": dict(shape=(1, 2, 201, 130), kernel=4, stride=(3, 2), dilation=(2, 1)),
    "3x3x3": dict(shape=(2, 9, 5, 8, 9), kernel=3),
    "3x3x3 strided": dict(shape=(2, 9, 4, 12, 12), kernel=3, stride=(1, 2, 2)),
    "5x1x1": dict(shape=(2, 8, 7, 3, 3), kernel=(5, 1, 1)),
    "3x13x13 on one frame": dict(shape=(1, 3, 1, 14, 14), kernel=(3, 13, 13)),
    "slabs and bands": dict(shape=(1, 2, 21, 70, 66), kernel=(3, 2, 3), stride=(2, 1, 1)),
}


@both_layouts
@pytest.mark.parametrize("case", CASES)
def test_cases(case, channels_last):
    check(make_geometry(**CASES[case], channels_last=channels_last))


@pytest.mark.parametrize("dtype", ELEMENTS, ids=str)
def test_random_geometries(dtype):
    rng = random.Random(str(dtype))
    for _ in range(400 if dtype == torch.float32 else 60):
        check(random_geometry(rng), dtype)


@pytest.mark.parametrize("vector_bytes", [16, 64])
def test_vector_widths_of_other_processors(vector_bytes, monkeypatch):
    library = cpp.load_library(Variant(cpu.SOURCE, (("ELEMENT", "f32"), ("VECTOR_BYTES", vector_bytes))))
    monkeypatch.setattr(cpp, "library_or_reason", lambda source, dtype: library)
    rng = random.Random(vector_bytes)
    for _ in range(60):
        check(random_geometry(rng))


def test_no_bias():
    geometry = make_geometry((2, 9, 6, 6), 3)
    x, weight, _, dy = make_operands(geometry)
    check(geometry, operands=(x, weight, None, dy))


@both_layouts
def test_operands_at_odd_offsets(channels_last):
    def shifted(tensor):
        return torch.empty(tensor.numel() + 1).as_strided(tensor.shape, tensor.stride(), 1).copy_(tensor)

    geometry = make_geometry((2, 17, 9, 9), 5, channels_last=channels_last)
    check(geometry, operands=tuple(map(shifted, make_operands(geometry))))


@pytest.mark.parametrize(
    "shape, kernel",
    [((64, 1, 128, 128), 3), ((1, 1, 1, 500_000), (1, 3)), ((20_000, 1, 2, 2), 1), ((1, 1, 45, 45), 45)],
)
def test_long_sums_of_equal_terms_do_not_drift(shape, kernel):
    geometry = make_geometry(shape, kernel)
    x, weight, bias, dy = make_operands(geometry)
    check(geometry, operands=(x.fill_(0.1), weight.fill_(0.7), bias, dy.fill_(1.3)))


@both_layouts
def test_an_input_of_over_two_billion_elements(channels_last, tmp_path):
    """It lies in a sparse file, and a huge stride reads only one corner of each map."""
    huge = make_geometry((3, 8, 1, 2**14, 2**13), (1, 3, 3), 2**14, (0, 0, 0), channels_last=channels_last)
    corner = huge._replace(size=(1, 3, 3))
    operands = x, weight, bias, dy = make_operands(corner, torch.bfloat16)
    strides = torch.empty(huge.input_shape, device="meta", memory_format=layout_of(huge)).stride()
    file = torch.from_file(str(tmp_path / "input"), shared=True, size=math.prod(huge.input_shape), dtype=x.dtype)
    (tmp_path / "input").unlink()
    input = file.as_strided(huge.input_shape, strides)
    input[..., :3, :3] = x
    output, _, grad_weight = reference(corner, *operands)
    assert_close_to_exact(cpu.forward(input, weight, bias, huge), output, x.dtype)
    assert_close_to_exact(cpu.weight_gradient(input, dy, huge), grad_weight, x.dtype)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("factor", [1.0, 1.5, 0.3, 1000.0])
def test_every_half_precision_value_is_read_and_rounded_as_in_pytorch(dtype, factor):
    x = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).view(1, 16, 64, 64)
    weight = torch.full((16, 1, 1, 1), factor, dtype=dtype)
    got = cpu.forward(x, weight, None, make_geometry(x.shape, 1))
    want = (x.float() * weight[0].float()).to(dtype)
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


@both_layouts
@pytest.mark.parametrize("value", [float("nan"), float("inf")])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_bad_value_reaches_only_the_results_that_read_it(dtype, value, channels_last):
    geometry = make_geometry((3, 11, 9, 9), 5, channels_last=channels_last)
    x, weight, bias, dy = make_operands(geometry, dtype)
    x[1, 10, 0, 8] = dy[2, 3, 4, 4] = value
    operands = x, weight, bias, dy
    for got, want in zip(three_passes(geometry, *operands), reference(geometry, *operands), strict=True):
        assert not got.isfinite().all()
        assert torch.equal(got.isfinite(), want.isfinite())


@pytest.mark.parametrize("openmp", [True, False], ids=["openmp", "own_threads"])
@pytest.mark.parametrize("shape", [(16, 3, 30, 30), (1, 2, 120, 50), (4, 130, 9, 9), (1, 9, 12, 20, 20)], ids=str)
def test_threads_are_right_and_repeat_bit_for_bit(shape, openmp, set_threads, monkeypatch):
    if not openmp:
        monkeypatch.setattr(threads, "openmp_entry", lambda: None)
    geometry = make_geometry(shape, 5)
    operands = make_operands(geometry)
    want = reference(geometry, *operands)
    set_threads(3)
    runs = [three_passes(geometry, *operands) for _ in range(4)]
    set_threads(1)
    for first, exact, *repeats in zip(runs[0], want, *runs[1:], strict=True):
        assert_close_to_exact(first, exact, torch.float32)
        assert all(torch.equal(first, repeat) for repeat in repeats)


def test_other_devices_have_only_the_definition():
    call = (make_geometry((1, 8, 8, 8), 3), torch.float16, torch.device("mps"))
    assert dispatch.decide("auto", *call).backend == "torch"
    with pytest.raises(UserError, match="no kernels for mps"):
        dispatch.decide("custom", *call)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="the rule is about oneDNN")
def test_pytorch_is_preferred_only_for_small_kernels_that_it_runs_well():
    def preferred(shape, kernel, dtype=torch.float32, **options):
        return cpu.preferred(make_geometry(shape, kernel, **options), dtype, torch.device("cpu"))

    image, clip = (8, 64, 14, 14), (2, 64, 8, 14, 14)
    assert not preferred(image, 3, channels_last=True) and not preferred((8, 1, 14, 14), 1)
    assert preferred(image, 3) and preferred(image, 31, channels_last=True) and preferred(clip, 3, channels_last=True)
    assert preferred(image, 3, torch.bfloat16, channels_last=True)
    assert preferred(image, 3, dilation=2, channels_last=True)


def test_a_failed_build_is_an_unsupported_reason_with_the_log(tmp_path, monkeypatch):
    (tmp_path / "broken.cpp").write_text("#error no such luck\n")
    monkeypatch.setattr(cpu, "SOURCE", tmp_path / "broken.cpp")
    geometry = make_geometry((1, 8, 8, 8), 3)
    assert "no such luck" in cpu.unsupported_reason(geometry, torch.float32, torch.device("cpu"))
    with pytest.raises(KernelError, match="no such luck"):
        three_passes(geometry, *make_operands(geometry))
