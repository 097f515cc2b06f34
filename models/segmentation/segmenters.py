"""The segmentation models' names. They give logits for each pixel, so timm does not list them."""

import timm
from timm.models import get_arch_name

from .mednext import VARIANTS
from .upernet_weights import PREFIX


def takes_volumes(model_name: str) -> bool:
    return get_arch_name(model_name) in VARIANTS


def is_upernet(model_name: str) -> bool:
    """The backbone's name is checked when it is built. A name that the user has registered with timm stays theirs."""
    return model_name.startswith(PREFIX) and not timm.is_model(model_name)


def is_segmenter(model_name: str) -> bool:
    return takes_volumes(model_name) or is_upernet(model_name)
