"""`ops.dcnv4` against the original kernels' results, and against the formula in float64."""

import functools
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from accuracy import assert_close_to_exact, relative_error
from dcnv4_cases import NAMES, Case, draw, exact, passes
from widekernel import ops
from widekernel.ops.dcnv4 import definition

DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.float64]
SMALL = Case()
CASES = {
    "small": SMALL,
    "several tiles": Case(size=(21, 35), group_channels=32, offset_scale=2.0),
    **{f"{count} channels per group": Case(groups=3, group_channels=count) for count in (1, 3, 12, 20, 249)},
    **{f"{count} channels": Case(groups=count, group_channels=1, size=(3, 4)) for count in (1, 23, 24, 25)},
    **{f"batch {count}": Case(batch=count, size=(2, 3)) for count in (0, 1, 3, 257)},
    "batch x channels over 65,535": Case(batch=504, size=(1, 1), groups=1, group_channels=131),
    "80 groups": Case(batch=1, groups=80),
    "one pixel": Case(size=(1, 1)),
    "stride 2": Case(size=(9, 12), stride=2, offset_scale=1.5),
    "kernel 1": Case(kernel_size=1, padding=0),
    "kernel 5": Case(kernel_size=5, padding=2, offset_scale=0.7),
    "kernel 3x5 with no centre": Case(kernel_size=(3, 5), padding=(1, 2), remove_center=True),
    "even kernel with no centre": Case(kernel_size=(4, 2), dilation=(1, 3), remove_center=True, offset_scale=0.5),
    "kernel larger than the map": Case(size=(3, 4), kernel_size=9, padding=4),
    "unequal axes": Case(size=(9, 12), stride=(1, 3), padding=(0, 5), dilation=(3, 2)),
    "unpadded columns": Case(groups=3, padded=False),
    "negative scale": Case(offset_scale=-1.0),
    "4096 wide": Case(batch=1, size=(2, 4096), groups=1),
}
LAYOUTS = {
    "permuted from planes": lambda x: x.permute(0, 3, 1, 2).contiguous().permute(0, 2, 3, 1),
    "torch.channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "sliced": lambda x: x.repeat_interleave(2, 3)[..., ::2],
    "cropped": lambda x: F.pad(x, (1, 2, 3, 4), value=torch.nan)[..., 3:-4, 1:-2],
    "transposed": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "expanded": lambda x: x[:1, :, :1].expand_as(x),
    "odd offset": lambda x: F.pad(x.flatten(), (1, 0))[1:].view_as(x),
}


@pytest.fixture(params=["custom", "torch"])
def backend(request):
    return request.param


def check(case, tensors, backends=("custom", "torch")):
    wanted = exact(tensors, case)
    for backend in backends:
        results = passes(ops.dcnv4, tensors, **case.options, backend=backend)
        for name, got, want in zip(NAMES, results, wanted, strict=True):
            assert_close_to_exact(got, want, tensors[0].dtype, f"{name} of {backend}")
    return results


@pytest.mark.parametrize("index", range(4))
def test_results_of_the_original_kernels(index, backend, device):
    stored = np.load(Path(__file__).parents[2] / "reference" / "dcnv4_op.npz")
    *window, groups, _, scale, remove_center = stored[f"{index}.settings"]
    tensors = [
        torch.tensor(stored[f"{index}.{name}"], device=device) for name in ("value", "offset_mask", "grad_output")
    ]
    options = dict(zip(("kernel_size", "stride", "padding", "dilation"), map(int, window), strict=True))
    options |= {"groups": int(groups), "offset_scale": scale, "remove_center": remove_center, "backend": backend}
    for name, got in zip(NAMES, passes(ops.dcnv4, tensors, **options), strict=True):
        assert relative_error(got.cpu(), torch.tensor(stored[f"{index}.{name}"])) < 2e-6


@pytest.mark.parametrize("name", CASES)
def test_output_and_gradients_match_float64(name, device, every_variant):
    """On a GPU each case compiles kernels of its own, so the cases take turns at the dtypes."""
    for dtype in DTYPES if device == "cpu" or every_variant else [DTYPES[list(CASES).index(name) % len(DTYPES)]]:
        check(CASES[name], draw(CASES[name], dtype, device))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_right_edge_of_a_wide_map_is_as_exact_as_the_left(dtype, backend, device):
    case = CASES["4096 wide"]
    tensors = draw(case, dtype, device)
    for got, want in zip(passes(ops.dcnv4, tensors, groups=1, backend=backend), exact(tensors, case), strict=True):
        left, right = (
            relative_error(got[:, :, edge].cpu(), want[:, :, edge]) for edge in (slice(256), slice(-256, None))
        )
        assert right < 1.5 * left


def _toward_one_pixel(offsets):
    rows, columns = (torch.arange(length, device=offsets.device) for length in offsets.shape[1:3])
    grid = torch.tensor(SMALL.taps, device=offsets.device) - 1
    return torch.stack(torch.meshgrid(3.25 - columns, 2.5 - rows, indexing="xy"), -1)[:, :, None, None] - grid


OFFSETS = {
    "zero": lambda offsets: offsets * 0,
    "integers": torch.round,
    "on and beside the border": lambda offsets: (offsets * 4).round() / 2,
    "just short of integers": lambda offsets: offsets.clamp(-1, 1) * 1e-9,
    "far": lambda offsets: offsets.where(offsets.abs() < 2, offsets.sign() * 1e9),
    "infinite": lambda offsets: offsets.where(offsets.abs() < 2, offsets.sign() * torch.inf),
    "every point on one pixel": _toward_one_pixel,
}


@pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
@pytest.mark.parametrize("kind", OFFSETS)
def test_awkward_offsets(kind, dtype, device):
    tensors = draw(SMALL, dtype, device)
    SMALL.offsets(tensors[1]).copy_(OFFSETS[kind](SMALL.offsets(tensors[1])))
    check(SMALL, tensors)


def test_with_no_offsets_it_is_a_depthwise_convolution_with_transposed_taps(backend, device):
    case = Case(groups=4, group_channels=1, kernel_size=(3, 5), stride=2, dilation=(2, 1))
    value, offset_mask, _ = draw(case, torch.float64, device)
    weight = torch.randn(4, 1, 3, 5, dtype=torch.float64, device=device)
    case.weights(offset_mask.zero_()).copy_(weight.mT.flatten(1))
    want = F.conv2d(value.permute(0, 3, 1, 2), weight, None, 2, 1, (2, 1), 4).permute(0, 2, 3, 1)
    assert_close_to_exact(ops.dcnv4(value, offset_mask, **case.options, backend=backend), want, torch.float64)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(layout, backend, device):
    tensors = [LAYOUTS[layout](tensor) for tensor in draw(SMALL, device=device)]
    output, *_ = check(SMALL, tensors, [backend])
    keeps_strides = layout in ("permuted from planes", "torch.channels_last")
    assert output.stride() == tensors[0].stride() if keeps_strides else output.is_contiguous()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("operand", ["value", "weight", "grad_output"])
def test_nan_and_inf_show_and_stay_in_their_sample_and_channels(operand, poison, dtype, backend, device):
    value, offset_mask, grad_output = tensors = draw(SMALL, dtype, device)
    SMALL.offsets(offset_mask).clamp_(-0.9, 0.9)
    wanted = exact(tensors, SMALL)
    if operand == "weight":
        SMALL.weights(offset_mask)[1, 3, 3, 1, 4] = poison
    else:
        (value if operand == "value" else grad_output)[1, 3, 3, 20] = poison
    channels = slice(16, 32) if operand == "weight" else slice(20, 21)
    spared = {"value": "grad_value", "weight": None, "grad_output": "output"}[operand]
    results = passes(ops.dcnv4, tensors, groups=2, backend=backend)
    for name, got, want in zip(NAMES, results, wanted, strict=True):
        if name != spared:
            reached = (1, ..., slice(27, 54) if name == "grad_offset_mask" else channels)
            assert not got[reached].isfinite().all(), name
            got[reached] = want[reached] = 0
        assert_close_to_exact(got, want, dtype, name)


@pytest.mark.parametrize("group_channels", [3, 12])
def test_a_group_of_nans_leaves_the_groups_beside_it(group_channels, backend, device):
    case = Case(groups=3, group_channels=group_channels)
    tensors = draw(case, device=device)
    wanted = exact(tensors, case)
    tensors[0][..., group_channels : 2 * group_channels] = torch.nan
    for name, got, want in zip(NAMES, passes(ops.dcnv4, tensors, groups=3, backend=backend), wanted, strict=True):
        width = 27 if name == "grad_offset_mask" else group_channels
        got[..., width : 2 * width] = want[..., width : 2 * width] = 0
        assert_close_to_exact(got, want, torch.float32, name)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("axis", [0, 1])
def test_a_nan_offset_shows_in_its_output_and_its_points_gradients(axis, dtype, backend, device):
    tensors = draw(SMALL, dtype, device)
    SMALL.offsets(tensors[1])[1, 2, 3, 1, 4, axis] = torch.nan
    output, _, gradient = wanted = exact(tensors, SMALL)  # without that point
    output[1, 2, 3, 16:] = SMALL.offsets(gradient)[1, 2, 3, 1, 4] = SMALL.weights(gradient)[1, 2, 3, 1, 4] = torch.nan
    for name, got, want in zip(NAMES, passes(ops.dcnv4, tensors, groups=2, backend=backend), wanted, strict=True):
        assert torch.equal(got.isnan().cpu(), want.isnan()), name
        assert_close_to_exact(got.nan_to_num(), want.nan_to_num(), dtype, name)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_points_outside_add_nothing_whatever_their_weights(dtype, backend, device):
    tensors = draw(SMALL, dtype, device)
    SMALL.offsets(tensors[1])[0, 2, 3, 0] = 100
    wanted = exact(tensors, SMALL)
    SMALL.weights(tensors[1])[0, 2, 3, 0] = torch.nan
    for name, got, want in zip(NAMES, passes(ops.dcnv4, tensors, groups=2, backend=backend), wanted, strict=True):
        assert_close_to_exact(got, want, dtype, name)


@pytest.mark.parametrize("budget", [1, 20_000])
def test_definition_in_bands(budget, monkeypatch):
    monkeypatch.setattr(definition, "_CPU_BAND", budget)
    check(SMALL, draw(SMALL, torch.bfloat16), ["torch"])


@pytest.mark.parametrize("name", ["stride 2", "even kernel with no centre", "unpadded columns"])
def test_function_transforms_differentiate_the_definition(name):
    case = CASES[name]
    tensors, function = draw(case), functools.partial(ops.dcnv4, **case.options)
    output, pull_back = torch.func.vjp(function, *tensors[:2])
    for got, want in zip((output, *pull_back(tensors[2])), exact(tensors, case), strict=True):
        assert_close_to_exact(got, want, torch.float32)
    assert torch.equal(torch.vmap(function)(tensors[0][:, None], tensors[1][:, None])[:, 0], output)
    with ops.use_backend("custom"), pytest.raises(RuntimeError, match=r"cannot run under torch\.func"):
        torch.func.vjp(function, *tensors[:2])


@pytest.fixture
def deterministic():
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_deterministic_mode_repeats_bit_for_bit_at_any_thread_count(dtype, backend, device, deterministic):
    case, threads = CASES["several tiles"], torch.get_num_threads()
    tensors = draw(case, dtype, device)
    first = check(case, tensors, [backend])
    try:
        for count in (1, 3) if backend == "custom" else (threads,):
            torch.set_num_threads(count)
            assert all(map(torch.equal, first, passes(ops.dcnv4, tensors, **case.options, backend=backend)))
    finally:
        torch.set_num_threads(threads)
