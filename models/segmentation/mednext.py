"""MedNeXt: "Transformer-driven Scaling of ConvNets for Medical Image Segmentation" (Roy et al., 2023).

arXiv:2303.09975. The network is MONAI's, so its checkpoints load with no renaming.
"""

import importlib.util
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import InputError, UnavailableError
from ...ops import torch_internals
from ...ops.subclassing import Mixin, set_class, subclass
from ..checkpoints.checkpoint import Checkpoint
from ..checkpoints.loading import load_weights, try_layouts
from ..layers.growth import AS_SAVED, check_kernel_size, grow_kernels
from .padding import crop, pad_to_multiple

KERNEL_SIZE = 3


def _shape(blocks: tuple[int, ...], ratios: tuple[int, ...], width: int = 32) -> dict[str, Any]:
    """MONAI's arguments, from the finest stage to the bottleneck. The decoder mirrors the encoder."""
    return {
        "init_filters": width,
        **{"blocks_down": blocks[:-1], "blocks_bottleneck": blocks[-1], "blocks_up": blocks[-2::-1]},
        "encoder_expansion_ratio": ratios[:-1],
        "bottleneck_expansion_ratio": ratios[-1],
        "decoder_expansion_ratio": ratios[-2::-1],
        "use_residual_connection": True,
    }


VARIANTS = {
    "mednext_nano": _shape((1, 1, 1, 1), (2, 2, 2, 2), width=8),  # ours, for a CPU
    "mednext_s": _shape((2, 2, 2, 2, 2), (2, 2, 2, 2, 2)),
    "mednext_b": _shape((2, 2, 2, 2, 2), (2, 3, 4, 4, 4)),
    "mednext_m": _shape((3, 4, 4, 4, 4), (2, 3, 4, 4, 4)),
    "mednext_l": _shape((3, 4, 8, 8, 8), (3, 4, 8, 8, 8)),
}


class AnySize(Mixin):
    """MONAI's network takes only sides that halve evenly at every stage. Others are padded, and the logits cropped."""

    is_volumetric = True  # so kernels grow along every axis

    @property
    def size_multiple(self: Any) -> int:
        return 2 ** len(self.down_blocks)

    def get_classifier(self: Any) -> nn.Module:
        return self.out_0.conv_out

    def forward(self: Any, x: Tensor) -> Any:
        if x.dim() != self.stem.weight.dim() or x.shape[1] != self.stem.in_channels:
            sides = ", ".join(("depth", "height", "width")[-len(self.stem.kernel_size) :])
            raise InputError(f"this MedNeXt takes (batch, {self.stem.in_channels}, {sides}), got {tuple(x.shape)}")
        padded = pad_to_multiple(x, self.size_multiple)
        # PyTorch's GroupNorm refuses a single voxel in a batch of one.
        is_lone = not torch_internals.is_exporting() and len(x) == 1 and max(x.shape[2:]) <= self.size_multiple
        output = super().forward(torch.cat([padded, padded]) if is_lone else padded)  # type: ignore[misc]
        if padded is x and not is_lone:
            return output

        def cropped(logits: Tensor, level: int = 0) -> Tensor:
            return crop(logits[:1] if is_lone else logits, [(side - 1) // 2**level + 1 for side in x.shape[2:]])

        return cropped(output) if isinstance(output, Tensor) else tuple(map(cropped, output, range(len(output))))


def require_monai() -> None:
    if not importlib.util.find_spec("monai"):
        raise UnavailableError("MedNeXt needs MONAI: pip install 'widekernel[medical]'")


def create_mednext(name: str, pretrained: bool, checkpoint: Checkpoint | None, **kwargs: Any) -> nn.Module:
    """Takes `in_chans`, `num_classes`, `device`, `dtype` and the arguments of MONAI's `MedNeXt`.

    A file's kernels grow to `kernel_size` or `grow_kernels_to`: by zero padding, or with `resize_kernels` as UpKern.
    """
    if name not in VARIANTS or (pretrained and checkpoint is None):
        raise UnavailableError(f"{name.partition('.')[0]} has no pretrained weights; train it, or pass a checkpoint")
    require_monai()
    if checkpoint is None:
        return _grown(name, None, kwargs)
    return try_layouts(checkpoint, ("stem",), lambda weights: _grown(name, weights, kwargs))


def _grown(name: str, weights: Checkpoint | None, given: dict[str, Any]) -> nn.Module:
    recorded = weights.arguments_for(name) if weights else {}
    shown = _arguments_in(weights.state_dict) if weights else {}
    if recorded.get("grow_kernels_to") and not recorded.get("resize_kernels"):
        shown.pop("kernel_size", None)  # grown once more while loading, so that the added taps are known
    arguments: dict[str, Any] = {"kernel_size": KERNEL_SIZE} | shown | recorded | given
    size, grow_to = arguments["kernel_size"], arguments.pop("grow_kernels_to", None)
    resize = arguments.pop("resize_kernels", False)
    if not isinstance(size, int):
        raise InputError(f"kernel_size must be one odd number, got {size!r}")
    check_kernel_size(size, "kernel_size")
    saved = shown.get("kernel_size", size)
    start = arguments["kernel_size"] = saved if recorded.get("resize_kernels") else min(size, saved)
    model = _build(name, **arguments)
    if weights:
        load_weights(model, weights, AS_SAVED if recorded.get("grow_kernels_to") else None)
    if (target := size if grow_to in (None, AS_SAVED) and size > start else grow_to) not in (None, AS_SAVED):
        grow_kernels(model, target, resize=resize)
    return model


def _build(
    name: str,
    in_chans: int = 1,
    num_classes: int = 2,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
    **arguments: Any,
) -> nn.Module:
    from monai.networks.nets import MedNeXt  # late, since it is optional and takes seconds

    if min(in_chans, num_classes) < 1:
        raise InputError(f"in_chans and num_classes must be at least 1, got {in_chans} and {num_classes}")
    with torch.device(device or torch.get_default_device()):
        model: Any = MedNeXt(in_channels=in_chans, out_channels=num_classes, **VARIANTS[name] | arguments).to(dtype)
    set_class(model, subclass(AnySize, MedNeXt))
    model.num_classes = num_classes
    model.pretrained_cfg = {
        "architecture": name,
        "num_classes": num_classes,
        "first_conv": "stem",
        "classifier": ("out_0.conv_out", *(f"out_blocks.{index}.conv_out" for index in range(len(model.up_blocks)))),
        "input_size": (in_chans, *[2 * model.size_multiple] * len(model.stem.kernel_size)),
    }
    return model


def _arguments_in(weights: Mapping[str, Tensor]) -> dict[str, Any]:
    stem, kernel, bias = map(weights.get, ("stem.weight", "enc_stages.0.0.conv1.weight", "out_0.conv_out.bias"))
    if stem is None or kernel is None or bias is None or stem.ndim not in (4, 5):
        return {}
    return {
        "spatial_dims": stem.ndim - 2,
        "init_filters": stem.shape[0],
        "in_chans": stem.shape[1],
        "num_classes": len(bias),
        "kernel_size": kernel.shape[-1],
        "deep_supervision": "out_blocks.0.conv_out.bias" in weights,
        "use_residual_connection": "down_blocks.0.res_conv.bias" in weights,
        "global_resp_norm": "enc_stages.0.0.global_resp_gamma" in weights,
    }
