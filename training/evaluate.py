"""Scores a checkpoint. Training ends with the same code, so both give the same figure."""

import logging
import time
from collections.abc import Sequence
from typing import Any

from ..models import Checkpoint, load_model, read_checkpoint
from ..ops import record_backends, use_backend
from .classification import Classification
from .config import DataConfig, EvalConfig, TrainerConfig
from .data.labelled import Splits
from .data.module import ImageData, read_splits
from .data.preprocessing import resolve_preprocessing
from .overrides import compose, split_overrides, to_yaml
from .run_folder import RunFolder
from .run_log import run_log
from .trainer import build_trainer, check_trainer

logger = logging.getLogger(__name__)


def evaluate(arguments: Sequence[str]) -> dict[str, Any]:
    """Run `eval.py` with these `key=value` arguments and return its metrics."""
    overrides = split_overrides(arguments)
    path = compose("eval", EvalConfig, overrides).checkpoint
    if path is None:
        raise ValueError("name the checkpoint to score: checkpoint=RUN/checkpoints/best.ckpt")
    checkpoint = read_checkpoint(path)
    config = compose("eval", EvalConfig, _recorded_data(checkpoint, overrides.get("data")) | overrides)

    with run_log() as log_to, use_backend(config.backend), record_backends() as backends:
        # Whatever can refuse the settings comes before the folder, so that the corrected command can reuse it.
        splits = read_splits(config.data)
        _check_task(checkpoint, splits, config.data)
        check_trainer(config.trainer)
        folder = RunFolder.claim(config.output_dir) if config.output_dir else None
        if folder:
            folder.write_config(to_yaml(config))
            log_to(folder.log)
        metrics = score(checkpoint, splits, config.data, config.trainer) | {"backends": sorted(backends)}
        report(metrics, folder)
    return metrics


def score(checkpoint: Checkpoint, splits: Splits, data: DataConfig, settings: TrainerConfig) -> dict[str, Any]:
    """Rebuild the model from the checkpoint alone and run it over the validation split."""
    description = checkpoint.require_description()
    model = load_model(checkpoint)
    preprocessing = resolve_preprocessing(model, data, in_chans=None)
    task = Classification(model, description)
    trainer = build_trainer(settings, logger=False, enable_checkpointing=False)
    start = time.perf_counter()
    trainer.validate(task, datamodule=ImageData(splits, data, preprocessing), verbose=False)
    return task.scores | {"samples_per_second": task.scores["samples"] / (time.perf_counter() - start)}


def report(metrics: dict[str, Any], folder: RunFolder | None) -> None:
    logger.info(
        "top1 %.4f on %d samples, %.0f samples/s; backends: %s",
        metrics["top1"],
        metrics["samples"],
        metrics["samples_per_second"],
        ", ".join(metrics["backends"]) or "none",
    )
    if folder:
        folder.write_metrics(metrics)
        logger.info("wrote %s", folder.metrics)


def _check_task(checkpoint: Checkpoint, splits: Splits, data: DataConfig) -> None:
    description = checkpoint.require_description()
    if description.task != Classification.name:
        raise ValueError(f"checkpoint {checkpoint.path} is for the unknown task {description.task!r}")
    if description.class_names != splits.class_names:
        raise ValueError(
            f"checkpoint {checkpoint.path} has the classes {description.class_names}, "
            f"but data={data.name} has {splits.class_names}"
        )


def _recorded_data(checkpoint: Checkpoint, chosen: str | None) -> dict[str, str]:
    """Overrides that select the checkpoint's preprocessing and, unless the user chose other data, its data."""
    data = checkpoint.require_description().data
    overrides = {"data.image_size": "null", "data.crop_pct": "null", "data.batch_size": str(data["batch_size"])}
    if chosen is None:
        overrides |= {"data": data["name"], "data.root": data["root"] or "null"}
    return overrides
