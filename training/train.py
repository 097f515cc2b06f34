"""Trains a model, then scores its best checkpoint."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightning import Trainer, seed_everything
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities.exceptions import MisconfigurationException, SIGTERMException

from ..models import Description, create_model, read_checkpoint
from ..ops import record_backends, use_backend
from .checkpointing import AtomicCheckpointIO, KeepBestAndLast
from .classification import Classification
from .config import TrainConfig
from .data.module import ImageData, read_splits
from .data.preprocessing import resolve_preprocessing
from .evaluate import report, score
from .overrides import compose, split_overrides, to_yaml
from .resuming import checkpoint_to_resume
from .run_folder import RunFolder
from .run_log import run_log
from .seeding import SeedEachEpoch
from .task import Task, check_optimizer
from .trainer import build_trainer, check_trainer

logger = logging.getLogger(__name__)


def train(arguments: Sequence[str]) -> dict[str, Any]:
    """Run `train.py` with these `key=value` arguments and return its metrics."""
    config = compose("train", TrainConfig, split_overrides(arguments))

    with run_log() as log_to, use_backend(config.backend), record_backends() as backends:
        # Whatever can refuse the settings comes before the folder, so that the corrected command can reuse it.
        resume_from = checkpoint_to_resume(config)
        check_optimizer(config.optimizer.name)
        splits = read_splits(config.data)
        seed_everything(config.seed, verbose=False)
        task = _build_task(config, splits.class_names, resume_from or config.model.checkpoint)
        check_trainer(config.trainer)
        folder = RunFolder.claim(config.output_dir, resume=config.resume)
        config.output_dir = str(folder.path)
        folder.write_config(to_yaml(config))
        folder.metrics.unlink(missing_ok=True)  # it would soon describe a replaced checkpoint
        log_to(folder.log)

        keeper = KeepBestAndLast(folder)
        trainer = build_trainer(
            config.trainer,
            logger=CSVLogger(folder.path, name="logs"),
            callbacks=[SeedEachEpoch(config.seed), keeper],
            plugins=[AtomicCheckpointIO()],
            reload_dataloaders_every_n_epochs=1,
        )
        logger.info(
            "training %s (%s parameters) on %d images of %s; %s, %s, backend=%s\noutput_dir: %s",
            config.model.name,
            f"{sum(parameter.numel() for parameter in task.parameters()):,}",
            len(splits.train),
            config.data.name,
            trainer.strategy.root_device,
            trainer.precision,
            config.backend,
            folder.path,
        )
        _fit(trainer, task, ImageData(splits, config.data, task.description.preprocessing, config.seed), resume_from)

        metrics = score(read_checkpoint(folder.best_checkpoint), splits, config.data, config.trainer)
        metrics |= {"backends": sorted(backends), "step": keeper.best["step"]}
        if task.trained_samples:
            metrics["train_samples_per_second"] = task.trained_samples / task.training_seconds
        report(metrics, folder)
    return metrics


def _build_task(config: TrainConfig, class_names: list[str], weights: str | Path | None) -> Task:
    name = config.model.name
    checkpoint = read_checkpoint(weights) if weights else None
    inherited = checkpoint.arguments_for(name) if checkpoint else {}
    arguments = inherited | config.model.arguments | {"num_classes": len(class_names)}
    try:
        model = create_model(name, config.model.pretrained, checkpoint, **arguments)
    except (AssertionError, TypeError) as error:  # timm checks many arguments with `assert`
        raise ValueError(f"model.arguments {config.model.arguments} do not suit {name}: {error}") from error
    description = Description(
        task=Classification.name,
        model_name=name,
        model_arguments=arguments,
        class_names=class_names,
        preprocessing=resolve_preprocessing(model, config.data, arguments.get("in_chans")),
        data={"name": config.data.name, "root": config.data.root, "batch_size": config.data.batch_size},
    )
    return Classification(model, description, config)


def _fit(trainer: Trainer, task: Task, data: ImageData, resume_from: Path | None) -> None:
    try:
        trainer.fit(task, datamodule=data, ckpt_path=resume_from, weights_only=True)
    except MisconfigurationException as error:  # such as resuming with fewer epochs than are done
        raise ValueError(f"check the trainer settings: {error}") from error
    except SIGTERMException as error:  # a SystemExit that would report success
        raise InterruptedError("stopped by SIGTERM; continue with resume=true") from error
