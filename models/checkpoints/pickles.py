"""Reads what `torch.save` wrote, with PyTorch's restricted loader and a stand-in for whatever that does not know.

Training scripts leave their settings, NumPy scalars and the like beside the weights. None of it is needed.
"""

import pickle
import zipfile
from _compat_pickle import IMPORT_MAPPING, NAME_MAPPING
from collections import OrderedDict
from pathlib import Path
from typing import IO, Any

import torch

_PICKLES_IN_OLD_FORMAT = 4  # a magic number, a version, facts about the system, and the content


def load_pickled(path: Path) -> Any:
    """No code that the file names runs, and no module that it names is imported."""
    with torch.serialization.safe_globals(_stand_ins(path)):
        return torch.load(path, map_location="cpu", weights_only=True)


class _Ignored(list):
    """For any class or function. A list, since PyTorch lets nothing else be appended to."""

    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


class _NoAttributes(dict):
    def update(self, *args: Any) -> None:  # type: ignore[override]
        pass


class _AsDict:
    """For a subclass of `dict`. PyTorch sets items only in its own few classes, and the weights may be among them."""

    def __new__(cls, *args: Any) -> Any:
        items: OrderedDict = OrderedDict()
        items.__dict__ = _NoAttributes()
        return items


class _AsList:
    """For a `deque` or a subclass of `list` without attributes, which every release of PyTorch can then fill."""

    def __new__(cls, *args: Any) -> Any:
        return []


def _stand_ins(path: Path) -> list[Any]:
    """One for each name in the file. PyTorch looks among them only after its own names."""
    uses: dict[str, set[str]] = {}
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            record = next(each for each in archive.infolist() if each.filename.endswith("/data.pkl"))
            del record.CRC  # the caller checks it, if the file has any
            with archive.open(record) as file:
                _Rehearsal(file, uses).load()
    else:
        with path.open("rb") as file:
            for _ in range(_PICKLES_IN_OLD_FORMAT):
                _Rehearsal(file, uses).load()
    allowed = {_name_of(each) for each in torch.serialization.get_safe_globals()}  # such as a tensor subclass
    return [
        (_AsDict if "items" in used else _AsList if used == {"entries"} else _Ignored, name)
        for name, used in uses.items()
        if name not in allowed or "items" in used
    ]


def _name_of(allowed: Any) -> str:
    return allowed[1] if isinstance(allowed, tuple) else f"{allowed.__module__}.{allowed.__qualname__}"


class _Rehearsal(pickle.Unpickler):
    """Notes how a pickle fills the objects of each name. Every name gives an empty class, so it can do nothing else."""

    def __init__(self, file: IO[bytes], uses: dict[str, set[str]]) -> None:
        super().__init__(file, encoding="bytes")
        self._uses = uses

    def persistent_load(self, identifier: Any) -> None:
        return None

    def find_class(self, module: str, name: str) -> type:
        # The protocol that PyTorch writes has Python 2's names.
        present = NAME_MAPPING.get((module, name), (IMPORT_MAPPING.get(module, module), name))
        used = self._uses.setdefault(f"{module}.{name}", set())
        self._uses[".".join(present)] = used

        class Empty:
            def __init__(self, *args: Any) -> None:
                pass

            def __setitem__(self, key: Any, value: Any) -> None:
                used.add("items")

            def append(self, value: Any) -> None:
                used.add("entries")

            def __setstate__(self, state: Any) -> None:
                used.add("state")

        return Empty
