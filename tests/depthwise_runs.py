"""Runs a case of the table through the public depthwise functions."""

import torch
from accuracy import assert_close_to_exact
from depthwise_cases import Results, memory_format
from widekernel import ops


def convolve(case, input, weight, bias, backend=None):
    return case.function()(input, weight, bias, **case.options(), backend=backend)


def run(case, tensors, backend=None, function=convolve):
    """The output and all gradients, as the operator returns them."""
    operands = [None if tensor is None else tensor.detach().requires_grad_() for tensor in tensors[:3]]
    output = function(case, *operands, backend)
    gradients = torch.autograd.grad(output, [each for each in operands if each is not None], tensors.grad_output)
    return Results(output.detach(), *gradients, *[None] * (3 - len(gradients)))


def assert_exact(results, exact, dtype):
    for name, got, want in zip(Results._fields, results, exact, strict=True):
        if want is None:
            assert got is None, name
        else:
            assert_close_to_exact(got, want, dtype, name)


def assert_runs_exactly(case, dtype, channels_last, device, backend, function=convolve):
    """Values, layout, and that the backend asked for is the one that ran."""
    tensors = case.tensors(dtype, channels_last, device)
    with ops.record_backends() as ran:
        results = run(case, tensors, backend, function)
    assert len(ran) == 1 if backend == "auto" else ran == {backend}
    assert_exact(results, case.exact(tensors), dtype)
    # An input with one channel or one pixel is in both layouts, and counts as contiguous.
    if not tensors.input.is_contiguous() or not channels_last:
        layout = memory_format(len(case.shape), channels_last)
        assert results.output.is_contiguous(memory_format=layout)
        assert ran == {"torch"} or results.grad_input.is_contiguous(memory_format=layout)
