"""DCNv4 as layers: the authors' module on tokens, and one that takes the place of `nn.Conv2d`."""

import math
from collections.abc import Sequence
from numbers import Number
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...errors import InputError
from .. import layout
from ..checks import PerAxis, check_tensor, per_axis
from ..dense import linear
from ..depthwise.arguments import check_options, check_rank
from ..depthwise.module import DepthwiseConv2d
from .arguments import checked_options, output_size, positive_count
from .functional import dcnv4
from .geometry import padded_columns, point_count


def _sample(value: Tensor, offset_mask: Tensor, settings: tuple) -> Tensor:
    kernel, stride, padding, dilation, groups, offset_scale, remove_center = settings
    return dcnv4(
        *(value, offset_mask, kernel, stride, padding, dilation),
        groups=groups,
        offset_scale=offset_scale,
        remove_center=remove_center,
    )


def _on_channels_last(layer: nn.Module, x: Tensor) -> Tensor:
    return layer(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


def _check_keeps_size(size: tuple[int, ...], settings: tuple) -> None:
    kernel, stride, padding, dilation = settings[:4]
    # A centred window keeps any size, which spares the usual layer the checks that `dcnv4` makes once anyway.
    if type(kernel) is int and type(dilation) is int and stride == 1 and 2 * padding == dilation * (kernel - 1):
        return
    options = checked_options(*settings)
    if output_size(size, options) != size:
        raise InputError(
            f"kernel_size {options.kernel}, stride {options.stride}, pad {options.padding} and dilation "
            f"{options.dilation} must keep the size of the map; DeformableConv2d can change it"
        )


# `torch.fx` cannot follow tests of shapes, so it records each of these three as one call.
@torch.fx.wrap
def _as_map(input: Tensor, shape: Sequence[int] | None, channels: int, *settings: Any) -> Tensor:
    check_tensor("input", input)
    if input.dim() != 3 or input.shape[2] != channels:
        raise InputError(
            f"input must be tokens (N, H * W, {channels}), got shape {tuple(input.shape)}; "
            "DeformableConv2d takes (N, C, H, W)"
        )
    if isinstance(shape, Number):
        raise InputError(f"shape must be (H, W), got {shape}")
    tokens = input.shape[1]
    size = (torch.sym_int(tokens**0.5),) * 2 if shape is None else tuple(shape)
    if len(size) != 2 or size[0] < 1 or size[0] * size[1] != tokens:
        raise InputError(f"shape must be the (H, W) of the input's {tokens} tokens, got {shape}")
    _check_keeps_size(size, settings)
    return torch.unflatten(input, 1, size)


@torch.fx.wrap
def _as_pixels(input: Tensor, channels: int) -> Tensor:
    """(N, H, W, C), from what `nn.Conv2d` takes."""
    check_tensor("input", input)
    check_rank(input, 2)
    if input.shape[-3] != channels:
        raise InputError(f"input must have {channels} channels, got shape {tuple(input.shape)}")
    return (input if input.dim() == 4 else input[None]).permute(0, 2, 3, 1)


@torch.fx.wrap
def _as_planes(pixels: Tensor, like: Tensor) -> Tensor:
    """The way back from `_as_pixels(like)`."""
    batch = like if like.dim() == 4 else like[None]
    channels_last = layout.is_channels_last(batch.shape, batch.stride())
    planes = pixels.permute(0, 3, 1, 2).contiguous(memory_format=layout.memory_format(4, channels_last))
    return planes if like.dim() == 4 else planes[0]


class DCNv4(nn.Module):
    """The authors' module, with their arguments, parameter names and initialisation. Other keywords are ignored.

    A fresh one weights every point by zero, so it needs a skip path around it. `DeformableConv2d` does not.

    Args:
        group: How many groups of channels have their own offsets and weights.
        dw_kernel_size: Predict those from a depthwise convolution of the input, not from the input itself.
        center_feature_scale: Blend each pixel's own value into the result, by a learned gate for each group.
        without_pointwise: Leave out the linear layers before and after the sampling.
    """

    def __init__(
        self,
        channels: int = 64,
        kernel_size: PerAxis = 3,
        stride: PerAxis = 1,
        pad: PerAxis = 1,
        dilation: PerAxis = 1,
        group: int = 4,
        offset_scale: float = 1.0,
        dw_kernel_size: int | None = None,
        center_feature_scale: bool = False,
        remove_center: bool = False,
        output_bias: bool = True,
        without_pointwise: bool = False,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **ignored: Any,
    ) -> None:
        super().__init__()
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        self.channels, self.group = positive_count("channels", channels), positive_count("group", group)
        if channels % group:
            raise InputError(f"group must divide the {channels} channels, got {group}")
        if dw_kernel_size is not None and positive_count("dw_kernel_size", dw_kernel_size) % 2 == 0:
            raise InputError(f"dw_kernel_size must be odd, got {dw_kernel_size}")
        per_axis("pad", pad, 2, 0)
        self.group_channels = channels // group
        self.kernel_size, self.stride, self.pad, self.dilation = kernel_size, stride, pad, dilation
        self.offset_scale, self.remove_center, self.dw_kernel_size = offset_scale, remove_center, dw_kernel_size
        self.center_feature_scale, self.without_pointwise = center_feature_scale, without_pointwise
        options = checked_options(*self._settings())

        if dw_kernel_size is not None:
            self.offset_mask_dw = DepthwiseConv2d(channels, channels, dw_kernel_size, 1, dw_kernel_size // 2, **factory)
        columns = padded_columns(group, point_count(options.kernel, remove_center))
        self.offset_mask = nn.Linear(channels, columns, **factory)
        if not without_pointwise:
            self.value_proj = nn.Linear(channels, channels, **factory)
            self.output_proj = nn.Linear(channels, channels, output_bias, **factory)
        if center_feature_scale:
            self.center_feature_scale_proj_weight = nn.Parameter(torch.empty(group, channels, **factory))
            self.center_feature_scale_proj_bias = nn.Parameter(torch.empty(group, **factory))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for name, parameter in self.named_parameters():
            if name in ("value_proj.weight", "output_proj.weight"):
                nn.init.xavier_uniform_(parameter)
            elif not name.startswith("offset_mask_dw."):
                nn.init.zeros_(parameter)

    _reset_parameters = reset_parameters  # the name by which the authors' models call it

    def _settings(self) -> tuple:
        return self.kernel_size, self.stride, self.pad, self.dilation, self.group, self.offset_scale, self.remove_center

    def forward(self, input: Tensor, shape: Sequence[int] | None = None) -> Tensor:
        """`input` holds the tokens (N, H * W, C) of a map of this `shape`, row by row. `None` stands for a square."""
        settings = self._settings()
        x = _as_map(input, shape, self.channels, *settings)
        value = x if self.without_pointwise else linear(self.value_proj, x)
        context = x if self.dw_kernel_size is None else _on_channels_last(self.offset_mask_dw, x)
        y = _sample(value, linear(self.offset_mask, context), settings)
        if self.center_feature_scale:
            gate = F.linear(y, self.center_feature_scale_proj_weight, self.center_feature_scale_proj_bias).sigmoid()
            gate = gate.repeat_interleave(self.group_channels, -1)
            y = (1 - gate) * y + gate * value
        return (y if self.without_pointwise else linear(self.output_proj, y)).flatten(1, 2)

    def extra_repr(self) -> str:
        return f"{self.channels}, kernel_size={self.kernel_size}, group={self.group}, offset_scale={self.offset_scale}"


class DeformableConv2d(nn.Module):
    """DCNv4 between two pointwise layers, with the arguments, input and output of `nn.Conv2d`.

    It starts as a separable convolution, with a random filter for each group and the output scale of `nn.Conv2d`.
    Offsets and weights come from normalised features, so a large input cannot throw the points off the map.

    Args:
        padding: As for `nn.Conv2d`. `None` is half the dilated kernel, which keeps the size at stride 1.
        groups: How many groups of channels have their own offsets and weights. `None` gives each 16 channels, or
            fewer in a narrow layer. It need not divide either width.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis = 3,
        stride: PerAxis = 1,
        padding: PerAxis | str | None = None,
        dilation: PerAxis = 1,
        groups: int | None = None,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        offset_scale: float = 1.0,
    ) -> None:
        super().__init__()
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        if padding_mode != "zeros":
            raise InputError(f"padding_mode must be 'zeros', got {padding_mode!r}")
        self.in_channels = positive_count("in_channels", in_channels)
        self.out_channels = positive_count("out_channels", out_channels)
        if groups is None:
            group_channels = 16 if out_channels >= 64 else 8 if out_channels >= 32 else 4
            groups = math.ceil(out_channels / group_channels)
        else:
            group_channels = math.ceil(out_channels / positive_count("groups", groups))
        padding = _explicit_padding(kernel_size, stride, padding, dilation)
        options = checked_options(kernel_size, stride, padding, dilation, groups, offset_scale, False)
        self.kernel_size, self.stride, self.padding, self.dilation, self.groups, self.offset_scale, _ = options
        self.padding_mode = padding_mode

        width = groups * group_channels
        self.value_proj = nn.Linear(in_channels, width, bias=False, **factory)
        window: Any = options[:4]
        self.offset_mask_dw = DepthwiseConv2d(width, width, *window, **factory)
        self.offset_mask = nn.Linear(width, padded_columns(groups, math.prod(options.kernel)), **factory)
        self.output_proj = nn.Linear(width, out_channels, bias, **factory)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        self.offset_mask_dw.reset_parameters()
        self.output_proj.reset_parameters()
        nn.init.kaiming_uniform_(self.value_proj.weight, nonlinearity="linear")
        nn.init.normal_(self.offset_mask.weight, std=0.02 / math.sqrt(self.offset_mask.in_features))
        points = math.prod(self.kernel_size)
        by_group = self.offset_mask.bias.zero_()[: 3 * points * self.groups].view(self.groups, 3 * points)
        filters = by_group[:, 2 * points :].normal_()
        filters /= filters.norm(dim=1, keepdim=True)

    def forward(self, input: Tensor) -> Tensor:
        value = self.value_proj(_as_pixels(input, self.in_channels))
        context = _on_channels_last(self.offset_mask_dw, value)
        offset_mask = self.offset_mask(F.layer_norm(context, (self.offset_mask.in_features,)))
        window = (self.kernel_size, self.stride, self.padding, self.dilation)
        output = self.output_proj(_sample(value, offset_mask, (*window, self.groups, self.offset_scale, False)))
        return _as_planes(output, input)

    def extra_repr(self) -> str:
        names = ("kernel_size", "stride", "padding", "dilation", "groups")
        settings = ", ".join(f"{name}={getattr(self, name)}" for name in names)
        return f"{self.in_channels}, {self.out_channels}, {settings}"


def _explicit_padding(kernel_size: Any, stride: Any, padding: Any, dilation: Any) -> Sequence[int]:
    _, explicit, steps = check_options(2, stride, 0 if padding is None else padding, dilation)
    if padding is not None and explicit is not None:
        return explicit
    spans = [step * (taps - 1) for step, taps in zip(steps, per_axis("kernel_size", kernel_size, 2, 1), strict=True)]
    if padding == "same" and any(span % 2 for span in spans):
        raise InputError(f"padding 'same' needs a kernel with a centre, got kernel_size {kernel_size}")
    return [span // 2 for span in spans]
