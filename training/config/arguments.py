"""Reads the arguments of `train` and `eval`: Hydra's overrides, and the flags that stand for some."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence

from hydra.core.override_parser.types import Quote, QuotedString

from ...errors import InputError
from ..tasks.registry import TASKS

SEARCH_PATH = "hydra.searchpath"
_FLAGS = {"--config-dir": SEARCH_PATH, "-cd": SEARCH_PATH, "--import": "imports"}
# Hydra would accept the others, to no effect.
_OF_SWEEPS = re.compile(r"hydra[./](launcher|sweeper|callbacks|mode|job\.env_set|job\.env_copy|job\.name)\b")


def is_path_key(key: str) -> bool:
    """These bypass Hydra, whose grammar rejects or rewrites spaces, accents, brackets, commas, `=` and `${`."""
    of_data = {f"data.{leaf}" for task in TASKS.values() for leaf in task.data_config.path_keys}
    return key.lstrip("+") in {"output_dir", "checkpoint", "model.checkpoint", *of_data}


def is_sweep_key(key: str) -> bool:
    return bool(_OF_SWEEPS.match(key.lstrip("+~")))


def split_overrides(arguments: Sequence[str]) -> dict[str, str]:
    """Map each key to its value as typed. The last one given wins. `--config-dir` and `--import` become keys."""
    overrides: dict[str, str] = {}
    listed: dict[str, list[str]] = {}
    remaining = iter(arguments)
    for argument in remaining:
        key, separator, value = argument.partition("=")
        if key in _FLAGS:
            if not (value := value if separator else next(remaining, "")):
                raise InputError(f"{key} needs a value")
            listed.setdefault(_FLAGS[key], []).append(_config_folder(value) if _FLAGS[key] == SEARCH_PATH else value)
        elif key.startswith("-"):
            raise InputError(f"unknown flag {key}; --help lists the flags")
        elif not key or not (separator or key.startswith("~")):
            raise InputError(f"arguments have the form key=value, got {argument!r}")
        elif key.lstrip("+~").startswith(("hydra.", "hydra/")) and key != SEARCH_PATH and not is_sweep_key(key):
            raise InputError(f"{key} has no effect, since the run keeps its own folder and log; output_dir names it")
        else:
            overrides[key] = value
    for key, values in listed.items():
        typed = overrides.get(key, "").strip("[]")
        overrides[key] = f"[{','.join(filter(None, [typed, *map(quoted, values)]))}]"
    return overrides


def join_overrides(overrides: Mapping[str, str]) -> list[str]:
    """As Hydra takes them."""
    return [_for_hydra(key, value) for key, value in overrides.items()]


def only(overrides: Mapping[str, str], keys: Iterable[str]) -> dict[str, str]:
    """These keys, and where their files are."""
    return {key: value for key, value in overrides.items() if key.lstrip("+") in (*keys, SEARCH_PATH)}


def parse_path(key: str, value: str) -> str | None:
    if value == "null":
        return None
    if len(value) > 1 and value[0] == value[-1] and value[0] in "'\"":  # quoted as Hydra would need
        value = value[1:-1]
    if not value:
        raise InputError(f"{key} is empty; give a path")
    return os.path.abspath(os.path.expanduser(value))


def escaped(text: str) -> str:
    """So that OmegaConf finds no interpolation in it."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def _for_hydra(key: str, value: str) -> str:
    if is_path_key(key):  # so that Hydra still checks that the key exists
        return f"{key.lstrip('+')}=null"
    if key.startswith("+trainer."):  # users need not know which of the Trainer's arguments our file lists
        return f"+{key}={value}"
    return key if key[0] == "~" and not value else f"{key}={value}"


def _config_folder(name: str) -> str:
    if not os.path.isdir(folder := os.path.abspath(os.path.expanduser(name))):
        raise FileNotFoundError(f"--config-dir {name} is not a folder")
    if "${" in folder:
        raise InputError(f"Hydra cannot read --config-dir {folder}, whose path holds ${{")
    return f"file://{folder}"
