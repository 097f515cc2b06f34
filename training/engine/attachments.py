"""The callbacks and loggers that a config names."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from lightning import Callback
from lightning.pytorch.loggers import Logger, TensorBoardLogger, WandbLogger

from ...errors import InputError
from ..config.overrides import to_dict
from ..config.schema import TrainConfig
from ..config.user_code import OUTPUT_DIR, TARGET, build, check_target
from .ranks import is_first_rank
from .run_folder import RunFolder
from .run_log import MetricsLog

_LIBRARIES = {"WandbLogger": "wandb", "MLFlowLogger": "mlflow"}


def check_attachments(config: TrainConfig) -> None:
    """Finds the usual mistakes before the run has a folder, which is too soon to build anything."""
    if config.logger.tensorboard and not (find_spec("tensorboard") or find_spec("tensorboardX")):
        raise InputError("logger=tensorboard needs TensorBoard: pip install tensorboard")
    ours = RunFolder(Path(config.output_dir or OUTPUT_DIR)).last_checkpoint.parent.absolute()
    for key, entry in (_entries("callbacks", config.callbacks) | _entries("logger", config.logger.extra)).items():
        check_target(key, entry)
        if (library := _LIBRARIES.get(entry[TARGET].rpartition(".")[2])) and not find_spec(library):
            raise InputError(f"{key} needs {library}: pip install {library}")
        takes_our_names = entry.get("save_last") or entry.get("filename") in ("best", "last")
        if takes_our_names and Path(str(entry.get("dirpath"))).absolute() == ours:
            raise InputError(f"{key} would replace the run's own best.ckpt or last.ckpt; give it another dirpath")


def build_callbacks(config: TrainConfig, lower_is_better: Collection[str]) -> list[Callback]:
    """`mode: auto` beside a `monitor` becomes the direction in which that score improves."""
    entries = _entries("callbacks", config.callbacks)
    for key, entry in entries.items():
        if entry.get("mode") == "auto" and entry.get("monitor"):
            score = str(entry["monitor"]).rpartition("/")[2]
            entries[key] = entry | {"mode": "min" if score in lower_is_better or score.endswith("loss") else "max"}
    return _build_all(entries, Callback, config)


@contextmanager
def open_loggers(config: TrainConfig, folder: RunFolder) -> Iterator[list[Logger]]:
    """The CSV file comes first, and is always written."""
    loggers: list[Logger] = [MetricsLog(folder.path, name=folder.logs.name)]
    if config.logger.tensorboard:
        loggers.append(TensorBoardLogger(folder.path, name="tensorboard", version="", default_hp_metric=False))
    named = _build_all(_entries("logger", config.logger.extra), Logger, config)
    settings = to_dict(config)
    del settings["logger"]  # it may hold a service's key
    for each in named:
        each.log_hyperparams(settings)
    status = 1
    try:
        yield loggers + named
        status = 0
    finally:
        for each in named:
            if isinstance(each, WandbLogger) and is_first_rank():
                each.experiment.finish(status)  # Lightning leaves it open, and a sweep's next job would join it


def _entries(group: str, entries: dict[str, Any] | None) -> dict[str, Any]:
    """An entry that is set to null is switched off."""
    return {f"{group}.{name}": entry for name, entry in (entries or {}).items() if entry is not None}


def _build_all(entries: dict[str, Any], kind: type, config: TrainConfig) -> list[Any]:
    built = {key: build(key, entry, config.output_dir) for key, entry in entries.items()}
    for key, each in built.items():
        if not isinstance(each, kind):
            raise InputError(f"{key}: {entries[key][TARGET]} is no {kind.__name__} of lightning.pytorch")
    return list(built.values())
