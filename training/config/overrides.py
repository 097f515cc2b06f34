"""Turns `key=value` arguments into a checked config, through Hydra."""

import difflib
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, TypeVar, cast, get_type_hints

import hydra
import yaml
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf, open_dict, read_write
from omegaconf.errors import ConfigKeyError, MissingMandatoryValue, OmegaConfBaseException

from ... import configs
from ...errors import InputError
from ..tasks.registry import TASKS, find_data_config, load_task
from .arguments import SEARCH_PATH, escaped, is_path_key, join_overrides, only, parse_path, split_overrides
from .schema import EXTRA, JobConfig
from .user_code import OUTPUT_DIR, import_modules, map_strings

__all__ = ["compose", "describe_settings", "flatten", "is_path_key", "parse_path", "split_overrides", "to_yaml"]

Config = TypeVar("Config", bound=JobConfig)

_OURS = Path(configs.__file__).parent
_GROUPS = ("augmentation", "callbacks", "data", "experiment", "logger", "model", "optimizer", "trainer")
_OPEN_SECTIONS = ("logger", "optimizer", "trainer")  # their schemas keep the keys that they do not know in `extra`
# Under these, any key may be added with `+`.
_OPEN_KEYS = (*_OPEN_SECTIONS, "callbacks", "model.arguments", "data.train", "data.val")


def compose(
    name: str, schema: type[Config], overrides: Mapping[str, str], data_defaults: Mapping[str, Any] | None = None
) -> Config:
    """Compose `configs/<name>.yaml` with the overrides. Paths come back absolute.

    `data_defaults` take the place of the data file's values, for the keys that the overrides leave alone.
    """
    given = {key.lstrip("+") for key in overrides}
    with _explained(name, overrides):
        settings = _resolve(compose_with_hydra(name, overrides), overrides)
        settings["imports"] = [imports] if isinstance(imports := settings.get("imports"), str) else imports or []
        for key, kind in (("task", str), ("model", dict), ("data", dict)):
            if not isinstance(settings.get(key), kind):
                wanted = "be a name" if kind is str else "hold keys; a file chooses a group under `defaults`"
                raise InputError(f"{key} is {settings.get(key)!r}, but must {wanted}")
        if settings["task"] not in TASKS:
            import_modules(settings["imports"])
            settings["task"] = load_task(settings["task"]).name
        data = _data_schema(settings, given)
        inheritable = {field.name for field in fields(data)} - set(data.built_keys)
        for leaf, value in (data_defaults or {}).items():
            if leaf in inheritable and f"data.{leaf}" not in given:
                settings["data"][leaf] = value
        _make_absolute(settings, data.path_keys)
        structure = OmegaConf.structured(schema)
        structure.data = OmegaConf.structured(data)
        _set_extras_aside(settings, schema)
        return cast(Config, OmegaConf.to_object(OmegaConf.merge(structure, map_strings(escaped, settings))))


def compose_with_hydra(name: str, overrides: Mapping[str, str]) -> DictConfig:
    """Unchecked and unresolved, with Hydra's own settings under `hydra`."""
    with _explained(name, overrides):
        composed = _compose(name, resolve_data_alias(name, overrides))
        _check_not_shadowed(composed)
        _prefer_users_files(composed, overrides)
    return composed


@contextmanager
def hydra_on_our_configs() -> Iterator[None]:
    """Also inside another Hydra application, such as a sweep's job."""
    outer = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        with hydra.initialize_config_module(configs.__name__, job_name="train", version_base="1.3"):
            yield
    finally:
        GlobalHydra.instance().hydra = outer


def resolve_data_alias(name: str, overrides: Mapping[str, str]) -> Mapping[str, str]:
    """Lets `data=folder` mean a folder of videos to a video model."""
    data = overrides.get("data", "")
    if not any(data in task.data_config.aliases for task in TASKS.values()):
        return overrides
    try:
        task = _compose(name, only(overrides, ("model", "experiment", "task"))).task
    except HydraException:  # `compose` gets the same error, and explains it
        return overrides
    return {**overrides, "data": find_data_config(task).aliases.get(data, data)} if task in TASKS else overrides


def built_in(group: str) -> list[str]:
    """The options that come with the package."""
    return [file.stem for file in (_OURS / group).glob("*.yaml")]


def to_dict(config: JobConfig) -> dict[str, Any]:
    """The settings under the keys by which they are given."""
    settings = asdict(config)
    for section in (settings, *(settings[name] for name in _OPEN_SECTIONS if name in settings)):
        section |= section.pop(EXTRA)
    return settings


def to_yaml(config: JobConfig) -> str:
    return yaml.safe_dump(to_dict(config), sort_keys=False, allow_unicode=True)


def describe_settings(name: str, schema: type[JobConfig], overrides: Mapping[str, str] | None = None) -> str:
    config = compose(name, schema, overrides or {})
    return f"Keys and their defaults (nested ones as in data.batch_size=32):\n\n{to_yaml(config)}"


def flatten(tree: Mapping[str, Any]) -> dict[str, Any]:
    """A nested config under dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, Mapping):
            flat |= {f"{key}.{inner}": leaf for inner, leaf in flatten(value).items()}
        else:
            flat[key] = value
    return flat


def unknown_key(key: str, known: list[str]) -> str:
    close = difflib.get_close_matches(key, known, n=1)
    return f"unknown key {key!r}" + (f"; did you mean {close[0]}?" if close else "")


def _compose(name: str | None, overrides: Mapping[str, str]) -> DictConfig:
    try:
        with hydra_on_our_configs():
            return hydra.compose(name, join_overrides(overrides), return_hydra_config=True)
    except ValueError as error:  # Hydra's error for a group's option that is no name, as in data=null
        if isinstance(error, OmegaConfBaseException):
            raise
        groups = {key: value for key, value in overrides.items() if key.lstrip("+") in _GROUPS}
        raise InputError(f"cannot use {' '.join(join_overrides(groups or overrides))}: {error}") from error


def _check_not_shadowed(composed: DictConfig) -> None:
    """Hydra takes the first file of a name that it finds, which is ours, and says nothing."""
    folders = [Path(path.removeprefix("file://")) for path in composed.hydra.searchpath if path.startswith("file://")]
    for group, option in composed.hydra.runtime.choices.items():
        ours = _OURS / group / f"{option}.yaml"
        for theirs in (folder / group / ours.name for folder in folders):
            if ours.is_file() and theirs.is_file() and not ours.samefile(theirs):
                raise InputError(f"{theirs} would be ignored, since {group}={option} is built in; rename the file")


def _prefer_users_files(composed: DictConfig, overrides: Mapping[str, str]) -> None:
    """Our model files adjust our own data and trainer files. They must not undo what a user's file says."""
    choices, given = composed.hydra.runtime.choices, {key.lstrip("+") for key in overrides}
    if SEARCH_PATH not in overrides or not (model := _OURS / "model" / f"{choices.get('model')}.yaml").is_file():
        return
    for group, adjusted in yaml.safe_load(model.read_bytes()).items():
        if choices.get(group) and not (_OURS / group / f"{choices[group]}.yaml").is_file():
            alone = _compose(None, only(overrides, ()) | {f"+{group}": choices[group]})
            theirs = cast(dict, OmegaConf.to_container(alone)).get(group, {})
            ours = cast(dict, OmegaConf.to_container(composed[group]))
            for key in adjusted.keys() & theirs.keys():
                if f"{group}.{key}" not in given and ours.get(key) == adjusted[key]:
                    composed[group][key] = theirs[key]


def _resolve(composed: DictConfig, overrides: Mapping[str, str]) -> dict[str, Any]:
    """The job's settings as plain values, with the paths as they were typed."""
    for key, value in overrides.items():
        if is_path_key(key) and (path := parse_path(key, value)):
            OmegaConf.update(composed, key.lstrip("+"), escaped(path))
    has_folder = composed.output_dir is not None
    if not has_folder:
        composed.output_dir = escaped(OUTPUT_DIR)
    outer: Any = HydraConfig.instance().cfg
    try:
        with read_write(composed.hydra):  # what ${hydra:...} reads
            composed.hydra.runtime.output_dir = escaped(composed.output_dir)
            composed.hydra.job.num = OmegaConf.select(outer or OmegaConf.create(), "hydra.job.num", default=0)
        HydraConfig.instance().set_config(composed)
        with open_dict(composed):
            del composed["hydra"]
        settings = cast(dict, OmegaConf.to_container(composed, resolve=True, throw_on_missing=True))
    finally:
        HydraConfig.instance().cfg = outer
    return settings if has_folder else settings | {"output_dir": None}


def _data_schema(settings: dict[str, Any], given: set[str]) -> Any:
    task, data = settings["task"], settings["data"]
    schema = find_data_config(task)
    known = {field.name for field in fields(schema)}
    of_any_task = {field.name for each in TASKS.values() for field in fields(each.data_config)}
    if foreign := [key for key in data if key in of_any_task - known and f"data.{key}" not in given]:
        raise InputError(f"data={data['name']} is not for the task {task}, which has no {foreign[0]}")
    return schema


def _make_absolute(settings: dict[str, Any], of_data: tuple[str, ...]) -> None:
    places = (settings, ("output_dir", "checkpoint")), (settings["model"], ("checkpoint",)), (settings["data"], of_data)
    for section, keys in places:
        for key in keys:
            if section.get(key) is not None:
                section[key] = os.path.abspath(os.path.expanduser(str(section[key])))


def _set_extras_aside(settings: dict[str, Any], schema: type[JobConfig]) -> None:
    """A key at the top is the user's own, for interpolation or for their task, unless it looks misspelt."""
    types = get_type_hints(schema)
    settings[EXTRA] = {key: settings.pop(key) for key in list(settings) if key not in types or key == EXTRA}
    ours = [name for name in (*types, *_GROUPS) if name != EXTRA]
    if "experiment" in settings[EXTRA]:  # where Hydra puts the keys of a file without this header
        raise InputError("an experiment's file must start with the line: # @package _global_")
    for key in settings[EXTRA]:
        if difflib.get_close_matches(str(key), ours, cutoff=0.8):
            raise InputError(unknown_key(key, ours))
    for name in types.keys() & set(_OPEN_SECTIONS):
        section = settings[name] = settings.get(name) or {}
        if not isinstance(section, dict):
            raise InputError(f"{name} must hold keys, got {section!r}; a file chooses a group under `defaults`")
        known = {field.name for field in fields(types[name])} - {EXTRA}
        # logger.tensorboard is a switch, but may also be a logger's entry.
        section[EXTRA] = {
            key: section.pop(key)
            for key, value in list(section.items())
            if key not in known or (name == "logger" and isinstance(value, dict))
        }


@contextmanager
def _explained(name: str, overrides: Mapping[str, str]) -> Iterator[None]:
    try:
        yield
    except yaml.YAMLError as error:
        raise InputError(f"a config file is not valid YAML: {' '.join(str(error).split())}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"a config file in {overrides.get(SEARCH_PATH)} is not UTF-8: {error}") from error
    except (HydraException, OmegaConfBaseException) as error:
        raise InputError(_explain(error, name, overrides)) from error


def _explain(error: Exception, name: str, overrides: Mapping[str, str]) -> str:
    """One line that names the key. Hydra's own advice for a misspelt key is to append it with `+`."""
    if isinstance(error, MissingConfigException) and error.options:
        group, _, option = str(error.missing_cfg_file).rpartition("/")
        plugin = f"; or install Hydra's {option} plugin" if group.startswith("hydra/") else ""
        return f"unknown {group} {option!r}; choose from {', '.join(error.options)}{plugin}"
    culprit = getattr(error, "full_key", None) or getattr(error, "override", None)
    if isinstance(error, MissingMandatoryValue):
        return f"{culprit} has no value"
    refused = re.match(r"Could not override '([^']+)'\.\s+To append to your config", str(error))
    if refused or isinstance(error, ConfigKeyError):
        key, known = refused[1] if refused else str(culprit), _known_keys(name, overrides)
        is_open = refused and key.startswith(tuple(f"{section}." for section in _OPEN_KEYS))
        if is_open and not difflib.get_close_matches(key, known, cutoff=0.9):
            return f"{key} is not in the config; add it with +{key}=..."
        return unknown_key(key, [each for each in known if each != key])
    if isinstance(error, OverrideParseException):  # as for a path under a misspelt key
        key, known = error.override.partition("=")[0], _known_keys(name, overrides)
        if key[0].isalpha() and key not in known and not key.startswith("hydra"):
            return unknown_key(key, known)
    reason = str(error).partition("\n")[0]
    if reason.startswith(("Ambiguous value", "Sweep parameters")):
        reason += "; to sweep over several values, add --multirun"
    elif reason.startswith("Could not append to config"):
        reason += " Leave out the +"
    elif "defaults list" in reason or reason.endswith(":"):  # Hydra's advice, or the cause, is on the next line
        reason = " ".join(str(error).split())
    return f"{culprit}: {reason}" if culprit else reason


def _known_keys(name: str, overrides: Mapping[str, str]) -> list[str]:
    groups = _GROUPS if name == "train" else ("data",)
    chosen = _compose(name, {})
    with suppress(HydraException):
        chosen = _compose(name, only(overrides, groups))
    defaults = cast(dict, OmegaConf.to_container(chosen))
    del defaults["hydra"]
    return [*groups, *defaults, *flatten(defaults)]
