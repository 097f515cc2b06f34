"""The backend `cudnn`: all three passes on cuDNN, in the input's own layout and dtype.

ATen gives most contiguous depthwise convolutions to its own kernels, and has no call for cuDNN's weight gradient.
But it gives every transposed convolution to cuDNN, and our input gradient is a transposed convolution, whose own two
gradients are our forward and our weight gradient. So cuDNN gets the three calls of an ordinary convolution, with
the settings of `torch.backends.cudnn`.
"""

import torch
from torch import Tensor

from ...errors import UnavailableError
from .. import layout, torch_internals
from . import aten
from .geometry import Geometry


def absence(device: torch.device) -> str | None:
    """Why there is no cuDNN for `device`."""
    if device.type != "cuda":
        return f"there is no cuDNN on {device.type}"
    if torch.version.hip or not torch.backends.cudnn.is_available():
        return "this PyTorch is built without cuDNN"
    if not torch.backends.cudnn.enabled:
        return "torch.backends.cudnn.enabled is False"
    return None


def transposed(grad_output: Tensor, weight: Tensor, geometry: Geometry) -> tuple:
    """ATen's arguments for the transposed convolution from our output to our input."""
    g = aten.extended(geometry)
    arguments = (grad_output, weight, None, g.stride, g.padding, g.dilation, True, aten.surplus(g), g.channels)
    # ATen avoids some releases of cuDNN on some shapes, and its fallback must not pass for cuDNN.
    can_ask = grad_output.is_cuda and not torch.compiler.is_dynamo_compiling()
    if can_ask and torch_internals.select_conv_backend(*arguments) != torch_internals.CUDNN_TRANSPOSE:
        raise UnavailableError(
            f"backend 'cudnn' cannot run: PyTorch does not use cuDNN {torch.backends.cudnn.version()} "
            f"for a {weight.dtype} input of shape {geometry.input_shape} with kernel {g.kernel}"
        )
    return arguments


def forward(input: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    unread = layout.empty(input, geometry.output_shape, geometry.channels_last)
    output = torch.ops.aten.convolution_backward.default(
        aten.extend(input, geometry), *transposed(unread, weight, geometry), (True, False, False)
    )[0]
    return aten.add_bias(output, bias)


def input_gradient(grad_output: Tensor, weight: Tensor, geometry: Geometry, bias: Tensor | None = None) -> Tensor:
    with torch_internals.DisableAutocast():
        return aten.add_bias(aten.crop(torch.convolution(*transposed(grad_output, weight, geometry)), geometry), bias)


def weight_gradient(input: Tensor, grad_output: Tensor, geometry: Geometry) -> Tensor:
    unread = layout.empty(input, geometry.weight_shape)
    return torch.ops.aten.convolution_backward.default(
        aten.extend(input, geometry), *transposed(grad_output, unread, geometry), (False, True, False)
    )[1]
