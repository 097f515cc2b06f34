"""Runs a norm layer and the steps around it as one fused operator, when the result is that of the layers themselves.

A layer is passed over only if its class is known and it has no hooks. So hooks, tracers, frozen norms and the other
backends all meet the ordinary layers.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, distributed, nn

from .. import backends, modes, torch_internals
from ..depthwise.module import DepthwiseConv2d, DepthwiseConv3d
from . import batch, branches, definition, excitation, per_pixel, per_sample, synchronised
from .operator import is_channels_last

Activation = nn.Module | str | None  # a layer, or a name that the functions take

# By exact class. `module.py` enters its layers, and `library_layers.py` the classes that it finds in timm.
ACTIVATIONS: dict[type, str] = {
    nn.Identity: "none",
    nn.ReLU: "relu",
    nn.ReLU6: "relu6",
    nn.GELU: "gelu",
    nn.SiLU: "silu",
    nn.Hardswish: "hardswish",
}
DROP_PATHS: set[type] = set()
BATCH_NORM_AXES: dict[type, int | None] = {nn.BatchNorm2d: 4, nn.BatchNorm3d: 5, nn.SyncBatchNorm: None}
LAYER_NORMS: set[type] = {nn.LayerNorm}

_NO_NORM = (None,) * 5


def uses_kernels(x: Any) -> bool:
    """Whether layers may be passed over for this input: a GPU's, with nothing that looks at the layers."""
    return (
        isinstance(x, Tensor)
        and is_on_gpu(x)
        and backends.requested(None) in backends.WITH_OUR_KERNELS
        and not (torch_internals.has_global_hooks() or torch.jit.is_tracing() or torch_internals.is_exporting())
    )


def is_on_gpu(x: Tensor) -> bool:
    return x.is_cuda


def is_unobserved(layer: nn.Module) -> bool:
    """Whether calling `layer` runs nothing but its class's `forward`."""
    return not torch_internals.has_hooks(layer) and "forward" not in layer.__dict__


def can_enter(layer: nn.Module, kind: type, x: Any) -> bool:
    """Whether a block may run the parts of `layer` itself, and so fuse the last with what follows."""
    return type(layer) is kind and is_unobserved(layer) and uses_kernels(x)


def is_pointwise(conv: Any) -> bool:
    """Whether calling `conv` does nothing but mix the channels of each pixel."""
    if type(conv) not in (nn.Conv2d, nn.Conv3d) or not is_unobserved(conv) or conv.groups != 1:
        return False
    return max(conv.kernel_size + conv.stride) == 1 and conv.padding == (0,) * len(conv.stride)


def activation_name(act: Activation) -> str | None:
    """`None` unless the kernels can take its place."""
    if act is None or isinstance(act, str):
        return act or "none"
    name = ACTIVATIONS.get(type(act))
    is_exact = name != "gelu" or act.__dict__.get("approximate", "none") == "none"
    return name if name and is_exact and is_unobserved(act) else None


def norm_act(
    norm: nn.Module | None,
    x: Tensor,
    act: Activation = None,
    *,
    residual: Tensor | None = None,
    drop_path: nn.Module | None = None,
    layer_scale: Tensor | None = None,
    channels_last: bool | None = None,
) -> Tensor:
    """`act(residual + drop_path(layer_scale * norm(x)))`, with any part left out. A BatchNorm is fused with the rest.

    `channels_last` is the memory format in which the next layer would rather have the result.
    """
    keep = None
    if uses_kernels(x) and (activation := activation_name(act)) and _is_plain_drop_path(drop_path):
        if norm is not None and not (BATCH_NORM_AXES.get(type(norm), 0) in (None, x.dim()) and is_unobserved(norm)):
            x, norm = norm(x), None
        dtype = x.dtype if layer_scale is None else torch.promote_types(x.dtype, layer_scale.dtype)
        keep, drop_path = _kept_samples(drop_path, x, dtype), None
        if norm is not None or layer_scale is not None:  # else PyTorch's own steps are as fast
            output = attempt_batch_norm(norm, x, activation, residual, keep, layer_scale, dtype, channels_last)
            if output is not None:
                return output
    y = x if norm is None else norm(x)
    y = y if layer_scale is None else y * layer_scale.view(-1, *[1] * _map_axes(y))
    y = y if keep is None else y * keep.view(-1, 1, *[1] * _map_axes(y))
    y = y if drop_path is None else drop_path(y)
    y = y if residual is None else residual + y
    return y if act is None else (definition.ACTIVATIONS[act] if isinstance(act, str) else act)(y)


def attempt_batch_norm(
    norm: Any,
    x: Tensor,
    activation: str,
    residual: Tensor | None = None,
    keep: Tensor | None = None,
    layer_scale: Tensor | None = None,
    dtype: torch.dtype | None = None,
    channels_last: bool | None = None,
) -> Tensor | None:
    """What the BatchNorm part of `norm` and the epilogue give, or `None` if the kernels cannot."""
    dtype = dtype or x.dtype
    if residual is not None and residual.dtype != dtype:
        dtype = torch.promote_types(dtype, residual.dtype)
        residual, keep = residual.to(dtype), None if keep is None else keep.to(dtype)
    tensors, settings = (_NO_NORM, (False, 0.0, 0.0)) if norm is None else (_tensors(norm), _settings(norm))
    operands = x, residual, keep, layer_scale, *tensors
    options = batch.Options(
        *settings, activation, dtype, is_channels_last(x) if channels_last is None else channels_last
    )
    if _is_synchronised(norm):
        return synchronised.attempt(operands, options, norm.process_group)
    return batch.OPERATOR.attempt(operands, options)


def sum_branches(
    pairs: Sequence[tuple[Any, Any]], x: Tensor, act: Activation = None, channels_last: bool | None = None
) -> Tensor:
    """`act` of the sum of `norm(conv(x))` over pairs of a depthwise convolution and a BatchNorm."""
    if uses_kernels(x) and (activation := activation_name(act)) and all(_is_plain_branch(*pair, x) for pair in pairs):
        settings = [_settings(norm) for _, norm in pairs]
        if all(each == settings[0] for each in settings):
            by_branch = [(conv.weight, *_tensors(norm)) for conv, norm in pairs]
            operands = (x, *[branch[place] for place in range(6) for branch in by_branch])
            dilations = tuple([step for conv, _ in pairs for step in conv.dilation])
            layout = is_channels_last(x) if channels_last is None else channels_last
            options = branches.Options(*settings[0], activation, modes.autocast_dtype(x), layout, dilations)
            if (output := branches.OPERATOR.attempt(operands, options)) is not None:
                return output
    total = None
    for conv, norm in pairs[:-1]:
        total = norm_act(norm, conv(x), residual=total)
    conv, norm = pairs[-1]
    return norm_act(norm, conv(x), act, residual=total, channels_last=channels_last)


def norm_for_linear(norm: nn.Module, x: Tensor) -> Tensor:
    """`norm(x)` for a layer that autocast would round it for. A LayerNorm then rounds it itself."""
    if type(norm) in LAYER_NORMS and is_unobserved(norm) and uses_kernels(x):
        output = attempt_layer_norm(norm, x, modes.autocast_dtype(x))
        if output is not None:
            return output
    return norm(x)


def attempt_layer_norm(norm: Any, x: Tensor, dtype: torch.dtype) -> Tensor | None:
    # timm's fast form keeps autocast's dtype.
    if len(norm.normalized_shape) != 1 or x.shape[-1:] != norm.normalized_shape or norm.__dict__.get("_fast_norm"):
        return None
    return per_pixel.OPERATOR.attempt((x, norm.weight, norm.bias), per_pixel.Options(norm.eps, dtype))


def attempt_response_norm(x: Tensor, weight: Any, bias: Any, eps: float, dtype: torch.dtype) -> Tensor | None:
    return per_sample.GLOBAL_RESPONSE_NORM.attempt(
        (x, weight, bias), per_sample.Options(1, eps, "none", dtype, is_channels_last(x))
    )


def attempt_squeeze_excite(x: Tensor, down: Any, up: Any, act: Activation = None) -> Tensor | None:
    """`act(x * sigmoid(up(relu(down(mean of each map)))))` with 1x1 convolutions, or `None` if the kernels cannot."""
    if not (uses_kernels(x) and (activation := activation_name(act))):
        return None
    if not (is_pointwise(down) and is_pointwise(up)):
        return None
    return excitation.OPERATOR.attempt((x, down.weight, down.bias, up.weight, up.bias), excitation.Options(activation))


def _map_axes(x: Any) -> int:
    return x.dim() - 2 if isinstance(x, Tensor) else 2  # a tracer's proxy has no rank, and only image models scale


def _is_plain_drop_path(layer: nn.Module | None) -> bool:
    return layer is None or ((type(layer) in DROP_PATHS or type(layer) is nn.Identity) and is_unobserved(layer))


def _kept_samples(drop_path: Any, x: Tensor, dtype: torch.dtype) -> Tensor | None:
    """The factors by which `drop_path` would multiply, from the same random numbers."""
    if drop_path is None or not drop_path.training or not drop_path.__dict__.get("drop_prob"):
        return None
    chance = 1 - drop_path.drop_prob
    keep = x.new_empty(x.shape[:1], dtype=dtype).bernoulli_(chance)
    return keep.div_(chance) if chance > 0 and drop_path.scale_by_keep else keep


def _tensors(norm: Any) -> tuple:
    """The weight, the bias and the running statistics, as `nn.BatchNorm2d` would use them."""
    if not norm.training:
        return norm.weight, norm.bias, norm.running_mean, norm.running_var, None
    if not norm.track_running_stats:
        return norm.weight, norm.bias, None, None, None
    return norm.weight, norm.bias, norm.running_mean, norm.running_var, norm.num_batches_tracked


def _settings(norm: Any) -> tuple[bool, float | None, float]:
    return norm.training or norm.running_mean is None, norm.momentum, norm.eps


def _is_synchronised(norm: Any) -> bool:
    return (
        isinstance(norm, nn.SyncBatchNorm)
        and norm.training
        and distributed.is_available()
        and distributed.is_initialized()
        and distributed.get_world_size(norm.process_group) > 1
    )


def _is_plain_branch(conv: Any, norm: Any, x: Tensor) -> bool:
    if type(conv) is not (DepthwiseConv2d if x.dim() == 4 else DepthwiseConv3d) or not is_unobserved(conv):
        return False
    if BATCH_NORM_AXES.get(type(norm), 0) not in (None, x.dim()) or not is_unobserved(norm) or _is_synchronised(norm):
        return False
    if conv.stride != (1,) * (x.dim() - 2) or type(conv.dilation) is not tuple or conv.padding_mode != "zeros":
        return False
    centred = tuple([step * (taps // 2) for step, taps in zip(conv.dilation, conv.weight.shape[2:], strict=False)])
    return conv.padding == centred and conv.bias is None
