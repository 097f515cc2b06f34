"""The functions that code written for the DCNv3 and DCNv4 extensions calls, through `.apply`.

`im2col_step` sized the originals' batches, and has no effect here.
"""

from typing import Any

import torch
from torch import Tensor

from ...errors import InputError
from ..checks import check_tensor
from ..dcnv4 import arguments
from ..dcnv4.functional import dcnv4
from ..dcnv4.geometry import point_count

_MOST_HINTS = 5


class DCNv4Function:
    @staticmethod
    def apply(
        input: Tensor,
        offset_mask: Tensor,
        kernel_h: int,
        kernel_w: int,
        stride_h: int,
        stride_w: int,
        pad_h: int,
        pad_w: int,
        dilation_h: int,
        dilation_w: int,
        group: int,
        group_channels: int,
        offset_scale: float,
        im2col_step: int,
        remove_center: bool | int = False,
        *launch_hints: Any,
    ) -> Tensor:
        """The authors' search script passes five `launch_hints`, which are ignored."""
        if len(launch_hints) > _MOST_HINTS:
            raise TypeError(f"at most {_MOST_HINTS} launch hints may follow remove_center, got {len(launch_hints)}")
        arguments.check_tensors(input, offset_mask)
        if input.shape[3] != group * group_channels:
            raise InputError(
                f"input must have group * group_channels = {group * group_channels} channels in its last axis, "
                f"got shape {tuple(input.shape)}"
            )
        window = ((kernel_h, kernel_w), (stride_h, stride_w), (pad_h, pad_w), (dilation_h, dilation_w))
        return dcnv4(
            input, offset_mask, *window, groups=group, offset_scale=offset_scale, remove_center=bool(remove_center)
        )


class DCNv3Function:
    @staticmethod
    def apply(
        input: Tensor,
        offset: Tensor,
        mask: Tensor,
        kernel_h: int,
        kernel_w: int,
        stride_h: int,
        stride_w: int,
        pad_h: int,
        pad_w: int,
        dilation_h: int,
        dilation_w: int,
        group: int,
        group_channels: int,
        offset_scale: float,
        im2col_step: int,
        remove_center: bool | int = False,
    ) -> Tensor:
        """`mask` is used as it is: the softmax belongs to the caller."""
        points = point_count((kernel_h, kernel_w), bool(remove_center))
        parts = []
        for name, tensor, per_group in (("offset", offset, 2 * points), ("mask", mask, points)):
            check_tensor(name, tensor)
            if tensor.dim() != 4 or tensor.shape[:3] != offset.shape[:3] or tensor.shape[3] != group * per_group:
                raise InputError(
                    f"{name} must have shape (N, output H, output W, {group * per_group}) for {group} groups of "
                    f"{points} points, got {tuple(tensor.shape)}"
                )
            if tensor.device != offset.device:
                raise InputError(f"{name} is on {tensor.device} but offset is on {offset.device}")
            parts.append(tensor.unflatten(3, (group, per_group)))
        window = (kernel_h, kernel_w, stride_h, stride_w, pad_h, pad_w, dilation_h, dilation_w)
        settings = (group, group_channels, offset_scale, im2col_step, remove_center)
        return DCNv4Function.apply(input, torch.cat(parts, 4).flatten(3), *window, *settings)


def dcnv3_backward(input: Tensor, offset: Tensor, mask: Tensor, *settings: Any) -> tuple[Tensor, ...]:
    """The DCNv3 extension's backward, which has the output's gradient among the forward's settings.

    It is given nothing that the forward kept, so it runs the forward again.
    """
    (grad_output,) = (each for each in settings if isinstance(each, Tensor))
    operands: list[Any] = [each.detach().requires_grad_() for each in (input, offset, mask)]
    with torch.enable_grad():
        output = DCNv3Function.apply(*operands, *(each for each in settings if each is not grad_output))
    return torch.autograd.grad(output, operands, grad_output)
