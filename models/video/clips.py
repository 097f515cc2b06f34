"""What the video classifiers share: which clips they take, and how their weight records are read."""

from typing import Any, NamedTuple

from timm.models import get_arch_name
from torch import Tensor, nn

from ...errors import InputError
from ..checkpoints.records import channel_statistics
from ..image.classifier import build_classifier

build_clip_classifier = build_classifier  # users' video models call it by this name


class ClipFormat(NamedTuple):
    frames: int
    frame_stride: int


# A timm weight record has no field for these.
CLIP_FORMATS = {
    "csn_nano": ClipFormat(8, 2),
    "csn_r101": ClipFormat(32, 2),
    "replknet3d_nano": ClipFormat(8, 2),
    "replknet3d_31b": ClipFormat(16, 5),
    "x3d_nano": ClipFormat(8, 2),
    "x3d_xs": ClipFormat(4, 12),
    "x3d_s": ClipFormat(13, 6),
    "x3d_m": ClipFormat(16, 5),
    "x3d_l": ClipFormat(16, 5),
}


def takes_clips(model_name: str) -> bool:
    return get_arch_name(model_name) in CLIP_FORMATS


def check_clips(x: Tensor) -> Tensor:
    """`nn.Conv3d` would take a batch of three images for one clip."""
    if isinstance(x, Tensor) and x.ndim != 5:  # a tracer's proxy has no rank
        raise InputError(f"a video model takes (batch, channels, frames, height, width), got shape {tuple(x.shape)}")
    return x


def pool_clips(pool: Any, x: Tensor) -> Tensor:
    """timm's global pools are 2-D, so the frames go one below another."""
    return x if pool.is_identity() else pool(x.flatten(2, 3))


def clip_record(size: int, **fields: Any) -> dict[str, Any]:
    """Kinetics' classes, and evaluation on crops as large as the short side."""
    return {"input_size": (3, size, size), "num_classes": 400, "crop_pct": 1.0, "interpolation": "bilinear", **fields}


def clip_preprocessing(model: nn.Module, in_chans: int | None = None) -> dict[str, Any]:
    """How the model's weights expect clips. `input_size` is (channels, frames, height, width), for evaluation."""
    record: Any = model.pretrained_cfg
    frames, stride = CLIP_FORMATS[record["architecture"]]
    if "frame_stride" in record:  # from a checkpoint of ours
        channels, frames, height, width = record["input_size"]
    else:
        channels, height, width = record.get("test_input_size") or record["input_size"]
    channels = in_chans or channels
    return {
        "input_size": [channels, frames, height, width],
        "frame_stride": record.get("frame_stride", stride),
        "training_size": record.get("training_size", record["input_size"][-1]),
        **channel_statistics(record, channels),
    }
