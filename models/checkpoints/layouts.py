"""Finds a model's weights in a file: under which entry they lie, and under which prefix."""

import logging
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from ...errors import InputError

# In the order of preference. Any other entry is taken only if it holds more tensors than the file has beside it.
_ENTRIES = ("state_dict_ema", "state_dict", "model", "model_state", "model_state_dict", "module", "model_ema")
_WRAPPER_PREFIXES = ("module.", "_orig_mod.")
_AVERAGE_COUNTERS = ("n_averaged", "steps")  # beside `module.` in PyTorch's and MMEngine's averaged models


class Note(NamedTuple):
    """A choice that was made for the user, which is logged once the weights have loaded."""

    level: int
    text: str


def choose_entry(content: Mapping[Any, Any], entry: str | None = None) -> tuple[dict[str, Tensor], list[Note]]:
    """The weights among all that a file holds, without the prefixes of DistributedDataParallel and torch.compile."""
    held = {key: tensors for key, value in content.items() if (tensors := _tensors_in(value))}
    if entry is not None:
        if entry not in held:
            raise InputError(f"its entry {entry!r} holds no weights; {_listed(held) or 'none'} would")
        return held[entry], []
    bare = _tensors_in(content)
    entry = next((key for key in _ENTRIES if key in held), None)
    if entry is None and held:
        entry = max(held, key=lambda key: len(held[key]))
        if len(held[entry]) <= len(bare):
            entry = None
    if entry is None:
        return bare, []
    others = [key for key in held if key != entry and (key in _ENTRIES or len(held[key]) * 2 > len(held[entry]))]
    if not others:
        return held[entry], [Note(logging.INFO, f"took the weights under {entry!r}")] * _is_average(entry)
    advice = f"models.read_checkpoint(FILE, entry={others[0]!r}) takes those"
    level = logging.INFO if entry == _ENTRIES[0] else logging.WARNING  # timm's own loader prefers that one too
    return held[entry], [Note(level, f"took the weights under {entry!r}, not those under {_listed(others)}; {advice}")]


def without_prefix(
    state_dict: Mapping[str, Tensor], first_layers: Iterable[str]
) -> tuple[dict[str, Tensor], list[Note]]:
    """The part of a larger module that is the model. The names of its first layers show where that lies."""
    if is_openmmlab_replknet(state_dict):
        return {_from_openmmlab(key): value for key, value in state_dict.items()}, []
    prefixes = _prefixes(state_dict, [f"{layer}.weight" for layer in first_layers])
    prefix, *others = sorted(prefixes, key=_is_average)
    if not prefix:
        return dict(state_dict), []
    if any(not _is_average(other) for other in others):
        raise InputError(
            f"it holds several networks, under {_listed(prefixes)}; save the wanted one's state_dict alone"
        )
    inside = {
        _unwrapped(key.removeprefix(prefix)): value for key, value in state_dict.items() if key.startswith(prefix)
    }
    if outside := sorted({key.partition(".")[0] for key in state_dict if not key.startswith(prefix)}):
        return inside, [Note(logging.WARNING, f"took the weights under {prefix!r}, and left out {_listed(outside)}")]
    return inside, []


def is_openmmlab_replknet(state_dict: Mapping[str, Tensor]) -> bool:
    """There, the last stage holds the classifier's norm. A segmentation backbone has a norm in each stage, or none."""
    has_norm = [f"backbone.stages.{index}.norm.running_var" in state_dict for index in (0, 3)]
    return has_norm == [False, True] and "backbone.stem.0.conv.weight" in state_dict


def _from_openmmlab(key: str) -> str:
    for theirs, ours in (("backbone.stages.3.norm.", "norm."), ("head.fc.", "head."), ("backbone.", "")):
        if key.startswith(theirs):
            return ours + key.removeprefix(theirs)
    return key


def _prefixes(state_dict: Mapping[str, Tensor], first_keys: list[str]) -> list[str]:
    if any(key in state_dict for key in first_keys):
        return [""]
    found = {key.removesuffix(first) for first in first_keys for key in state_dict if key.endswith(f".{first}")}
    # A ResNet's blocks have a `conv1` too.
    outermost = [prefix for prefix in sorted(found) if not prefix.startswith(tuple(found - {prefix}))]
    common = os.path.commonprefix(list(state_dict))  # noqa: RUF071
    return outermost or [common[: common.rfind(".") + 1]]


def _tensors_in(value: Any) -> dict[str, Tensor]:
    items = list(value.items()) if isinstance(value, Mapping) else []
    if any(str(key).startswith("module.") for key, _ in items):
        items = [(key, each) for key, each in items if key not in _AVERAGE_COUNTERS]
    return {_unwrapped(str(key)): tensor for key, tensor in items if isinstance(tensor, Tensor)}


def _unwrapped(key: str) -> str:
    """Undo DistributedDataParallel and torch.compile, in any order. Parts of a model may be compiled singly."""
    while key.startswith(_WRAPPER_PREFIXES):
        key = key.partition(".")[2]
    return key.replace("._orig_mod.", ".")


def _is_average(name: Any) -> bool:
    return "ema" in re.split(r"[._]", str(name).lower())


def _listed(names: Iterable[Any]) -> str:
    names = list(names)
    return ", ".join(map(repr, names[:4])) + ", ..." * (len(names) > 4)
