"""Turns `key=value` arguments into a checked config, through Hydra."""

import difflib
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import reduce
from typing import Any, TypeVar, cast

import hydra
import yaml
from hydra.errors import HydraException, MissingConfigException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from .config import JobConfig

Config = TypeVar("Config", bound=JobConfig)

# These bypass Hydra, whose grammar rejects or rewrites spaces, accents, brackets, commas, `=` and `${`.
PATH_KEYS = ("output_dir", "checkpoint", "model.checkpoint", "data.root")


def split_overrides(arguments: Sequence[str]) -> dict[str, str]:
    """Map each key to its value as typed. The last one given wins."""
    overrides = {}
    for argument in arguments:
        key, separator, value = argument.partition("=")
        if not key or not separator:
            raise ValueError(f"arguments have the form key=value, got {argument!r}")
        if key.lstrip("+").startswith(("hydra.", "hydra/")):  # Hydra would accept it, to no effect
            raise ValueError(f"{key} has no effect, since Hydra only composes the config; output_dir names the folder")
        overrides[key] = value
    return overrides


def compose(name: str, schema: type[Config], overrides: Mapping[str, str]) -> Config:
    """Compose `configs/<name>.yaml` with the overrides. Paths come back absolute."""
    paths = {key.lstrip("+"): value for key, value in overrides.items() if key.lstrip("+") in PATH_KEYS}
    # Paths go in as null, so that Hydra still checks that their keys exist.
    arguments = [f"{key}={value}" for key, value in overrides.items() if key.lstrip("+") not in PATH_KEYS]
    arguments += [f"{key}=null" for key in paths]
    with hydra.initialize_config_module("widekernel.configs", version_base="1.3"):
        try:
            composed = OmegaConf.merge(OmegaConf.structured(schema), hydra.compose(name, arguments))
            config = cast(Config, OmegaConf.to_object(composed))
        except (HydraException, OmegaConfBaseException) as error:
            raise ValueError(_explain(error, name, arguments)) from error
    for key, value in paths.items():
        *groups, leaf = key.split(".")
        setattr(reduce(getattr, groups, config), leaf, _parse_path(key, value))
    return config


def to_yaml(config: JobConfig) -> str:
    return yaml.safe_dump(asdict(config), sort_keys=False, allow_unicode=True)


def describe_settings(name: str, schema: type[JobConfig]) -> str:
    return f"Keys and their defaults (nested ones as in data.batch_size=32):\n\n{to_yaml(compose(name, schema, {}))}"


def _parse_path(key: str, value: str) -> str | None:
    if value == "null":
        return None
    if len(value) > 1 and value[0] == value[-1] and value[0] in "'\"":  # quoted for Hydra, out of habit
        value = value[1:-1]
    if not value:
        raise ValueError(f"{key} is empty; give a path")
    return os.path.abspath(os.path.expanduser(value))


def _explain(error: Exception, name: str, arguments: Sequence[str]) -> str:
    """One line that names the key. Hydra's own advice for a misspelt key is to append it with `+`."""
    if isinstance(error, MissingConfigException) and error.options:
        group, _, option = str(error.missing_cfg_file).rpartition("/")
        return f"unknown {group} {option!r}; choose from {', '.join(error.options)}"
    defaults = cast(dict, OmegaConf.to_container(hydra.compose(name)))
    known = [*defaults, *flatten(defaults)]
    for key, _, _ in (argument.partition("=") for argument in arguments):
        if key.startswith("model.arguments.") and "model" in known:
            return f"{key} is not in the config; add it with +{key}=..."
        if (key := key.lstrip("+")) not in known and not ("model" in known and key.startswith("model.arguments")):
            close = difflib.get_close_matches(key, known, n=1)
            return f"unknown key {key!r}" + (f"; did you mean {close[0]}?" if close else "")
    culprit = getattr(error, "full_key", None) or getattr(error, "override", None)
    reason = str(error).partition("\n")[0]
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
