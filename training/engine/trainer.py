"""Builds Lightning's Trainer from the `trainer` config group."""

import inspect
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields, replace
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, SingleDeviceStrategy
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from ...errors import InputError, UnavailableError
from ...ops.runtime.gpu import default_dtype
from ..config.overrides import unknown_key
from ..config.schema import TrainerConfig
from ..config.user_code import build
from .ranks import cluster_environment, uses_cuda

_LOST_WORKER = re.compile(
    r"killed by signal: (Killed|Bus error)|\) exited unexpectedly$|allocate shared memory|write to file </torch_"
)
_PRECISIONS = {torch.bfloat16: "bf16-mixed", torch.float16: "16-mixed", torch.float32: "32-true"}
_REFUSED = {
    "callbacks": "name them in the callbacks group, as in callbacks=early_stopping",
    "logger": "name it in the logger group, as in logger=wandb",
    "barebones": "a run needs its checkpoints and its log",
    "reload_dataloaders_every_n_epochs": "each epoch draws its own batches",
}
_OF_ANY_PASS = ("strategy", "plugins", "benchmark", "inference_mode")


def check_trainer_keys(config: TrainerConfig) -> None:
    known = [*inspect.signature(Trainer).parameters, *(field.name for field in fields(config))]
    for key in config.extra:
        if key in _REFUSED:
            raise InputError(f"trainer.{key} cannot be set: {_REFUSED[key]}")
        if key not in inspect.signature(Trainer).parameters:
            raise InputError(unknown_key(f"trainer.{key}", [f"trainer.{name}" for name in known]))


def for_scoring(config: TrainerConfig) -> TrainerConfig:
    """Without the arguments that are about the training itself."""
    return replace(config, extra={key: value for key, value in config.extra.items() if key in _OF_ANY_PASS})


def build_trainer(
    config: TrainerConfig, plugins: Sequence[Any] = (), output_dir: str | None = None, **options: Any
) -> Trainer:
    precision: Any = config.precision
    if precision == "auto":
        precision = _PRECISIONS[default_dtype(torch.device("cuda" if uses_cuda(config) else "cpu"))]
    given = {key: build(f"trainer.{key}", value, output_dir) for key, value in _for_lightning(config).items()}
    own_plugins = given.pop("plugins", [])
    settings = {
        "accelerator": config.accelerator,
        "devices": config.devices,
        "num_nodes": config.num_nodes,
        "strategy": "ddp" if config.ranks > 1 else "auto",
        "precision": precision,
        "plugins": [
            cluster_environment(),
            *plugins,
            *(own_plugins if isinstance(own_plugins, list) else [own_plugins]),
        ],
        "enable_progress_bar": config.enable_progress_bar,
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
        "use_distributed_sampler": False,  # it pads with repeats, which validation would count
        "inference_mode": False,
        "default_root_dir": output_dir,
    }
    try:
        trainer = Trainer(**settings | options | given)
    except (MisconfigurationException, ValueError, ImportError, TypeError) as error:
        named = {key: getattr(config, key) for key in ("accelerator", "precision", "devices")} | config.extra
        described = ", ".join(f"trainer.{key}={value}" for key, value in named.items())
        raise InputError(f"cannot use {described}: {' '.join(str(error).split())}") from error
    _check_strategy(trainer, config)
    return trainer


def _for_lightning(config: TrainerConfig) -> dict[str, Any]:
    """`Loaders` and `Progress` count batches from an epoch's start. Lightning would count from where a run resumed."""
    given = {key: value for key, value in config.extra.items() if value is not None}
    for key in (
        "limit_train_batches",
        "overfit_batches",
        *["limit_val_batches"] * bool(given.get("limit_val_batches")),
    ):
        given.pop(key, None)
    if type(interval := given.get("val_check_interval")) is int and interval > 0:
        given["val_check_interval"] = 0.5  # any fraction, which tells callbacks that there are several
    return given


def _check_strategy(trainer: Trainer, config: TrainerConfig) -> None:
    strategy = trainer.strategy
    if isinstance(strategy, SingleDeviceStrategy):
        usable = config.ranks == 1
    else:
        usable = isinstance(strategy, DDPStrategy) and not isinstance(strategy, DeepSpeedStrategy)
        usable &= getattr(strategy, "_start_method", "") == "popen"
    if not usable:
        raise InputError(
            f"cannot use trainer.strategy={config.extra.get('strategy')}: each rank is a process with the whole model; "
            "choose ddp, ddp_find_unused_parameters_true or a DDPStrategy"
        )


@contextmanager
def explaining_misconfiguration() -> Iterator[None]:
    """Lightning finds some mistakes in callbacks and arguments only once the run is going."""
    try:
        yield
    except (MisconfigurationException, RuntimeError) as error:
        if "parameters that were not used in producing the loss" in str(error):
            raise InputError(
                "the loss leaves some parameters unused; add +trainer.strategy=ddp_find_unused_parameters_true"
            ) from error
        if isinstance(error, RuntimeError) and not str(error).startswith("Early stopping conditioned on"):
            raise
        raise InputError(" ".join(str(error).split())) from error


@contextmanager
def determinism(enabled: bool) -> Iterator[None]:
    """Lightning's flag would leave the mode on for the rest of the process."""
    before = torch.get_deterministic_debug_mode()
    if enabled:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.set_deterministic_debug_mode("error")
    try:
        yield
    except RuntimeError as error:
        operation, found, _ = str(error).partition(" does not have a deterministic implementation")
        if not (enabled and found):
            raise
        raise UnavailableError(
            f"cannot use trainer.deterministic=true: PyTorch's {operation} has no such mode"
        ) from error
    finally:
        torch.set_deterministic_debug_mode(before)


@contextmanager
def explaining_lost_workers() -> Iterator[None]:
    """PyTorch raises from its SIGCHLD handler, so anywhere in a run, when the system kills a loader's worker."""
    try:
        yield
    except RuntimeError as error:
        if not _LOST_WORKER.search(str(error)):
            raise
        raise UnavailableError(
            "a loader worker was killed or ran out of memory; "
            "lower data.num_workers or data.batch_size, or enlarge /dev/shm"
        ) from error
