"""Puts a checkpoint's tensors into a model: strictly, but for the classifier and the input channels."""

import logging
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import torch.nn.functional as F
from timm.models import adapt_input_conv
from torch import Tensor, nn

from ...errors import InputError, UnavailableError
from ..deploy.folding import is_counter, match_form
from ..layers.growth import AS_SAVED, grow_as_saved, grow_kernels, pad_kernel
from .checkpoint import Checkpoint
from .records import layer_names

logger = logging.getLogger(__name__)

Result = TypeVar("Result")


class MismatchError(InputError):
    """The keys or shapes in a file are not the model's."""


def try_layouts(checkpoint: Checkpoint, first_layers: Iterable[str], load: Callable[[Checkpoint], Result]) -> Result:
    """`load` of the weights without a wrapper's prefix, or else as they are: timm's own mappings expect some."""
    inner = None
    try:
        inner = checkpoint if checkpoint.description else checkpoint.without_prefix(first_layers)
        return load(inner)
    except InputError as error:
        if inner and inner.state_dict.keys() == checkpoint.state_dict.keys():
            raise
        try:
            return load(checkpoint)
        except MismatchError:
            raise error from None


def load_weights(model: nn.Module, checkpoint: Checkpoint, grow_kernels_to: Any = None) -> None:
    """Load `checkpoint` into a timm model. timm's own loader only logs wrong keys once the class count differs.

    With `grow_kernels_to`, the file's kernels may have any size, and are then grown unless that is `AS_SAVED`.
    """
    record: Any = model.pretrained_cfg
    match_form(model, checkpoint.state_dict, own_file=checkpoint.describes(record["architecture"]))
    grown = [] if grow_kernels_to is None else grow_as_saved(model, checkpoint.state_dict)
    given, changes, mismatch = _fit(checkpoint.state_dict, model, grown)
    if mismatch and not checkpoint.description and (renamed := _in_timms_layout(checkpoint.state_dict, model)):
        given, changes, still_mismatched = _fit(renamed, model, grown)
        changes.append("converted to timm's layout")
        mismatch = still_mismatched and mismatch
    if mismatch:
        origin = f", which holds {checkpoint.description.model_name}," if checkpoint.description else ""
        raise MismatchError(f"checkpoint {checkpoint.path}{origin} does not fit {record['architecture']}: {mismatch}")
    try:
        model.load_state_dict(given)
    except RuntimeError as error:  # keys and shapes fit, so the tensors are sparse, quantised or without data
        raise UnavailableError(f"cannot load the tensors of checkpoint {checkpoint.path}: {error}") from error
    if grow_kernels_to not in (None, AS_SAVED):
        grow_kernels(model, grow_kernels_to)
    for note in checkpoint.notes:
        logger.log(note.level, "%s: %s", checkpoint.path, note.text)
    for change in changes:
        logger.warning("%s: %s", checkpoint.path, change)


def _fit(
    state_dict: Mapping[str, Tensor], model: nn.Module, grown: list[str]
) -> tuple[dict[str, Tensor], list[str], str]:
    """The adapted weights, what was adapted, and what still does not fit."""
    record: Any = model.pretrained_cfg
    own = model.state_dict()
    # Exporters and frozen norms drop these counters, which no output depends on.
    given = {key: value for key, value in own.items() if is_counter(key)}
    given |= {key: value for key, value in state_dict.items() if key in own or not is_counter(key)}
    for key in (f"{name}.weight" for name in grown):
        if key in given and given[key].ndim >= 4:
            given[key] = pad_kernel(given[key], own[key].shape[-2:])
    changes = [
        _inflate(given, own),
        *(_adapt_classifier(name, given, own) for name in layer_names(record.get("classifier"))),
        *(_adapt_input(name, given, own) for name in layer_names(record.get("first_conv"))),
    ]
    return given, [change for change in changes if change], _summarise_mismatch(given, own)


def _in_timms_layout(state_dict: Mapping[str, Tensor], model: nn.Module) -> dict[str, Tensor] | None:
    """Many timm families have a function that renames their authors' keys and resizes position embeddings."""
    convert = getattr(sys.modules[type(model).__module__], "checkpoint_filter_fn", None)
    try:
        return convert(dict(state_dict), model) if convert else None
    except Exception:  # it was not written for other models' weights, which the caller reports
        return None


def _inflate(given: dict[str, Tensor], own: Mapping[str, Tensor]) -> str | None:
    """Puts each 2-D kernel in the middle frame of a 3-D one.

    Spread over the frames, it would give less at a clip's ends, where the padding is zero.
    """
    flat = [key for key, weight in given.items() if key in own and (weight.ndim, own[key].ndim) == (4, 5)]
    for key in flat:
        margin = own[key].shape[2] // 2
        given[key] = F.pad(given[key].unsqueeze(2), (0, 0, 0, 0, margin, margin))
    return f"inflated {len(flat)} kernels from 2-D to 3-D" if flat else None


def _adapt_classifier(name: str, given: dict[str, Tensor], own: Mapping[str, Tensor]) -> str | None:
    # By the bias if both have one, since a transposed layer's weight has the classes on its second axis.
    counted = f"{name}.bias" if f"{name}.bias" in given and f"{name}.bias" in own else f"{name}.weight"
    theirs, ours = given.get(counted), own.get(counted)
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
    if key not in given or key not in own or not given[key].ndim == own[key].ndim >= 4:
        return None
    theirs, ours = given[key].shape[1], own[key].shape[1]
    if theirs == ours or theirs not in (1, 3):
        return None
    # Either way, a grey image gives the same response as before.
    flat = given[key].flatten(2, -2)  # timm takes 2-D kernels only
    adapted = adapt_input_conv(ours, flat) if theirs == 3 else flat.repeat(1, ours, 1, 1) / ours
    given[key] = adapted.unflatten(2, given[key].shape[2:-1])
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
