"""Trains a model, then scores its best checkpoint."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from lightning import Callback, Trainer, seed_everything
from lightning.pytorch.loggers import CSVLogger, Logger, TensorBoardLogger
from lightning.pytorch.utilities.exceptions import SIGTERMException

from ..errors import InputError
from ..models import load_model, read_checkpoint
from ..ops import record_backends, use_backend
from .callbacks.averaging import WeightAverage
from .callbacks.checkpointing import AtomicCheckpointIO, KeepBestAndLast
from .callbacks.progress import Progress
from .config.overrides import compose, split_overrides, to_yaml
from .config.schema import TrainConfig
from .engine.loaders import Loaders
from .engine.optimization import check_optimizer, prepare_model
from .engine.ranks import is_first_rank, on_first_rank, run_on_ranks, uses_cuda
from .engine.resuming import KeepPosition, check_same_classes, checkpoint_to_resume
from .engine.run_folder import RunFolder
from .engine.run_log import run_log
from .engine.speed import graph_obstacle
from .engine.trainer import build_trainer, determinism, explaining_lost_workers
from .evaluate import report, score
from .tasks.registry import find_task
from .tasks.task import Task

logger = logging.getLogger(__name__)


def train(arguments: Sequence[str]) -> dict[str, Any]:
    """Run `train.py` with these `key=value` arguments and return its metrics."""
    return run_training(configure_training(split_overrides(arguments)))


def configure_training(overrides: dict[str, str]) -> TrainConfig:
    config = compose("train", TrainConfig, overrides)
    check_optimizer(config.optimizer.name)
    family = overrides.get("model", "timm")
    named = any(key.lstrip("+") == "model.name" for key in overrides)
    if family != "timm" and not named and not config.model.name.startswith(f"{family}_"):
        raise InputError(
            f"model={family} has no effect, since experiment={overrides.get('experiment')} names the model "
            f"{config.model.name}; choose another with model.name=NAME"
        )
    if config.logger.tensorboard and not (find_spec("tensorboard") or find_spec("tensorboardX")):
        raise InputError("logger=tensorboard needs TensorBoard: pip install tensorboard")
    return config


def run_training(config: TrainConfig) -> dict[str, Any]:
    return run_on_ranks(_train_one_rank, config)


def _train_one_rank(config: TrainConfig) -> dict[str, Any]:
    with (
        run_log(silent=not is_first_rank()) as log_to,
        use_backend(config.backend),
        record_backends() as backends,
        determinism(config.trainer.deterministic),
        explaining_lost_workers(),
        ExitStack() as held,
    ):
        # Check the settings before claiming the folder, so that a corrected command can reuse it.
        resume_from = checkpoint_to_resume(config)
        task, loaders = _set_up(config, resume_from)
        folder = on_first_rank(build_trainer(config.trainer, logger=False), lambda: _claim_folder(config, held))
        if is_first_rank():
            log_to(folder.log)

        metrics = _fit(task, loaders, folder, resume_from)
        best = type(task)(load_model(folder.best_checkpoint), task.description)
        metrics = score(best, loaders, config.trainer) | {"backends": sorted(backends)} | metrics
        if is_first_rank():
            report(best, metrics, folder)
    return metrics


def _set_up(config: TrainConfig, resume_from: Path | None) -> tuple[Task, Loaders]:
    on_cuda = uses_cuda(config.trainer)
    if config.trainer.syncs_batchnorm and not on_cuda:
        raise InputError("trainer.sync_batchnorm=true needs GPUs: PyTorch has no SyncBatchNorm for the CPU")
    reason = graph_obstacle(config, on_cuda, config.trainer.precision)
    if config.trainer.cuda_graph and reason:
        raise InputError(f"cannot use trainer.cuda_graph=true: {reason}")
    weights = resume_from or config.model.checkpoint
    checkpoint = read_checkpoint(weights) if weights else None
    seed_everything(config.seed, verbose=False)
    task = find_task(config.task)
    setup = task.set_up_training(config, checkpoint)
    if resume_from and checkpoint:
        check_same_classes(checkpoint, setup.description)
    prepare_model(setup.model, config)
    preload = config.augmentation is not None and config.augmentation.preload
    loaders = Loaders(setup.train, setup.validation, config.data, config.seed, preload)
    loaders.unreadable.update(setup.unreadable)
    return task(setup.model, setup.description, config), loaders


def _claim_folder(config: TrainConfig, held: ExitStack) -> RunFolder:
    folder = RunFolder.claim(config.output_dir, resume=config.resume)
    held.enter_context(folder.locked())
    config.output_dir = str(folder.path)
    folder.write_config(to_yaml(config))
    folder.metrics.unlink(missing_ok=True)  # it would soon describe a replaced checkpoint
    return folder


def _fit(task: Task, loaders: Loaders, folder: RunFolder, resume_from: Path | None) -> dict[str, Any]:
    config = task.config
    assert config is not None
    progress = Progress(config.trainer)
    average = WeightAverage(config.optimizer.ema_decay) if config.optimizer.ema_decay else None
    keeper = KeepBestAndLast(folder, progress, average)
    callbacks: list[Callback] = [progress, KeepPosition(loaders), *filter(None, [average]), keeper]
    # The step limit stays with `Progress`. Given one, Lightning skips the start-of-epoch hooks on resuming.
    trainer = build_trainer(
        config.trainer,
        plugins=[AtomicCheckpointIO()],
        logger=_loggers(config, folder),
        callbacks=callbacks,
        max_epochs=config.trainer.max_epochs,
        accumulate_grad_batches=config.trainer.accumulate_grad_batches,
        check_val_every_n_epoch=config.trainer.check_val_every_n_epoch,
        reload_dataloaders_every_n_epochs=1,
    )
    _announce(trainer, task, loaders, config, folder)
    try:
        trainer.fit(task, datamodule=loaders, ckpt_path=resume_from, weights_only=True)
    except SIGTERMException as error:  # a SystemExit that would report success
        raise InterruptedError("stopped by SIGTERM; continue with resume=true") from error

    metrics = {"step": keeper.best.get("step")}
    if loaders.drawn_samples:
        metrics["train_samples_per_second"] = trainer.world_size * loaders.drawn_samples / progress.training_seconds
    if progress.steady_rate is not None:
        metrics["steady_train_samples_per_second"] = trainer.world_size * progress.steady_rate
    return metrics


def _loggers(config: TrainConfig, folder: RunFolder) -> list[Logger]:
    loggers: list[Logger] = [CSVLogger(folder.path, name="logs")]
    if config.logger.tensorboard:
        loggers.append(TensorBoardLogger(folder.path, name="tensorboard", version="", default_hp_metric=False))
    return loggers


def _announce(trainer: Trainer, task: Task, loaders: Loaders, config: TrainConfig, folder: RunFolder) -> None:
    assert loaders.train_set is not None
    logger.info(
        "training %s (%s parameters) on %d samples of %s; %s, %s, backend=%s\noutput_dir: %s",
        config.model.name,
        f"{sum(parameter.numel() for parameter in task.parameters() if parameter.requires_grad):,}",
        len(loaders.train_set),
        config.data.name,
        f"{trainer.strategy.root_device}" + f" and {trainer.world_size - 1} more" * (trainer.world_size > 1),
        trainer.precision,
        config.backend,
        folder.path,
    )
