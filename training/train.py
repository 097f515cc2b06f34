"""Trains a model, then scores its best checkpoint."""

import logging
import shlex
from collections.abc import Sequence
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from lightning import Callback, Trainer, seed_everything
from lightning.pytorch.loggers import Logger, TensorBoardLogger

from ..errors import InputError
from ..models import load_model, read_checkpoint
from ..ops import record_backends, use_backend
from .callbacks.averaging import WeightAverage
from .callbacks.checkpointing import AtomicCheckpointIO, KeepBestAndLast, awaits_validation, record_validation
from .callbacks.progress import Progress
from .callbacks.timing import TrainingTimer
from .config.overrides import compose, split_overrides, to_yaml
from .config.schema import TrainConfig
from .engine.growing import grow_as_configured
from .engine.loaders import Loaders, training_batch_count
from .engine.optimization import check_optimizer, prepare_model
from .engine.peak_memory import reset_peak
from .engine.ranks import is_first_rank, on_first_rank, run_on_ranks, uses_cuda
from .engine.resuming import KeepPosition, check_position, check_same_classes, checkpoint_to_resume, read_last
from .engine.run_folder import RunFolder
from .engine.run_log import MetricsLog, run_log
from .engine.speed import graph_unsupported_reason
from .engine.stopping import Stopped, StopRequest, silence_piped_bars
from .engine.trainer import build_trainer, determinism, explaining_lost_workers
from .evaluate import report, score
from .tasks.registry import find_task
from .tasks.task import Task

logger = logging.getLogger(__name__)

_OF_TRAINING = (
    "train_samples_per_second",
    "steady_train_samples_per_second",
    "train_startup_seconds",
    "step_settings",
    "peak_memory_bytes",
)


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
        reset_peak()
        # Check the settings before claiming the folder, so that a corrected command can reuse it.
        named_folder = config.output_dir is not None
        resume_from = checkpoint_to_resume(config)
        task, loaders, unscored = _set_up(config, resume_from)
        trainer = build_trainer(config.trainer, logger=False)
        folder, finished = on_first_rank(trainer, lambda: _claim_folder(config, held))
        if is_first_rank():
            log_to(folder.log)

        try:
            if resume_from:
                logger.info("resuming from %s", resume_from)
            if unscored:
                value = _score_file(folder.last_checkpoint, task, loaders)[1][task.monitor]
                logger.info("validated %s: %s %.4f", folder.last_checkpoint.name, task.monitor, value)
                on_first_rank(trainer, lambda: record_validation(folder, value))
            metrics = _fit(task, loaders, folder, resume_from)
            best, scores = _score_file(folder.best_checkpoint, task, loaders)
        except Stopped as stop:
            where = "" if named_folder else f" output_dir={shlex.quote(str(folder.path))}"
            advice = "; ".join(filter(None, [stop.advice, f"to continue, repeat the command with resume=true{where}"]))
            logger.debug("stopped by a signal; %s", advice)
            raise Stopped(stop.number, advice) from None
        metrics = scores | {"backends": sorted(backends)} | metrics
        if finished.get("step") == metrics["step"] and "step_settings" not in metrics:  # nothing was left to train
            metrics |= {key: finished[key] for key in _OF_TRAINING if key in finished}
        if is_first_rank():
            report(best, metrics, folder)
    return metrics


def _score_file(checkpoint: Path, task: Task, loaders: Loaders) -> tuple[Task, dict[str, Any]]:
    assert task.config is not None
    loaded = type(task)(load_model(checkpoint), task.description)
    return loaded, score(loaded, loaders, task.config.trainer)


def _set_up(config: TrainConfig, resume_from: Path | None) -> tuple[Task, Loaders, bool]:
    """Makes every check, and writes nothing. Also returns whether the checkpoint to resume awaits its validation."""
    on_cuda = uses_cuda(config.trainer)
    if config.trainer.syncs_batchnorm and not on_cuda:
        raise InputError("trainer.sync_batchnorm=true needs GPUs: PyTorch has no SyncBatchNorm for the CPU")
    reason = graph_unsupported_reason(config, on_cuda)
    if config.trainer.cuda_graph and reason:
        raise InputError(f"cannot use trainer.cuda_graph=true: {reason}")
    checkpoint, last = None, None
    folder = RunFolder(Path(config.output_dir or ""))
    if resume_from:
        checkpoint, last = read_last(folder, config)
    elif config.model.checkpoint:
        checkpoint = read_checkpoint(config.model.checkpoint)
    seed_everything(config.seed, verbose=False)
    task = find_task(config.task)
    setup = task.set_up_training(config, checkpoint)
    if last and checkpoint and setup.train is not None:
        check_same_classes(checkpoint, setup.description)
        batches = training_batch_count(len(setup.train), config.data.batch_size, config.trainer.ranks)
        check_position(last, batches, config.trainer.max_epochs)
    grow_as_configured(setup.model, setup.description, config)
    prepare_model(setup.model, config)
    preload = config.augmentation is not None and config.augmentation.preload
    loaders = Loaders(setup.train, setup.validation, config.data, config.seed, preload)
    loaders.unreadable.update(setup.unreadable)
    unscored = last is not None and awaits_validation(folder, last, config.trainer.max_steps)
    return task(setup.model, setup.description, config), loaders, unscored


def _claim_folder(config: TrainConfig, held: ExitStack) -> tuple[RunFolder, dict[str, Any]]:
    """Also returns the metrics of a run that had finished there."""
    folder = RunFolder.claim(config.output_dir, resume=config.resume)
    held.enter_context(folder.locked())
    config.output_dir = str(folder.path)
    folder.write_config(to_yaml(config))
    finished = folder.read_metrics()
    folder.metrics.unlink(missing_ok=True)  # it would soon describe a replaced checkpoint
    return folder, finished


def _fit(task: Task, loaders: Loaders, folder: RunFolder, resume_from: Path | None) -> dict[str, Any]:
    config = task.config
    assert config is not None
    progress, timer = Progress(config.trainer), TrainingTimer(config.trainer.log_every_n_steps)
    average = WeightAverage(config.optimizer.ema_decay) if config.optimizer.ema_decay else None
    stop = StopRequest(deferred=True)
    keeper = KeepBestAndLast(folder, progress, average, stop)
    callbacks: list[Callback] = [stop, progress, timer, KeepPosition(loaders), *filter(None, [average]), keeper]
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
    stop.forward = lambda: silence_piped_bars(trainer)
    with stop.listening():
        trainer.fit(task, datamodule=loaders, ckpt_path=resume_from, weights_only=True)

    metrics: dict[str, Any] = {"step": keeper.best.get("step")}
    if (stopwatch := timer.stopwatch).samples:
        metrics["train_samples_per_second"] = trainer.world_size * stopwatch.samples / stopwatch.seconds
        metrics["step_settings"] = task.step_settings
    if rate := stopwatch.steady_rate():
        metrics["steady_train_samples_per_second"] = trainer.world_size * rate
        metrics["train_startup_seconds"] = stopwatch.pace(rate).startup_seconds
    return metrics


def _loggers(config: TrainConfig, folder: RunFolder) -> list[Logger]:
    loggers: list[Logger] = [MetricsLog(folder.path, name="logs")]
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
