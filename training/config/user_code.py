"""Imports and builds what a command names. Nothing that a checkpoint says may be passed to these functions."""

import importlib
import inspect
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from ...errors import InputError, UnavailableError

TARGET = "_target_"
OUTPUT_DIR = "${output_dir}"  # stays in a config's text until the run has a folder


def import_modules(names: Iterable[str]) -> None:
    """Each is a module's name, also looked for in the working folder, or the path of a `.py` file."""
    for name in names:
        file = Path(os.path.expanduser(name)).absolute() if name.endswith(".py") else None
        if file and not file.is_file():
            raise FileNotFoundError(f"cannot import {name}: there is no such file")
        module = file.stem if file else name
        if not all(part.isidentifier() for part in module.split(".")):
            raise InputError(f"cannot import {name!r}: give a module's name, such as mine, or a file, such as mine.py")
        _search_first(str(file.parent) if file else os.getcwd())
        try:
            imported = importlib.import_module(module)
        except ModuleNotFoundError as error:
            raise UnavailableError(f"cannot import {name}: {error}") from error
        if file and not (imported.__file__ and file.samefile(imported.__file__)):
            raise InputError(f"cannot import {name}: another module is called {module}; rename the file")
        if imported.__spec__ and imported.__spec__.origin is None:
            raise InputError(f"cannot import {name}: it is a folder with no __init__.py; name a module in it")


def locate(key: str, path: Any) -> Callable[..., Any]:
    """The class or function at a dotted path, which the setting `key` gives."""
    from hydra.utils import get_object

    _search_first(os.getcwd())
    try:
        found = get_object(path)
    except (ImportError, ValueError, AttributeError) as error:
        if error.__cause__ and not isinstance(error.__cause__, ImportError | AttributeError):
            raise error.__cause__ from None  # from the module's own code
        raise InputError(f"{key}: cannot find {path!r}: {error.__cause__ or error}") from error
    if not callable(found):
        raise InputError(f"{key}: {path} is no class or function")
    return found


def check_target(key: str, entry: Any) -> None:
    """Whether `build` can find the entry's target and call it with these arguments."""
    if not isinstance(entry, Mapping) or not entry.get(TARGET):
        raise InputError(f"{key} needs a {TARGET}, such as {key}.{TARGET}=mine.MyClass")
    target = locate(f"{key}.{TARGET}", entry[TARGET])
    arguments = {name: value for name, value in entry.items() if not (name.startswith("_") and name.endswith("_"))}
    try:
        inspect.signature(target).bind(*entry.get("_args_", ()), **arguments)
    except TypeError as error:
        raise InputError(f"{key}: {entry[TARGET]} cannot be built: {error}") from error
    except ValueError:  # it has no signature
        pass


def build(key: str, value: Any, output_dir: str | None = None) -> Any:
    """`value`, with an object in place of each mapping in it that has a `_target_`."""
    from hydra.errors import InstantiationException
    from hydra.utils import instantiate

    def placed(text: str) -> str | Path:
        text = text.replace(OUTPUT_DIR, output_dir) if output_dir else text
        return Path(text) if "${" in text else text  # Hydra would resolve a string once more

    _search_first(os.getcwd())
    try:
        return instantiate({"value": map_strings(placed, value)}, _convert_="all")["value"]
    except InstantiationException as error:
        cause = error.__cause__ or error
        reason = " ".join(str(cause).split())
        if isinstance(cause, ImportError):
            raise UnavailableError(f"cannot build {key}: {reason}") from error
        raise InputError(f"cannot build {key}: {type(cause).__name__}: {reason}") from error


def map_strings(function: Callable[[str], Any], tree: Any) -> Any:
    if isinstance(tree, Mapping):
        return {key: map_strings(function, value) for key, value in tree.items()}
    if isinstance(tree, list):
        return [map_strings(function, value) for value in tree]
    return function(tree) if isinstance(tree, str) else tree


def _search_first(folder: str) -> None:
    """As `python -m` does. An installed command has only its own folder on the path."""
    if folder not in sys.path:
        sys.path.insert(0, folder)
    importlib.invalidate_caches()
