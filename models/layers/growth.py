"""Widens a model's depthwise kernels by padding them with zeros, which leaves its outputs as they were."""

import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import Conv2dSame
from torch import Tensor, nn
from torch.optim import Optimizer

from ...errors import InputError
from ...ops import DepthwiseConvTranspose2d, DepthwiseConvTranspose3d, accelerate, use_backend
from .merging import Mergeable, is_plain_convolution

MAX_KERNEL_SIZE = 255
NEW_TAP_RATE = 0.03
AS_SAVED = "checkpoint"  # in place of a size, when loading: each kernel grows to the size that it has in the file

Sizes = tuple[int, ...]

_TRANSPOSED = (nn.ConvTranspose2d, nn.ConvTranspose3d, DepthwiseConvTranspose2d, DepthwiseConvTranspose3d)


def check_kernel_size(size: Any, name: str = "the kernel size to grow to") -> None:
    sizes = size if isinstance(size, list | tuple) and size else [size]
    if not all(isinstance(each, int) and each % 2 and 3 <= each <= MAX_KERNEL_SIZE for each in sizes):
        raise InputError(
            f"{name} must be an odd number from 3 to {MAX_KERNEL_SIZE}, or a list of one for each stage, got {size!r}"
        )


def grow_kernels(
    model: nn.Module,
    size: int | Sequence[int],
    *,
    input_size: Sequence[int] | None = None,
    volumetric: bool = False,
    resize: bool = False,
) -> list[str]:
    """Grow the depthwise kernels of `model` in place, and return the names of the layers that changed.

    A strip grows only in length. Larger kernels stay, as do 1x1 ones and the side branches of our own models.
    Do it before making an optimizer, since the grown weights are new parameters, and then call `slow_new_taps`.

    Args:
        size: One for all layers, or one for each stage.
        input_size: One sample's shape, such as (3, 224, 224). Taps that could only meet padding there are left out.
        volumetric: A 3-D kernel's first axis is depth, not time, so it grows too. So do transposed layers.
            Our MedNeXt needs no telling.
        resize: Stretch each kernel by linear interpolation instead. That changes the outputs, and no tap is new.
    """
    check_kernel_size(size)
    volumetric = volumetric or getattr(model, "is_volumetric", False)
    layers = _growable(model, transposed=volumetric)
    if not layers:
        raise InputError(f"cannot grow kernels to {size}: {type(model).__name__} has no depthwise convolution to grow")
    sizes = dict.fromkeys(layers, size) if isinstance(size, int) else _by_stage(model, list(layers), size)
    if (smallest := min(max(layers[name].kernel_size[-2:]) for name in sizes)) > max(sizes.values()):
        raise InputError(f"cannot grow kernels to {size}: the smallest of {type(model).__name__} is already {smallest}")
    useful = {} if input_size is None else _useful_sizes(model, layers, input_size)
    accelerate(model)
    return [
        name
        for name, length in sizes.items()
        if _grow(layers[name], _wanted(layers[name], length, useful.get(name), volumetric), resize)
    ]


def slow_new_taps(optimizer: Optimizer, model: nn.Module, rate: float = NEW_TAP_RATE) -> None:
    """From now on, `optimizer` moves the taps that growing added by only `rate` of its step.

    Adam moves every tap about equally far, so at the full rate hundreds of new ones drown the few that were trained.
    Scaling their gradients would not change that, so the step itself is scaled.
    """
    if not 0 <= rate <= 1:
        raise InputError(f"the rate of new taps must be from 0 to 1, got {rate}")
    grown: dict[Any, Any] = {each.weight: each for each in model.modules() if hasattr(each, "original_kernel_size")}
    weights = [weight for group in optimizer.param_groups for weight in group["params"] if weight in grown]
    if not weights or rate == 1:
        return
    undone: dict[Tensor, Tensor] = {}  # the fraction of the step to take back, for each tap
    before: list[Tensor] = []

    def remember(*_: Any) -> None:
        before[:] = [weight.detach().clone() for weight in weights]

    @torch.no_grad()
    def take_back(*_: Any) -> None:
        for weight, old in zip(weights, before, strict=True):
            if weight not in undone:
                original = pad_kernel(torch.ones(grown[weight].original_kernel_size), weight.shape[2:])
                undone[weight] = (1 - rate) * (1 - original)
            undone[weight] = undone[weight].to(weight)  # the model may have moved
            weight.lerp_(old, undone[weight])
        before.clear()

    optimizer.register_step_pre_hook(remember)
    optimizer.register_step_post_hook(take_back)


def grow_as_saved(model: nn.Module, state_dict: Mapping[str, Tensor]) -> list[str]:
    """Grow each kernel that is larger in `state_dict`. Returns the names of all layers that can grow."""
    layers = _growable(model, transposed=True)
    for name, layer in layers.items():
        if (saved := state_dict.get(f"{name}.weight")) is not None and 4 <= saved.ndim <= layer.weight.ndim:
            _grow(layer, (*layer.kernel_size[: layer.weight.ndim - saved.ndim], *saved.shape[2:]), resize=False)
    return list(layers)


def grown_sizes(model: nn.Module) -> dict[str, list[Sizes]]:
    """For each stage that has grown layers, their kernel sizes."""
    stages: dict[str, dict[Sizes, None]] = {}
    for name, layer in model.named_modules():
        if hasattr(layer, "original_kernel_size"):
            stages.setdefault(_stage_of(name), {})[layer.kernel_size] = None
    return {stage: list(sizes) for stage, sizes in stages.items()}


def pad_kernel(weight: Tensor, shape: Sequence[int]) -> Tensor:
    """Centre `weight` in zeros, so that its last axes have this shape. If it cannot be centred, it stays as it is."""
    spare = [new - old for new, old in zip(reversed(shape), reversed(weight.shape), strict=False)]
    if any(each < 0 or each % 2 for each in spare):
        return weight
    return F.pad(weight, [each // 2 for each in spare for _ in range(2)])


def resize_kernel(weight: Tensor, shape: Sequence[int]) -> Tensor:
    """Bilinear or trilinear, as MedNeXt's UpKern. The kernel's sum grows with its taps, so a norm should follow."""
    return F.interpolate(weight, tuple(shape), mode="bilinear" if weight.ndim == 4 else "trilinear")


def _growable(model: nn.Module, transposed: bool) -> dict[str, Any]:
    beside = {branch for layer in model.modules() if isinstance(layer, Mergeable) for branch in layer.side_branches()}
    return {
        name: layer for name, layer in model.named_modules() if _can_grow(layer, transposed) and layer not in beside
    }


def _can_grow(layer: Any, transposed: bool) -> bool:
    if isinstance(layer, _TRANSPOSED):
        is_plain = transposed and type(layer) in _TRANSPOSED and isinstance(layer.weight, nn.Parameter)
    else:
        is_plain = isinstance(layer, (nn.Conv2d, nn.Conv3d)) and is_plain_convolution(layer)
    return (
        is_plain
        and layer.groups == layer.in_channels > 1
        and max(layer.kernel_size[-2:]) > 1
        and layer.padding_mode == "zeros"  # the others cannot pad by more than the map's size
    )


def _stage_of(name: str) -> str:
    """The name up to its first number, such as stages.2."""
    return found[0] if (found := re.match(r"\D*\d[^.]*", name)) else name


def _by_stage(model: nn.Module, names: list[str], sizes: Sequence[int]) -> dict[str, int]:
    stages = list(dict.fromkeys(map(_stage_of, names)))
    stages = [stage for stage in stages if "stage" in stage] or stages  # not a stem, or a transition between two
    if len(stages) != len(sizes):
        raise InputError(
            f"cannot grow kernels to {list(sizes)}: {type(model).__name__} has {len(stages)} stage(s) with depthwise "
            f"layers ({', '.join(stages)}); give one size, or one for each"
        )
    return {name: sizes[stages.index(_stage_of(name))] for name in names if _stage_of(name) in stages}


def _useful_sizes(model: nn.Module, layers: dict[str, Any], input_size: Sequence[int]) -> dict[str, Sizes]:
    """For each layer that runs on such an input, the kernel that reaches from one edge of its map to the other."""
    useful: dict[str, Sizes] = {}

    def measure(name: str, layer: Any, inputs: tuple, output: Tensor) -> None:
        lengths = map(max, inputs[0].shape[2:], output.shape[2:])
        sizes = tuple(2 * ((length - 1) // step) + 1 for length, step in zip(lengths, layer.dilation, strict=True))
        useful[name] = tuple(map(max, sizes, useful.get(name, sizes)))  # a layer may run on several maps

    with ExitStack() as stack, torch.no_grad(), use_backend("torch"):
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
        for name, layer in layers.items():
            stack.enter_context(layer.register_forward_hook(partial(measure, name)))
        try:
            model.eval()(next(iter(layers.values())).weight.new_zeros(1, *input_size))
        except (RuntimeError, AssertionError, TypeError, ValueError) as error:
            raise InputError(
                f"cannot grow kernels for an input of shape {tuple(input_size)}, channels first: {error}"
            ) from error
    return useful


def _wanted(layer: Any, size: int, useful: Sizes | None, volumetric: bool) -> Sizes:
    """By the original kernel, since a square that was grown for a long map is no strip."""
    original = getattr(layer, "original_kernel_size", layer.kernel_size)
    first = 0 if volumetric else len(original) - 2
    return tuple(
        min(size, useful[axis] if useful else size) if axis >= first and side == max(original[first:]) else side
        for axis, side in enumerate(original)
    )


def _grow(layer: Any, wanted: Sizes, resize: bool) -> bool:
    margins = [max(new - old, 0) // 2 for new, old in zip(wanted, layer.kernel_size, strict=True)]
    if not any(margins):
        return False
    if resize:
        vars(layer).pop("original_kernel_size", None)
    else:
        vars(layer).setdefault("original_kernel_size", layer.kernel_size)
    layer.kernel_size = tuple(side + 2 * margin for side, margin in zip(layer.kernel_size, margins, strict=True))
    weight = (resize_kernel if resize else pad_kernel)(layer.weight.detach(), layer.kernel_size)
    layer.weight = nn.Parameter(weight, layer.weight.requires_grad)
    if layer.padding != "same" and not isinstance(layer, Conv2dSame):  # those two work it out from the kernel
        padding = [0] * len(margins) if layer.padding == "valid" else layer.padding
        layer.padding = tuple(
            old + margin * dilation for old, margin, dilation in zip(padding, margins, layer.dilation, strict=True)
        )
    return True
