"""The fused normalisations as functions and as `torch.library` operators. Without a GPU, the kernels are emulated."""

import copy

import pytest
import torch
import torch.nn.functional as F
from accuracy import assert_close_to_exact
from emulator import GPUS, EmulatedGpu
from torch import distributed, nn
from torch.utils.flop_counter import FlopCounterMode
from trials.norm_trials import NORM
from two_ranks import run_two_ranks
from widekernel import ops
from widekernel.errors import InputError
from widekernel.ops.norm import fusion, operator

SHAPE = (4, 8, 6, 6)


def statistics(x):
    dtype = torch.promote_types(x.dtype, torch.float32)
    return x.new_zeros(x.shape[1], dtype=dtype), x.new_ones(x.shape[1], dtype=dtype)


def kernel(x, size):
    return torch.linspace(-1, 2, x.shape[1] * size**2, device=x.device).sin().to(x.dtype).view(-1, 1, size, size)


def plain_branches(x, weight, bias):
    results = [F.conv2d(x, kernel(x, 3), None, 1, step, step, x.shape[1]) for step in (1, 2)]
    return sum(F.batch_norm(each, None, None, weight, bias, True) for each in results)


def plain_response_norm(x, weight, bias):
    strength = x.square().sum((2, 3), keepdim=True).sqrt()
    return x + weight[:, None, None] * x * strength / (strength.mean(1, keepdim=True) + 1e-6) + bias[:, None, None]


def excitation_layers(weight, bias):
    return torch.stack([weight, bias, -weight]), bias[:3].abs(), torch.stack([bias, weight, weight.flip(0)], 1), weight


def plain_squeeze_excite(x, *affine):
    down, down_bias, up, up_bias = excitation_layers(*affine)
    return x * F.linear(F.linear(x.mean((2, 3)), down, down_bias).relu(), up, up_bias).sigmoid()[..., None, None]


# Each is our call, and the same in PyTorch's own words.
CALLS = {
    "batch_norm": (
        lambda x, *affine, **more: ops.batch_norm(
            x, *statistics(x), *affine, True, activation="gelu", residual=x, **more
        ),
        lambda x, *affine: F.gelu(F.batch_norm(x, None, None, *affine, True) + x),
    ),
    "depthwise_branches": (
        lambda x, *affine, **more: ops.depthwise_branches(
            x, [ops.Branch(kernel(x, 3), None, None, *affine, dilation=step) for step in (1, 2)], True, **more
        ),
        plain_branches,
    ),
    "layer_norm": (
        lambda x, *affine, **more: ops.layer_norm(x.movedim(1, -1), *affine, **more),
        lambda x, *affine: F.layer_norm(x.movedim(1, -1), x.shape[1:2], *affine),
    ),
    "group_norm": (
        lambda x, *affine, **more: ops.group_norm(x, 2, *affine, activation="silu", **more),
        lambda x, *affine: F.silu(F.group_norm(x.contiguous(), 2, *affine)),
    ),
    "global_response_norm": (ops.global_response_norm, plain_response_norm),
    "squeeze_excite": (
        lambda x, *affine, **more: ops.squeeze_excite(x, *excitation_layers(*affine), **more),
        plain_squeeze_excite,
    ),
}
each_call = pytest.mark.parametrize("name", CALLS)

FORMS = {
    "contiguous": lambda x: x,
    "channels-last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "sliced": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "expanded": lambda x: x[:1].expand_as(x),
    "odd offset": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x),
}


def operands(device, shape=SHAPE):
    torch.manual_seed(0)
    return [torch.randn(size).to(device) for size in (shape, shape[1], shape[1])]


def results(function, tensors, form=lambda x: x, order=1):
    tensors = [each.detach().requires_grad_() for each in tensors]
    output = function(*tensors)
    upstream = form(torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output))
    gradients = torch.autograd.grad(output, tensors, upstream, create_graph=order == 2)
    if order == 2:
        gradients = torch.autograd.grad(gradients[0].square().sum(), tensors[:2])
    return output, *gradients


def assert_as_pytorch(name, function, tensors, **options):
    wanted = results(CALLS[name][1], [each.double() for each in tensors], **options)
    for got, want in zip(results(function, tensors, **options), wanted, strict=True):
        assert_close_to_exact(got, want, torch.float32)


@each_call
@pytest.mark.parametrize("form", FORMS)
def test_any_strides_of_input_and_gradient(name, form, device, fused_calls):
    x, *affine = operands(device)
    x = FORMS[form](x)
    assert_as_pytorch(name, CALLS[name][0], [x, *affine], form=FORMS[form])
    layout = torch.channels_last if form == "channels-last" and name != "layer_norm" else torch.contiguous_format
    assert CALLS[name][0](x, *affine).is_contiguous(memory_format=layout)
    assert [called for called, _ in fused_calls] == [name] * 2


@each_call
def test_second_derivatives(name, device, fused_calls):
    assert_as_pytorch(name, CALLS[name][0], operands(device), order=2)


@each_call
@pytest.mark.parametrize("backend", ["torch", "cudnn"])
def test_the_other_backends_run_none_of_our_kernels(name, backend, device, fused_calls):
    with ops.record_backends() as ran, ops.use_backend(backend):
        assert_as_pytorch(name, CALLS[name][0], operands(device))
    assert ran == {"torch"} and not fused_calls


@each_call
def test_custom_is_our_kernel_or_an_error(name):
    with pytest.raises(ops.KernelError, match=f"'custom' cannot run {name}: cpu is not a CUDA device"):
        CALLS[name][0](*operands("cpu"), backend="custom")


@each_call
def test_an_empty_batch_and_meta_tensors(name, device, fused_calls):
    output, *gradients = results(CALLS[name][0], operands(device, (0, *SHAPE[1:])))
    assert not len(output) and not any(each.any() for each in gradients) and len(fused_calls) == 1
    assert CALLS[name][0](*operands("meta"), backend="torch").numel() == torch.Size(SHAPE).numel()


@each_call
def test_one_compiled_graph_serves_every_batch(name, device, fused_calls):
    torch.compiler.reset()
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(CALLS[name][0], backend=backend, fullgraph=True, dynamic=True)
    with ops.record_backends() as ran:
        for batch in (4, 5):
            assert_as_pytorch(name, compiled, operands(device, (batch, *SHAPE[1:])))
    assert ran == {"custom"} and not fused_calls


@pytest.mark.parametrize(
    "trial",
    [each for each in NORM if each.name in ("few rows", "layer scale", "two", "narrow", "wide", "instances", "gates")],
    ids=str,
)
def test_opcheck(trial, device, fused_calls):
    tensors, _ = trial.tensors()
    tensors = [each if each is None else each.to(device) for each in tensors]
    for each, need in zip(tensors, trial.needed(tensors), strict=True):
        if need:
            each.requires_grad_()
    if trial.kind == "branches":
        tensors = trial.operator.for_backward(tensors, trial.options())
    torch.library.opcheck(trial.operator.forward, (*operator.packed(tensors), *trial.options()))


def test_the_flops_of_branches_are_those_of_their_convolutions(device, fused_calls):
    with FlopCounterMode(display=False) as counter:
        results(CALLS["depthwise_branches"][0], operands(device))
    assert counter.get_total_flops() == 2 * 2 * 2 * 9 * torch.Size(SHAPE).numel()  # two passes of two branches


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda x: ops.batch_norm(x, None, None, x[0, :3, 0, 0], training=True), InputError, "weight must have shape"),
        (lambda x: ops.batch_norm(x, None, None, training=True, residual=x[1:]), InputError, "residual must have"),
        (lambda x: ops.batch_norm(x, None, None, training=True, keep=x), InputError, "keep must have shape"),
        (lambda x: ops.batch_norm(x, None, None, activation="mish"), InputError, "activation must be one of"),
        (lambda x: ops.batch_norm(x, statistics(x)[0], None), InputError, "must be given together"),
        (lambda x: ops.batch_norm(x[:1, :, :1, :1], None, None, training=True), InputError, "more than one value"),
        (lambda x: ops.batch_norm(x, *statistics(x), training=True, momentum=None), InputError, "num_batches_tracked"),
        (lambda x: ops.group_norm(x, 3), InputError, "num_groups must divide"),
        (lambda x: ops.layer_norm(x, bias=[0.0]), TypeError, "bias must be a tensor"),
        (lambda x: ops.layer_norm(x.long()), InputError, "floating-point"),
        (lambda x: ops.layer_norm(x, eps=-1.0), InputError, "eps must not be negative"),
        (lambda x: ops.global_response_norm(x[:, :, 0, 0]), InputError, "at least 3 axes"),
        (lambda x: ops.squeeze_excite(x, x[0, 0], None, x[0, 0], None), InputError, "down_weight must have shape"),
        (lambda x: ops.depthwise_branches(x, []), InputError, "at least one branch"),
        (lambda x: ops.depthwise_branches(x, [ops.Branch(kernel(x, 4))], True), InputError, "odd sizes"),
        (lambda x: ops.depthwise_branches(x, [ops.Branch(kernel(x, 3))]), InputError, "needs running_mean"),
    ],
)
def test_a_wrong_argument_is_named(call, error, cause, device, fused_calls):
    with pytest.raises(error, match=cause):
        call(operands(device)[0])
    assert not fused_calls


@pytest.mark.gpu
@each_call
def test_autocast_and_a_side_stream_and_a_cuda_graph(name):
    x, *affine = operands("cuda")
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.autocast("cuda", torch.bfloat16), torch.cuda.stream(stream):
        want = CALLS[name][0](-x.bfloat16(), *affine, backend="custom")
        assert want.dtype == CALLS[name][1](x.bfloat16(), *affine).dtype or name == "global_response_norm"
        with torch.cuda.graph(graph):
            got = CALLS[name][0](x.bfloat16(), *affine, backend="custom")
    torch.cuda.synchronize()
    x.neg_()
    graph.replay()
    assert torch.equal(got, want)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["batch_norm", "layer_norm", "group_norm"])
@pytest.mark.parametrize("form", ["contiguous", "channels-last"])
def test_more_than_2_to_the_31_elements(name, form):
    """A batch of one sample repeated gives each copy that sample's result."""
    one, *affine = operands("cuda", (1, 64, 256, 256))
    one = FORMS[form](one.bfloat16())
    many = FORMS[form](one.expand(520, -1, -1, -1).contiguous())
    for_many, for_one = (
        torch.autograd.grad(y := CALLS[name][0](x.requires_grad_(), *affine, backend="custom"), x, y.detach())[0][-1]
        for x in (many, one)
    )
    assert many.numel() > 2**31 and (for_many - for_one).float().norm() < 2e-2 * for_one.float().norm()


def synchronised_rank(rank, device):
    if device == "cpu":
        operator.runtime.gpu_for = lambda device: EmulatedGpu(GPUS[90])
        operator.runtime.unsupported_reason, fusion.is_on_gpu = lambda *_: None, lambda x: True
    whole = nn.BatchNorm2d(SHAPE[1])
    x, whole.weight.data, whole.bias.data = operands("cpu")
    batches = [x[:3].clone(), 2 * x[3:] + 1]
    ours = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(whole)).to(device)
    exact, own = [each.double().requires_grad_() for each in batches], batches[rank].to(device).requires_grad_()
    with ops.record_backends() as ran:
        output = fusion.norm_act(ours, own, "gelu", residual=own)
    output.square().sum().backward()
    wanted = F.gelu(whole.double()(torch.cat(exact)) + torch.cat(exact))
    wanted.square().sum().backward()
    distributed.all_reduce(ours.weight.grad)
    pairs = [(output, wanted.split([3, 1])[rank]), (own.grad, exact[rank].grad)]
    for got, want in (*pairs, (ours.weight.grad, whole.weight.grad), (ours.running_var, whole.running_var)):
        assert_close_to_exact(got, want, torch.float32)
    assert ran == {"custom"} and ours.num_batches_tracked == 1


def test_two_ranks_with_unequal_batches_normalise_as_one(device, tmp_path):
    run_two_ranks(synchronised_rank, device, tmp_path)
