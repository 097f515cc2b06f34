"""Wrong arguments are Python errors that name them, and leave the operator working."""

import numpy as np
import pytest
import torch
from widekernel import ops
from widekernel.ops.depthwise import operator

WRONG = [
    ("input", lambda x: x[0, 0], ValueError),
    ("input", lambda x: x[None], ValueError),
    ("input", lambda x: x[:, :3], ValueError),
    ("input", lambda x: x[:, :0], ValueError),
    ("input", lambda x: x[:, :, :0], ValueError),
    ("input", lambda x: x[:, :, :2], ValueError),
    ("input", lambda x: x.long(), TypeError),
    ("input", lambda x: x.cfloat(), TypeError),
    ("input", lambda x: x.tolist(), TypeError),
    ("input", lambda x: x.to_sparse(), TypeError),
    ("weight", lambda w: w[:, 0], ValueError),
    ("weight", lambda w: w[..., None], ValueError),
    ("weight", lambda w: w.expand(-1, 4, -1, -1), ValueError),
    ("weight", lambda w: w[:3], ValueError),
    ("weight", lambda w: w[..., :0], ValueError),
    ("weight", lambda w: w.half(), TypeError),
    ("weight", lambda w: w.to("meta"), ValueError),
    ("weight", lambda w: None, TypeError),
    ("bias", lambda b: b[:3], ValueError),
    ("bias", lambda b: b[None], ValueError),
    ("bias", lambda b: b.double(), TypeError),
    ("bias", lambda b: b.to("meta"), ValueError),
    ("bias", lambda b: True, TypeError),
    ("stride", lambda _: 0, ValueError),
    ("stride", lambda _: (1, 1, 1), ValueError),
    ("stride", lambda _: 1.5, TypeError),
    ("stride", lambda _: 1.0, TypeError),  # equal to the stride of the call before it
    ("stride", lambda _: {1}, TypeError),
    ("padding", lambda _: (1, -1), ValueError),
    ("padding", lambda _: "full", ValueError),
    ("padding", lambda _: None, TypeError),
    ("dilation", lambda _: [1, 0], ValueError),
    ("dilation", lambda _: 9, ValueError),
    ("backend", lambda _: "triton", ValueError),
]


def operands(device="cpu"):
    shapes = {"input": (2, 4, 6, 6), "weight": (4, 1, 3, 3), "bias": (4,)}
    return {name: torch.ones(shape, device=device) for name, shape in shapes.items()}


@pytest.mark.parametrize(
    ("name", "spoil", "error"), WRONG, ids=[f"{index}-{row[0]}" for index, row in enumerate(WRONG)]
)
def test_wrong_argument(name, spoil, error, device):
    right = {**operands(device), "backend": "custom"}
    ops.depthwise_conv2d(**right)
    with pytest.raises(error, match=name):
        ops.depthwise_conv2d(**{**right, name: spoil(right.get(name))})
    assert ops.depthwise_conv2d(**right).eq(10).all()


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["input", "weight", "bias"])
def test_one_operand_left_on_the_cpu(name):
    with pytest.raises(ValueError, match=f"{name} is on cpu"):
        ops.depthwise_conv2d(**{**operands("cuda"), name: operands()[name]})


def test_same_padding_with_a_stride():
    with pytest.raises(ValueError, match="'same' needs stride 1"):
        ops.depthwise_conv2d(**operands(), stride=2, padding="same")


def test_conv3d_refuses_a_2d_weight():
    with pytest.raises(ValueError, match=r"weight .* kT, kH, kW"):
        ops.depthwise_conv3d(**operands())


@pytest.mark.parametrize("two", [[2], (2,), [2, 2], np.int64(2), torch.Size([2, 2])], ids=repr)
def test_spellings_that_pytorch_takes(two):
    want = torch.conv2d(**operands(), stride=2, padding=2, dilation=2, groups=4)
    assert torch.equal(ops.depthwise_conv2d(**operands(), stride=two, padding=two, dilation=two), want)


def test_wrong_argument_in_compiled_code():
    torch.compiler.reset()
    compiled = torch.compile(ops.depthwise_conv2d, backend="eager")
    with pytest.raises(ValueError, match="stride"):
        compiled(**operands(), stride=0)
    assert compiled(**operands()).eq(10).all()


def test_registered_operators_check_before_they_launch():
    input, weight, _ = operands().values()
    options = ([1, 1], [0, 0], [1, 1], False, "custom")
    with pytest.raises(ValueError, match="weight"):
        operator.forward(input, weight[:3], None, *options)
    with pytest.raises(ValueError, match="grad_output"):
        operator.input_gradient(input, weight, input.shape, *options)
    with pytest.raises(ValueError, match="grad_output"):
        operator.weight_gradient(input, input, [3, 3], *options)
