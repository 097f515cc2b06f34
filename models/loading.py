"""Puts a checkpoint's tensors into a model: strictly, but for the classifier and the input channels."""

import logging
from collections.abc import Mapping
from typing import Any

from timm.models import adapt_input_conv
from torch import Tensor, nn

from .checkpoint import Checkpoint
from .merging import match_merged_form

logger = logging.getLogger(__name__)


def load_weights(model: nn.Module, checkpoint: Checkpoint) -> None:
    """Load `checkpoint` into a timm model. timm's own loader only logs wrong keys once the class count differs."""
    record: Any = model.pretrained_cfg
    given = match_merged_form(dict(checkpoint.state_dict), model)
    own = model.state_dict()
    changes = [
        *(_adapt_classifier(name, given, own) for name in layer_names(record.get("classifier"))),
        *(_adapt_input(name, given, own) for name in layer_names(record.get("first_conv"))),
    ]
    # Exporters often drop these counters, which no output depends on.
    given = {key: value for key, value in own.items() if key.endswith(".num_batches_tracked")} | given

    if mismatch := _summarise_mismatch(given, own):
        origin = f", which holds {checkpoint.description.model_name}," if checkpoint.description else ""
        raise ValueError(f"checkpoint {checkpoint.path}{origin} does not fit {record['architecture']}: {mismatch}")
    model.load_state_dict(given)
    for change in filter(None, changes):
        logger.warning("%s: %s", checkpoint.path, change)


def layer_names(entry: str | tuple[str, ...] | None) -> tuple[str, ...]:
    """A timm weight record names one layer, several or none."""
    return (entry,) if isinstance(entry, str) else tuple(entry or ())


def _adapt_classifier(name: str, given: dict[str, Tensor], own: Mapping[str, Tensor]) -> str | None:
    theirs, ours = given.get(f"{name}.weight"), own.get(f"{name}.weight")
    their_classes, our_classes = (0 if weight is None else len(weight) for weight in (theirs, ours))
    if their_classes == our_classes:
        return None
    for key in (f"{name}.weight", f"{name}.bias"):
        given.pop(key, None)
        if key in own:
            given[key] = own[key]
    outcome = "starts from random weights" if our_classes else "is left out"
    return f"adapted from {their_classes} classes to {our_classes}; the classifier {name!r} {outcome}"


def _adapt_input(name: str, given: dict[str, Tensor], own: Mapping[str, Tensor]) -> str | None:
    key = f"{name}.weight"
    if key not in given or key not in own or not given[key].ndim == own[key].ndim == 4:
        return None
    theirs, ours = given[key].shape[1], own[key].shape[1]
    if theirs == ours or theirs not in (1, 3):
        return None
    # Either way, a grey picture gives the same response as before.
    given[key] = adapt_input_conv(ours, given[key]) if theirs == 3 else given[key].repeat(1, ours, 1, 1) / ours
    return f"adapted {name!r} from {theirs} input channels to {ours}"


def _summarise_mismatch(given: Mapping[str, Tensor], own: Mapping[str, Tensor]) -> str:
    faults = {
        "missing": [key for key in own if key not in given],
        "unexpected": [key for key in given if key not in own],
        "of another shape": [
            f"{key} is {list(given[key].shape)}, not {list(own[key].shape)}"
            for key in own
            if key in given and given[key].shape != own[key].shape
        ],
    }
    return "; ".join(
        f"{len(keys)} {'key' if len(keys) == 1 else 'keys'} {fault} ({', '.join(keys[:2])}{', ...' * (len(keys) > 2)})"
        for fault, keys in faults.items()
        if keys
    )
