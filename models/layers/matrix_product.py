"""Dense layers as the matrix products that a GPU runs fastest: aligned, with the bias and ReLU in the same pass."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...ops import dense, layout, torch_internals
from ...ops.modes import autocast_if_enabled, is_eager
from ...ops.norm.fusion import activation_name, is_unobserved, uses_kernels

_MOST_TAPS = 32  # over all channels, as in a stem: its patches are then cheap to copy out, and cuDNN is slow
_ALIGNED_COLUMNS = 8


def convolve(conv: Any, x: Tensor) -> Tensor:
    """`conv(x)`."""
    return _product(conv, x, relu=False) if _is_product(conv, x) else conv(x)


def convolve_relu(conv: Any, act: nn.Module, x: Tensor) -> Tensor:
    """`act(conv(x))`. The product's own ReLU needs a bias, and has no gradient."""
    if torch.is_grad_enabled() or not _is_product(conv, x) or conv.bias is None or activation_name(act) != "relu":
        return act(convolve(conv, x))
    return _product(conv, x, relu=True)


def feed_forward(first: Any, act: nn.Module, second: Any, x: Tensor) -> Tensor:
    """`second(act(first(x)))`. Odd widths are filled up with zeros: they would make the layers several times slower."""
    if not (_is_wanted(x) and activation_name(act) and _gains_from_aligning(first, second, x)):
        return dense.linear(second, act(dense.linear(first, x)))

    def linear(layer: Any, rows: Tensor) -> Tensor:
        operands = _aligned(autocast_if_enabled(rows)[0]), _aligned(layer.weight, axes=2), _aligned(layer.bias)
        output = dense.attempt(*operands, -1)
        return F.linear(*operands) if output is None else output

    return linear(second, act(linear(first, x)))[..., : len(second.weight)]


def _is_product(conv: Any, x: Tensor) -> bool:
    """Whether a product does just what this layer would, and faster."""
    if type(conv) is not nn.Conv2d or not _is_wanted(x) or not is_unobserved(conv):
        return False
    if x.dim() != 4 or x.shape[1] != conv.in_channels or not layout.is_channels_last(x.shape, x.stride()):
        return False
    if (conv.groups, conv.dilation, conv.padding_mode) != (1, (1, 1), "zeros") or not x.numel():
        return False
    if _is_pointwise(conv):
        return conv.padding == (0, 0)
    keeps_size = conv.padding == tuple(size // 2 if size % 2 else None for size in conv.kernel_size)
    return keeps_size and conv.weight.shape[1:].numel() <= min(_MOST_TAPS, conv.out_channels)


def _product(conv: Any, x: Tensor, relu: bool) -> Tensor:
    if _is_pointwise(conv) and not relu:
        return dense.pointwise(conv, x)
    rows, weight = x.permute(0, 2, 3, 1), conv.weight
    if _is_pointwise(conv):
        matrix = weight.flatten(1)
    else:
        rows, weight = autocast_if_enabled(rows, weight)
        rows, matrix = _aligned(_patches(conv, rows)), _aligned(weight.flatten(1))
    if relu:
        rows, matrix, bias = autocast_if_enabled(rows, matrix, conv.bias)
        product = torch_internals.addmm_activation(bias, rows.flatten(0, 2), matrix.T).unflatten(0, rows.shape[:3])
    else:
        product = F.linear(rows, matrix, conv.bias)
    return product.permute(0, 3, 1, 2)


def _gains_from_aligning(first: Any, second: Any, x: Tensor) -> bool:
    if not all(
        type(layer) is nn.Linear and is_unobserved(layer) and layer.bias is not None for layer in (first, second)
    ):
        return False
    (hidden, inputs), (outputs, second_inputs) = first.weight.shape, second.weight.shape
    fits = x.shape[-1] == inputs and second_inputs == hidden
    return fits and any(width % _ALIGNED_COLUMNS for width in (inputs, hidden, outputs))


def _aligned(tensor: Tensor, axes: int = 1) -> Tensor:
    filler = [side for axis in range(axes) for side in (0, -tensor.shape[-1 - axis] % _ALIGNED_COLUMNS)]
    return F.pad(tensor, filler) if any(filler) else tensor


def _is_pointwise(conv: Any) -> bool:
    return (conv.kernel_size, conv.stride) == ((1, 1), (1, 1))


def _patches(conv: Any, pixels: Tensor) -> Tensor:
    """From (N, H, W, C) to (N, H', W', taps), in the order of a flattened weight."""
    top, left = conv.padding
    patches = F.pad(pixels, (0, 0, left, left, top, top))
    for axis, (size, stride) in enumerate(zip(conv.kernel_size, conv.stride, strict=True), 1):
        patches = patches.unfold(axis, size, stride)
    return patches.flatten(3)


def _is_wanted(x: Tensor) -> bool:
    """The other backends stay plain PyTorch, as the yardstick of speed and of results."""
    return uses_kernels(x) and _is_in_sixteen_bits(x) and (torch.compiler.is_compiling() or is_eager(x))


def _is_in_sixteen_bits(x: Tensor) -> bool:
    """In fp32, PyTorch lets convolutions use tensor cores but not products."""
    return x.element_size() == 2 or torch.is_autocast_enabled(x.device.type)
