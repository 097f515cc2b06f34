"""Builds Lightning's Trainer from the `trainer` config group."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from ...errors import InputError, UnavailableError
from ..config.schema import TrainerConfig
from .ranks import cluster_environment, uses_cuda

_LOST_WORKER = re.compile(
    r"killed by signal: (Killed|Bus error)|\) exited unexpectedly$|allocate shared memory|write to file </torch_"
)


def build_trainer(config: TrainerConfig, plugins: Sequence[Any] = (), **options: Any) -> Trainer:
    precision: Any = config.precision
    if precision == "auto":
        has_bf16 = uses_cuda(config) and torch.cuda.is_bf16_supported(including_emulation=False)
        precision = "bf16-mixed" if has_bf16 else "32-true"
    try:
        return Trainer(
            accelerator=config.accelerator,
            devices=config.devices,
            num_nodes=config.num_nodes,
            strategy="ddp" if config.ranks > 1 else "auto",
            precision=precision,
            plugins=[cluster_environment(), *plugins],
            enable_progress_bar=config.enable_progress_bar,
            enable_model_summary=False,
            num_sanity_val_steps=0,
            use_distributed_sampler=False,  # it pads with repeats, which validation would count
            inference_mode=False,
            **options,
        )
    except (MisconfigurationException, ValueError, ImportError) as error:
        raise InputError(
            f"cannot use trainer.accelerator={config.accelerator} with trainer.precision={config.precision} "
            f"and trainer.devices={config.devices}: {error}"
        ) from error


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
