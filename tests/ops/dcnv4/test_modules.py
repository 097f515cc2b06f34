"""The layers built on `ops.dcnv4`, and the functions with the research extensions' arguments."""

import pytest
import torch
import torch.nn.functional as F
from accuracy import assert_close_to_exact, relative_error
from dcnv4_cases import Case, draw, exact, formula, passes
from torch import nn
from widekernel import ops


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def shapes(layer):
    return {name: tuple(tensor.shape) for name, tensor in layer.state_dict().items()}


def test_dcnv4_has_the_official_parameters_and_start():
    layer = ops.DCNv4(48, 3, 1, 1, 1, 3, 1.0, 5, True, False, False, False, act_layer="GELU")
    assert shapes(layer) == {
        "offset_mask_dw.weight": (48, 1, 5, 5),
        "offset_mask_dw.bias": (48,),
        "offset_mask.weight": (88, 48),
        "offset_mask.bias": (88,),
        "value_proj.weight": (48, 48),
        "value_proj.bias": (48,),
        "output_proj.weight": (48, 48),
        "center_feature_scale_proj_weight": (3, 48),
        "center_feature_scale_proj_bias": (3,),
    }
    drawn = {name for name, parameter in layer.named_parameters() if parameter.any()}
    assert drawn == {"offset_mask_dw.weight", "offset_mask_dw.bias", "value_proj.weight", "output_proj.weight"}
    bare = ops.DCNv4(remove_center=True, without_pointwise=True)
    assert shapes(bare) == {"offset_mask.weight": (96, 64), "offset_mask.bias": (96,)}


@pytest.mark.parametrize("pointwise", [True, False])
@pytest.mark.parametrize(("size", "shape"), [((5, 7), (5, 7)), ((6, 6), None)])
def test_dcnv4_computes_the_official_function(size, shape, pointwise):
    case = Case(size=size, groups=3, group_channels=4, kernel_size=5, padding=2, offset_scale=2.0, remove_center=True)
    layer = ops.DCNv4(12, 5, 1, 2, 1, 3, 2.0, 3, True, True, without_pointwise=not pointwise, dtype=torch.float64)
    own = {name: nn.init.normal_(parameter, std=0.2) for name, parameter in layer.named_parameters()}

    def linear(x, prefix):
        return F.linear(x, own[f"{prefix}weight"], own[f"{prefix}bias"]) if f"{prefix}weight" in own else x

    x = draw(case, torch.float64)[0]
    context = F.conv2d(x.permute(0, 3, 1, 2), own["offset_mask_dw.weight"], own["offset_mask_dw.bias"], 1, 1, 1, 12)
    value = linear(x, "value_proj.")
    sampled = formula(value, linear(context.permute(0, 2, 3, 1), "offset_mask."), case)
    gate = linear(sampled, "center_feature_scale_proj_").sigmoid()[..., None]
    blended = torch.lerp(sampled.unflatten(-1, (3, 4)), value.unflatten(-1, (3, 4)), gate).flatten(-2)
    assert_close_to_exact(layer(x.flatten(1, 2), shape), linear(blended, "output_proj.").flatten(1, 2), torch.float64)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.DCNv4(64, group=5), "group must divide"),
        (lambda: ops.DCNv4(pad=-1), "pad must be at least 0"),
        (lambda: ops.DCNv4(dw_kernel_size=4), "dw_kernel_size must be odd"),
        (lambda: ops.DCNv4()(torch.zeros(1, 64, 8, 8)), "input must be tokens"),
        (lambda: ops.DCNv4()(torch.zeros(1, 12, 64)), "shape must be"),
        (lambda: ops.DCNv4()(torch.zeros(1, 12, 64), (3, 5)), "shape must be"),
        (lambda: ops.DCNv4()(torch.zeros(1, 16, 64), 4), "shape must be"),
        (lambda: ops.DCNv4(stride=2)(torch.zeros(1, 16, 64)), "must keep the size"),
        (lambda: ops.DeformableConv2d(0, 4), "in_channels"),
        (lambda: ops.DeformableConv2d(4, 4, groups=0), "groups"),
        (lambda: ops.DeformableConv2d(4, 4, padding_mode="reflect"), "padding_mode"),
        (lambda: ops.DeformableConv2d(4, 4, 4, padding="same"), "padding 'same'"),
        (lambda: ops.DeformableConv2d(4, 4)(torch.zeros(1, 8, 8, 4)), "input must have 4 channels"),
        (lambda: ops.DeformableConv2d(4, 4)(torch.zeros(4, 4)), "input must have shape"),
    ],
)
def test_wrong_argument_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    "arguments",
    [
        (3, 64, 3, 2, 1),
        (1, 23, 5, 1, "same", 2),
        (32, 16, (3, 5), (2, 1), 0),
        (8, 1, 1, 1, "valid"),
        (24, 24, 2, 2, 0, 1, 3, False),
    ],
    ids=str,
)
def test_deformable_conv_has_the_shapes_and_format_of_a_convolution(arguments):
    layer, convolution = ops.DeformableConv2d(*arguments), nn.Conv2d(*arguments)
    x = torch.randn(2, arguments[0], 13, 10)
    want = layer(x)
    assert want.shape == convolution(x).shape and want.is_contiguous()
    torch.testing.assert_close(layer(x[1]), want[1])
    assert layer(x[:0]).shape == want[:0].shape
    got = layer(x.contiguous(memory_format=torch.channels_last))
    torch.testing.assert_close(got, want)
    assert got.is_contiguous(memory_format=torch.channels_last) or arguments[0] == 1


@pytest.mark.parametrize("scale", [1, 1000])
def test_a_fresh_deformable_conv_has_the_gain_of_a_convolution_and_every_gradient(scale, device):
    layer, x = ops.DeformableConv2d(32, 64, device=device), scale * torch.randn(2, 32, 16, 16, device=device)
    with torch.autocast(device, torch.bfloat16):
        output, want = layer(x), nn.Conv2d(32, 64, 3, padding=1, device=device)(x)
    assert output.dtype == want.dtype and output.shape == want.shape
    assert 0.8 < output.std() / want.std() < 1.25
    output.float().square().mean().backward()
    assert all(parameter.grad.any() and parameter.grad.isfinite().all() for parameter in layer.parameters())


def test_deformable_convs_overfit_32_samples_with_no_skip_path(device):
    def unit(before, after, stride):
        return nn.Sequential(ops.DeformableConv2d(before, after, 3, stride), nn.BatchNorm2d(after), nn.ReLU())

    units = (unit(3, 16, 2), unit(16, 32, 2), unit(32, 32, 1))
    model = nn.Sequential(*units, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 8)).to(device)
    images, labels = torch.randn(32, 3, 12, 12, device=device), torch.arange(32, device=device) % 8
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for _ in range(40):
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()
    assert torch.equal(model(images).argmax(1), labels)


@pytest.mark.parametrize(
    ("make", "shape"),
    [(lambda: ops.DeformableConv2d(4, 8, stride=2), (2, 4, 7, 9)), (lambda: ops.DCNv4(8, group=2), (2, 25, 8))],
    ids=["DeformableConv2d", "DCNv4"],
)
def test_layers_compile_and_trace_to_one_graph(make, shape):
    torch.compiler.reset()
    layer, x = make(), torch.randn(shape)
    nn.init.normal_(layer.offset_mask.bias)
    assert relative_error(torch.compile(layer, fullgraph=True, dynamic=True, backend="eager")(x), layer(x)) < 1e-5
    assert torch.equal(torch.fx.symbolic_trace(layer)(x), layer(x))


CASE = Case(kernel_size=(3, 5), stride=(2, 1), padding=(1, 3), dilation=(1, 2), offset_scale=1.5, remove_center=True)
POSITIONAL = (3, 5, 2, 1, 1, 3, 1, 2, 2, 16, 1.5, 256, 1)


def through_dcnv3(value, offset_mask):
    offset, mask = CASE.offsets(offset_mask).flatten(3), CASE.weights(offset_mask).flatten(3)
    return ops.compat.DCNv3Function.apply(value, offset, mask, *POSITIONAL)


@pytest.mark.parametrize(
    "function",
    [
        lambda *tensors: ops.compat.DCNv4Function.apply(*tensors, *POSITIONAL),
        lambda *tensors: ops.compat.DCNv4Function.apply(*tensors, *POSITIONAL, 8, 128, 2, 256, True),
        through_dcnv3,
    ],
    ids=["DCNv4", "DCNv4 with launch hints", "DCNv3"],
)
def test_research_functions_run_on_our_kernels(function, device):
    tensors = draw(CASE, device=device)
    with ops.record_backends() as ran:
        results = passes(function, tensors)
    assert ran == {"custom"}
    for got, want in zip(results, exact(tensors, CASE), strict=True):
        assert_close_to_exact(got, want, torch.float32)


def test_research_functions_name_what_does_not_fit():
    value, offset_mask, _ = draw(CASE)
    offset, mask = CASE.offsets(offset_mask).flatten(3), CASE.weights(offset_mask).flatten(3)
    with pytest.raises(ValueError, match="group_channels"):
        ops.compat.DCNv4Function.apply(value[..., :16], offset_mask, *POSITIONAL)
    with pytest.raises(TypeError, match="at most 5 launch hints"):
        ops.compat.DCNv4Function.apply(value, offset_mask, *POSITIONAL, *range(6))
    with pytest.raises(ValueError, match="offset must have shape"):
        ops.compat.DCNv3Function.apply(value, mask, offset, *POSITIONAL)
