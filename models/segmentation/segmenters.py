"""The segmentation models' names. They give logits for each pixel, so timm does not list them."""

from typing import Any

import timm
from timm.models import get_arch_name

from ..checkpoints.checkpoint import Description
from ..checkpoints.records import image_preprocessing
from .mednext import VARIANTS
from .upernet_weights import PREFIX

IMAGE_TASK, VOLUME_TASK = "segmentation", "volume_segmentation"
LONGEST_SIDE = 4  # of a scaled image, in short sides
WINDOW_OVERLAP = 0.25


def takes_volumes(model_name: str) -> bool:
    return get_arch_name(model_name) in VARIANTS


def is_upernet(model_name: str) -> bool:
    """The backbone's name is checked when it is built. A name that the user has registered with timm stays theirs."""
    return model_name.startswith(PREFIX) and not timm.is_model(model_name)


def is_segmenter(model_name: str) -> bool:
    return takes_volumes(model_name) or is_upernet(model_name)


def describe_segmenter(name: str, arguments: dict[str, Any], model: Any) -> Description:
    """Of weights that come with no description. Their classes are numbers."""
    size_alone = {"input_size": list(model.pretrained_cfg["input_size"])}
    return Description(
        task=VOLUME_TASK if takes_volumes(name) else IMAGE_TASK,
        model_name=name,
        model_arguments=arguments | {"num_classes": model.num_classes},
        class_names=[str(index) for index in range(model.num_classes)],
        preprocessing=size_alone if takes_volumes(name) else segmenter_preprocessing(model),
        data={"name": "volumes" if takes_volumes(name) else "mask_folder", "root": None, "batch_size": 1},
    )


def segmenter_preprocessing(model: Any, in_chans: int | None = None) -> dict[str, Any]:
    """How a model that segments images takes them. For the authors' weights, that is how they score them."""
    record, usual = model.pretrained_cfg, image_preprocessing(model, in_chans)
    size, short_side, stride = usual["input_size"][1:], record.get("short_side"), record.get("window_stride")
    is_fixed = bool(record.get("fixed_input_size"))
    return {
        **{key: usual[key] for key in ("input_size", "mean", "std")},
        "interpolation": "bilinear",
        "short_side": short_side,
        "window": size if is_fixed or stride or not short_side else [LONGEST_SIDE * short_side] * 2,
        "window_overlap": 1 - stride / size[0] if stride else WINDOW_OVERLAP,
        **({"fixed_input_size": True} if is_fixed else {}),
    }
