"""The segmentation models' names. They give logits for each pixel, so timm does not list them."""

from typing import Any

import timm
from timm.models import get_arch_name

from ..checkpoints.checkpoint import Description
from .mednext import VARIANTS
from .upernet_weights import PREFIX

IMAGE_TASK, VOLUME_TASK = "segmentation", "volume_segmentation"
_PREPROCESSING = ("input_size", "mean", "std", "interpolation", "short_side", "window_stride")


def takes_volumes(model_name: str) -> bool:
    return get_arch_name(model_name) in VARIANTS


def is_upernet(model_name: str) -> bool:
    """The backbone's name is checked when it is built. A name that the user has registered with timm stays theirs."""
    return model_name.startswith(PREFIX) and not timm.is_model(model_name)


def is_segmenter(model_name: str) -> bool:
    return takes_volumes(model_name) or is_upernet(model_name)


def describe_segmenter(name: str, arguments: dict[str, Any], model: Any) -> Description:
    """Of weights that come with no description. Their classes are numbers."""
    record = model.pretrained_cfg
    preprocessing = {key: record[key] for key in _PREPROCESSING if key in record}
    return Description(
        task=VOLUME_TASK if takes_volumes(name) else IMAGE_TASK,
        model_name=name,
        model_arguments=arguments | {"num_classes": model.num_classes},
        class_names=[str(index) for index in range(model.num_classes)],
        preprocessing=preprocessing | {"input_size": list(record["input_size"])},
        data={"name": None, "root": None, "batch_size": 1},
    )
