"""Turns `key=value` arguments into a checked config, through Hydra."""

import difflib
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields
from functools import reduce
from typing import Any, TypeVar, cast

import hydra
import yaml
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ...errors import InputError
from ..tasks.registry import TASKS, find_data_config
from .schema import JobConfig

Config = TypeVar("Config", bound=JobConfig)

_GROUPS = ("augmentation", "data", "experiment", "logger", "model", "optimizer", "trainer")


def is_path_key(key: str) -> bool:
    """These bypass Hydra, whose grammar rejects or rewrites spaces, accents, brackets, commas, `=` and `${`."""
    of_data = {f"data.{leaf}" for task in TASKS.values() for leaf in task.data_config.path_keys}
    return key.lstrip("+") in {"output_dir", "checkpoint", "model.checkpoint", *of_data}


def split_overrides(arguments: Sequence[str]) -> dict[str, str]:
    """Map each key to its value as typed. The last one given wins."""
    overrides = {}
    for argument in arguments:
        key, separator, value = argument.partition("=")
        if not key or not separator:
            raise InputError(f"arguments have the form key=value, got {argument!r}")
        if key.lstrip("+").startswith(("hydra.", "hydra/")):  # Hydra would accept it, to no effect
            raise InputError(f"{key} has no effect, since Hydra only composes the config; output_dir names the folder")
        overrides[key] = value
    return overrides


def compose(
    name: str, schema: type[Config], overrides: Mapping[str, str], data_defaults: Mapping[str, Any] | None = None
) -> Config:
    """Compose `configs/<name>.yaml` with the overrides. Paths come back absolute.

    `data_defaults` take the place of the data file's values, for the keys that the overrides leave alone.
    """
    paths = {key.lstrip("+"): parse_path(key, value) for key, value in overrides.items() if is_path_key(key)}
    overrides = _resolve_data_alias(name, overrides)
    # Paths go in as null, so that Hydra still checks that their keys exist.
    arguments = [f"{key}={value}" for key, value in overrides.items() if not is_path_key(key)]
    arguments += [f"{key}=null" for key in paths]
    given = {key.lstrip("+") for key in overrides}
    defaults = {f"data.{leaf}": value for leaf, value in (data_defaults or {}).items() if f"data.{leaf}" not in given}
    with hydra.initialize_config_module("widekernel.configs", version_base="1.3"):
        try:
            composed = _compose(name, arguments)
            structure = OmegaConf.structured(schema)
            structure.data = OmegaConf.structured(_data_schema(composed, given))
            config = cast(Config, OmegaConf.to_object(OmegaConf.merge(structure, composed)))
        except (HydraException, OmegaConfBaseException) as error:
            raise InputError(_explain(error, name, arguments)) from error
    for key, value in (defaults | paths).items():
        *groups, leaf = key.split(".")
        if hasattr(group := reduce(getattr, groups, config), leaf):
            setattr(group, leaf, value)
    return config


def _compose(name: str, arguments: list[str]) -> DictConfig:
    try:
        return hydra.compose(name, arguments)
    except ValueError as error:  # Hydra's error for a group's option that is no name, as in data=null
        if isinstance(error, OmegaConfBaseException):
            raise
        groups = [argument for argument in arguments if argument.partition("=")[0].lstrip("+") in _GROUPS]
        raise InputError(f"cannot use {' '.join(groups or arguments)}: {error}") from error


def _resolve_data_alias(name: str, overrides: Mapping[str, str]) -> Mapping[str, str]:
    """Lets `data=folder` mean a folder of videos to a video model."""
    data = overrides.get("data", "")
    if not any(data in task.data_config.aliases for task in TASKS.values()):
        return overrides
    deciding = [f"{key}={overrides[key]}" for key in ("model", "experiment", "task") if key in overrides]
    with hydra.initialize_config_module("widekernel.configs", version_base="1.3"):
        try:
            task = _compose(name, deciding).task
        except HydraException:  # `compose` gets the same error, and explains it
            return overrides
    return {**overrides, "data": find_data_config(task).aliases.get(data, data)}


def _data_schema(composed: DictConfig, given: set[str]) -> type:
    schema = find_data_config(composed.task)
    known = {field.name for field in fields(schema)}
    if foreign := [key for key in composed.data if key not in known and f"data.{key}" not in given]:
        raise InputError(f"data={composed.data.name} is not for the task {composed.task}, which has no {foreign[0]}")
    return schema


def to_yaml(config: JobConfig) -> str:
    return yaml.safe_dump(asdict(config), sort_keys=False, allow_unicode=True)


def describe_settings(name: str, schema: type[JobConfig], overrides: Mapping[str, str] | None = None) -> str:
    config = compose(name, schema, overrides or {})
    return f"Keys and their defaults (nested ones as in data.batch_size=32):\n\n{to_yaml(config)}"


def parse_path(key: str, value: str) -> str | None:
    if value == "null":
        return None
    if len(value) > 1 and value[0] == value[-1] and value[0] in "'\"":  # quoted as Hydra would need
        value = value[1:-1]
    if not value:
        raise InputError(f"{key} is empty; give a path")
    return os.path.abspath(os.path.expanduser(value))


def _explain(error: Exception, name: str, arguments: Sequence[str]) -> str:
    """One line that names the key. Hydra's own advice for a misspelt key is to append it with `+`."""
    if isinstance(error, MissingConfigException) and error.options:
        group, _, option = str(error.missing_cfg_file).rpartition("/")
        return f"unknown {group} {option!r}; choose from {', '.join(error.options)}"
    groups = _GROUPS if name == "train" else ("data",)
    try:
        chosen = _compose(name, [argument for argument in arguments if argument.partition("=")[0] in groups])
    except HydraException:
        chosen = hydra.compose(name)
    defaults = cast(dict, OmegaConf.to_container(chosen))
    known = [*groups, *defaults, *flatten(defaults)]
    for key, _, _ in (argument.partition("=") for argument in arguments):
        if key.startswith("model.arguments.") and key not in known:
            return f"{key} is not in the config; add it with +{key}=..."
        if (key := key.lstrip("+")) not in known and not key.startswith("model.arguments"):
            close = difflib.get_close_matches(key, known, n=1)
            return f"unknown key {key!r}" + (f"; did you mean {close[0]}?" if close else "")
    culprit = getattr(error, "full_key", None) or getattr(error, "override", None)
    reason = str(error).partition("\n")[0]
    if reason.startswith(("Ambiguous value", "Sweep parameters")):
        reason += "; to sweep over several values, add --multirun"
    return f"{culprit}: {reason}" if culprit else reason


def flatten(tree: Mapping[str, Any]) -> dict[str, Any]:
    """A nested config under dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, Mapping):
            flat |= {f"{key}.{inner}": leaf for inner, leaf in flatten(value).items()}
        else:
            flat[key] = value
    return flat
