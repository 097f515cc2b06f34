"""Trains a model, then scores its best checkpoint."""

import json
import logging
import shlex
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning import Callback, Trainer, seed_everything
from lightning.pytorch.callbacks import Checkpoint
from torch import nn

from ..errors import DivergenceError, InputError
from ..models import load_model, read_checkpoint
from ..models.checkpoints.checkpoint import users_modules
from ..ops import record_backends, use_backend
from .callbacks.averaging import WeightAverage
from .callbacks.checkpointing import AtomicCheckpointIO, KeepBestAndLast, awaits_validation, record_validation
from .callbacks.progress import Progress
from .callbacks.timing import TrainingTimer
from .config.overrides import built_in, compose, split_overrides, to_yaml
from .config.schema import TrainConfig
from .config.user_code import import_modules
from .engine.attachments import build_callbacks, check_attachments, open_loggers
from .engine.curves import write_curves
from .engine.growing import grow_as_configured
from .engine.loaders import BatchLimits, Loaders, limited, training_batch_count
from .engine.optimization import check_recipe, prepare_model
from .engine.peak_memory import reset_peak
from .engine.ranks import is_first_rank, on_first_rank, run_on_ranks, uses_cuda
from .engine.resuming import KeepPosition, check_position, check_same_classes, checkpoint_to_resume, read_last
from .engine.run_folder import RunFolder
from .engine.run_log import run_log
from .engine.speed import graph_unsupported_reason
from .engine.stopping import Stopped, StopRequest, silence_piped_bars
from .engine.trainer import (
    build_trainer,
    check_trainer_keys,
    determinism,
    explaining_lost_workers,
    explaining_misconfiguration,
    for_scoring,
)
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
    import_modules(config.imports)
    check_recipe(config.optimizer)
    check_trainer_keys(config.trainer)
    check_attachments(config)
    family = overrides.get("model", "timm")
    named = any(key.lstrip("+") == "model.name" for key in overrides)
    if (
        "experiment" in overrides
        and family in set(built_in("model")) - {"timm"}
        and not named
        and not config.model.name.startswith(f"{family}_")
    ):
        raise InputError(
            f"model={family} has no effect, since experiment={overrides.get('experiment')} names the model "
            f"{config.model.name}; choose another with model.name=NAME"
        )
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
        explaining_misconfiguration(),
        ExitStack() as held,
    ):
        reset_peak()
        import_modules(config.imports)
        # Check the settings before claiming the folder, so that a corrected command can reuse it.
        named_folder = config.output_dir is not None
        resume_from = checkpoint_to_resume(config)
        task, loaders, unscored = _set_up(config, resume_from)
        backends.clear()  # growing kernels has measured the maps on PyTorch's
        trainer = build_trainer(config.trainer, logger=False)
        folder, finished = on_first_rank(trainer, lambda: _claim_folder(config, held))
        if is_first_rank():
            log_to(folder.log)

        try:
            if resume_from:
                logger.info("resuming from %s", resume_from)
            if unscored:
                _validate_last(trainer, task, loaders, folder)
            metrics, unscored = _fit(task, loaders, folder, resume_from)
            if config.trainer.saves_checkpoints and (unscored or not folder.best_checkpoint.exists()):
                metrics["step"] = _validate_last(trainer, task, loaders, folder)
            model = load_model(folder.best_checkpoint) if config.trainer.saves_checkpoints else task.model.eval()
            best, scores = _score_model(model, task, loaders)
        except DivergenceError:
            _draw_so_far(folder, task)
            raise
        except Stopped as stop:
            if not config.trainer.saves_checkpoints:
                raise
            _draw_so_far(folder, task)
            where = "" if named_folder else f" output_dir={shlex.quote(str(folder.path))}"
            advice = "; ".join(filter(None, [stop.advice, f"to continue, repeat the command with resume=true{where}"]))
            logger.debug("stopped by a signal; %s", advice)
            raise Stopped(stop.number, advice) from None
        metrics = scores | {"backends": sorted(backends)} | metrics
        if finished.get("step") == metrics["step"] and "step_settings" not in metrics:  # nothing was left to train
            metrics |= {key: finished[key] for key in _OF_TRAINING if key in finished}
        if is_first_rank():
            write_curves(folder, task.monitor, metrics["step"])
            report(best, metrics, folder)
    return metrics


def _score_model(model: nn.Module, task: Task, loaders: Loaders) -> tuple[Task, dict[str, Any]]:
    assert task.config is not None
    scorer = type(task)(model, task.description)
    scorer.monitor = task.monitor
    return scorer, score(scorer, loaders, for_scoring(task.config.trainer))


def _validate_last(trainer: Trainer, task: Task, loaders: Loaders, folder: RunFolder) -> int:
    """Makes up for a validation that last.ckpt has not had. Returns the step of the best checkpoint."""
    value = _score_model(load_model(folder.last_checkpoint), task, loaders)[1][task.monitor]
    logger.info("validated %s: %s %.4f", folder.last_checkpoint.name, task.monitor, value)
    return int(on_first_rank(trainer, lambda: record_validation(folder, value, task))["step"])


def _draw_so_far(folder: RunFolder, task: Task) -> None:
    if is_first_rank():
        with suppress(OSError):  # the reason for the end matters more
            write_curves(folder, task.monitor, None)


def _set_up(config: TrainConfig, resume_from: Path | None) -> tuple[Task, Loaders, bool]:
    """Makes every check, and writes nothing. Also returns whether the checkpoint to resume awaits its validation."""
    on_cuda = uses_cuda(config.trainer)
    if config.trainer.syncs_batchnorm and not on_cuda:
        raise InputError("trainer.sync_batchnorm=true needs GPUs: PyTorch has no SyncBatchNorm for the CPU")
    reason = graph_unsupported_reason(config, on_cuda)
    if config.trainer.cuda_graph and reason:
        raise InputError(f"cannot use trainer.cuda_graph=true: {reason}")
    limits = BatchLimits.of(config.trainer)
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
        check_position(last, limited(batches, limits.train), config.trainer.max_epochs)
    grow_as_configured(setup.model, setup.description, config)
    prepare_model(setup.model, config)
    preload = config.augmentation is not None and config.augmentation.preload
    loaders = Loaders(setup.train, setup.validation, config.data, config.seed, preload, limits)
    loaders.unreadable.update(setup.unreadable)
    unscored = last is not None and awaits_validation(folder, last, config.trainer.max_steps)
    description = replace(setup.description, imports=users_modules(config.model.name, task))
    return task(setup.model, description, config), loaders, unscored


def _claim_folder(config: TrainConfig, held: ExitStack) -> tuple[RunFolder, dict[str, Any]]:
    """Also returns the metrics of a run that had finished there."""
    folder = RunFolder.claim(config.output_dir, resume=config.resume)
    held.enter_context(folder.locked())
    config.output_dir = str(folder.path)
    folder.write_config(to_yaml(config))
    finished = folder.read_metrics()
    folder.metrics.unlink(missing_ok=True)  # it would soon describe a replaced checkpoint
    return folder, finished


def _fit(task: Task, loaders: Loaders, folder: RunFolder, resume_from: Path | None) -> tuple[dict[str, Any], bool]:
    """Returns the figures of the training, and whether its last weights still need a validation."""
    config = task.config
    assert config is not None
    settings, saves = config.trainer, config.trainer.saves_checkpoints
    rules = json.dumps([config.callbacks, settings.extra.get("max_time")])
    progress, timer = Progress(settings, rules), TrainingTimer(settings.log_every_n_steps)
    average = WeightAverage(config.optimizer.ema_decay) if config.optimizer.ema_decay else None
    stop, named = StopRequest(deferred=saves), build_callbacks(config, task.lower_is_better)
    keeper = KeepBestAndLast(folder, progress, average, stop, finish_validation=bool(named))
    callbacks: list[Callback] = [stop, progress, timer, KeepPosition(loaders), *filter(None, [average]), *named]
    with open_loggers(config, folder) as loggers:
        # The step limit stays with `Progress`. Given one, Lightning skips the start-of-epoch hooks on resuming.
        trainer = build_trainer(
            settings,
            plugins=[AtomicCheckpointIO()],
            output_dir=config.output_dir,
            logger=loggers,
            callbacks=[*callbacks, keeper] if saves else callbacks,
            enable_checkpointing=saves or any(isinstance(each, Checkpoint) for each in named),
            max_epochs=settings.max_epochs,
            accumulate_grad_batches=settings.accumulate_grad_batches,
            check_val_every_n_epoch=settings.check_val_every_n_epoch,
            log_every_n_steps=settings.log_every_n_steps,
            reload_dataloaders_every_n_epochs=1,
        )
        _announce(trainer, task, loaders, config, folder)
        stop.forward = lambda: silence_piped_bars(trainer)
        with stop.listening():
            trainer.fit(task, datamodule=loaders, ckpt_path=resume_from, weights_only=True)
    if average and not saves:
        task.model.load_state_dict(average.average, strict=False)

    metrics: dict[str, Any] = {"step": keeper.best.get("step", trainer.global_step)}
    if (stopwatch := timer.stopwatch).samples:
        metrics["train_samples_per_second"] = trainer.world_size * stopwatch.samples / stopwatch.seconds
        metrics["step_settings"] = task.step_settings
    if rate := stopwatch.steady_rate():
        metrics["steady_train_samples_per_second"] = trainer.world_size * rate
        metrics["train_startup_seconds"] = stopwatch.pace(rate).startup_seconds
    return metrics, keeper.ended_unvalidated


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
