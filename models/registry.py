"""Registers our models with timm, and remembers them: there, any file imported later can take a name over."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any, TypeVar

import timm
from timm.models import PretrainedCfg, get_arch_name, get_arch_pretrained_cfgs, get_pretrained_cfg
from torch import nn

from ..errors import UnavailableError

EntryPoint = TypeVar("EntryPoint", bound=Callable[..., nn.Module])

_ENTRY_POINTS: dict[str, Callable[..., nn.Module]] = {}
_RECORDS: dict[str, Any] = {}  # by name, with and without a tag


def register_model(entry_point: EntryPoint) -> EntryPoint:
    name = timm.models.register_model(entry_point).__name__
    _ENTRY_POINTS[name] = entry_point
    _RECORDS.update(get_arch_pretrained_cfgs(name) | {name: get_pretrained_cfg(name)})
    return entry_point


def is_ours(name: str) -> bool:
    return get_arch_name(name) in _ENTRY_POINTS


def own_record(name: str) -> PretrainedCfg:
    if name not in _RECORDS:
        architecture, _, tag = name.partition(".")
        raise UnavailableError(f"Invalid pretrained tag ({tag}) for {architecture}.")  # as timm says it
    return deepcopy(_RECORDS[name])


def build_registered(name: str, **kwargs: Any) -> nn.Module:
    """`timm.create_model`, but a name of ours always gives our model."""
    entry_point = _ENTRY_POINTS.get(get_arch_name(name))
    if entry_point is None or timm.model_entrypoint(name) is entry_point:
        return timm.create_model(name, **kwargs)
    return entry_point(**{"pretrained_cfg": own_record(name)} | kwargs)
