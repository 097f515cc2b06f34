"""Operands for separable convolution, and its results in float64 by one `einsum`."""

import torch
import torch.nn.functional as F

NAMES = ("output", "grad_input", "grad_vertical", "grad_horizontal")
LAYOUTS = {
    "contiguous": lambda x: x,
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "sliced": lambda x: x.repeat_interleave(2, 3)[..., ::2],
    "channel slice": lambda x: F.pad(x, (0, 0, 0, 0, 1, 2), value=torch.nan)[:, 1:-2],
    "cropped": lambda x: F.pad(x, (1, 2, 3, 4), value=torch.nan)[..., 3:-4, 1:-2],
    "permuted": lambda x: x.mT.contiguous().mT,
    "expanded": lambda x: x[:1, :, :, :1].expand_as(x),
    "odd offset": lambda x: F.pad(x.flatten(), (1, 0))[1:].view_as(x),
}


def draw(case, dtype=torch.float32, device="cpu"):
    """The input, both filters and the output's gradient, for (batch, channels, height, width, both lengths)."""
    n, c, h, w, rows, columns = case
    generator = torch.Generator().manual_seed(0)
    shapes = ((n, c, h + rows - 1, w + columns - 1), (n, rows, h, w), (n, columns, h, w), (n, c, h, w))
    if device == "meta":
        return [torch.empty(shape, dtype=dtype, device=device) for shape in shapes]
    return [torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes]


def formula(input, vertical, horizontal):
    windows = input.unfold(2, vertical.shape[1], 1).unfold(3, horizontal.shape[1], 1)
    return torch.einsum("ncyxij,niyx,njyx->ncyx", windows, vertical, horizontal)


def passes(function, tensors, **options):
    operands = [tensor.detach().requires_grad_() for tensor in tensors[:3]]
    output = function(*operands, **options)
    return [output, *torch.autograd.grad(output, operands, tensors[3])]


def exact(tensors):
    return passes(formula, [tensor.double() for tensor in tensors])
