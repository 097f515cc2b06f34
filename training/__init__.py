"""Training and evaluation: Hydra configs drive Lightning."""

from importlib import import_module
from typing import Any

from .. import moves

# What a task of your own needs. Imported on first use, so that `--help` loads no PyTorch.
_MODULES = {
    "Classification": ".tasks.classification",
    "MultiLabel": ".tasks.multi_label",
    "Setup": ".tasks.task",
    "Task": ".tasks.task",
    "UnreadableSample": ".engine.loaders",
}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return getattr(import_module(_MODULES[name], __name__), name)
    return moves.attributes_of(__name__)(name)
