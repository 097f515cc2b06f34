"""Scores a checkpoint. Training ends with the same code, so both give the same metrics."""

import logging
from collections.abc import Sequence
from typing import Any

from ..errors import InputError
from ..models import read_checkpoint
from ..ops import record_backends, use_backend
from .callbacks.timing import ScoringTimer
from .config.arguments import escaped, only, quoted
from .config.overrides import built_in, compose, parse_path, split_overrides, to_yaml
from .config.schema import EvalConfig, TrainConfig, TrainerConfig
from .config.user_code import import_modules
from .engine.loaders import BatchLimits, Loaders
from .engine.peak_memory import peak_bytes, reset_peak
from .engine.ranks import gather, is_first_rank, on_first_rank, run_on_ranks
from .engine.run_folder import RunFolder
from .engine.run_log import run_log
from .engine.stopping import StopRequest
from .engine.trainer import build_trainer, check_trainer_keys, explaining_lost_workers
from .sweep_table import rounded
from .tasks.registry import entry_for_model, find_entry, find_task
from .tasks.task import Task

logger = logging.getLogger(__name__)


def evaluate(arguments: Sequence[str]) -> dict[str, Any]:
    """Run `eval.py` with these `key=value` arguments and return its metrics."""
    return run_on_ranks(_evaluate_one_rank, configure_scoring(split_overrides(arguments)))


def score(task: Task, loaders: Loaders, settings: TrainerConfig, output_dir: str | None = None) -> dict[str, Any]:
    """Run the task's model over the validation split."""
    stop, timer = StopRequest(deferred=False), ScoringTimer()
    trainer = build_trainer(
        settings, output_dir=output_dir, logger=False, enable_checkpointing=False, callbacks=[stop, timer]
    )
    with explaining_lost_workers(), stop.listening():
        trainer.validate(task, datamodule=loaders, verbose=False)
    rates, startups = zip(*gather(trainer, timer.pace), strict=True)
    metrics = task.scores | {"samples_per_second": sum(rates), "startup_seconds": max(startups)}
    if peak := max(gather(trainer, peak_bytes(trainer.strategy.root_device) or 0)):
        metrics["peak_memory_bytes"] = peak
    return metrics | ({"unreadable": len(loaders.unreadable)} if loaders.unreadable else {})


def report(task: Task, metrics: dict[str, Any], folder: RunFolder | None) -> None:
    task.report_details(folder)
    if "unreadable" in metrics:
        logger.warning("unreadable samples, named above and left out: %d", metrics["unreadable"])
    if "steady_train_samples_per_second" in metrics:
        logger.info(
            "trained at %s samples/s after %.1f s of start-up, with %s",
            rounded(metrics["steady_train_samples_per_second"]),
            metrics["train_startup_seconds"],
            ", ".join(metrics["step_settings"]),
        )
    logger.info(
        "%s on %d samples, %s samples/s after %.1f s of start-up; backends: %s",
        ", ".join(f"{name} {value:.4f}" for name, value in task.scores.items() if name != "samples"),
        metrics["samples"],
        rounded(metrics["samples_per_second"]),
        metrics["startup_seconds"],
        ", ".join(metrics["backends"]) or "none",
    )
    if folder:
        folder.write_metrics(metrics)
        logger.info("wrote %s", folder.metrics)


def _evaluate_one_rank(config: EvalConfig) -> dict[str, Any]:
    with run_log(silent=not is_first_rank()) as log_to, use_backend(config.backend), record_backends() as backends:
        reset_peak()
        import_modules(config.imports)
        # Check the settings before claiming the folder, so that a corrected command can reuse it.
        kind = find_task(config.task)
        setup = kind.set_up_scoring(config, read_checkpoint(config.checkpoint) if config.checkpoint else None)
        task = kind(setup.model.eval(), setup.description)
        loaders = Loaders(None, setup.validation, config.data, limits=BatchLimits.of(config.trainer))
        loaders.unreadable.update(setup.unreadable)
        folder = on_first_rank(build_trainer(config.trainer, logger=False), lambda: _claim_folder(config))
        if folder and is_first_rank():
            log_to(folder.log)
        metrics = score(task, loaders, config.trainer, config.output_dir) | {"backends": sorted(backends)}
        if is_first_rank():
            report(task, metrics, folder)
    return metrics


def _claim_folder(config: EvalConfig) -> RunFolder | None:
    if config.output_dir is None:
        return None
    folder = RunFolder.claim(config.output_dir)
    folder.write_config(to_yaml(config))
    return folder


def configure_scoring(overrides: dict[str, str]) -> EvalConfig:
    """Fill in the task, the model and the data: from our checkpoint, or else from the model's training config."""
    if "model.checkpoint" in overrides:  # as in training
        overrides["checkpoint"] = overrides.pop("model.checkpoint")
    path = parse_path("checkpoint", overrides.get("checkpoint", "null"))
    description = read_checkpoint(path).description if path else None
    family = overrides.pop("model", None)
    if "imports" in overrides:
        import_modules(compose("eval", EvalConfig, only(overrides, ["imports"])).imports)
    if description:
        task, name, data = description.task, description.model_name, description.data
        if "task" not in overrides:
            find_entry(task, description.imports)  # composing would import a task that it does not know
        if "data" not in overrides and data["name"] not in built_in("data"):  # a user's file may name code
            raise InputError(f"checkpoint {path} was validated on data={data['name']}; name it, with its --config-dir")
    else:
        chosen = family or entry_for_model(overrides.get("model.name", "").strip("'\"")).family
        defaults = compose("train", TrainConfig, only(overrides, ["imports"]) | {"model": chosen})
        task, name, data = defaults.task, defaults.model.name if family else "", {"name": defaults.data.name}

    overrides = {"task": quoted(escaped(task)), "data": data["name"], "model.name": quoted(escaped(name))} | overrides
    config = compose("eval", EvalConfig, overrides)
    same_root = config.data.root == data.get("root") or (config.data.root is None and "data.root" not in overrides)
    same_data = config.data.name == data["name"] and same_root
    inherited = {key: value for key, value in data.items() if same_data or key == "batch_size"}
    config = compose("eval", EvalConfig, overrides, find_task(config.task).scoring_defaults | inherited)

    check_trainer_keys(config.trainer)
    if config.trainer.extra.get("limit_val_batches") == 0:
        raise InputError("trainer.limit_val_batches=0 leaves nothing to score")
    if path is None and not config.model.pretrained:
        raise InputError(
            "name the weights to score: checkpoint=RUN/checkpoints/best.ckpt, or model.name=NAME model.pretrained=true"
        )
    if not config.model.name:
        raise InputError(f"add model.name=NAME: {path or 'model.pretrained=true'} does not say which model it is for")
    return config
