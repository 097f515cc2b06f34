"""Finds the checkpoint that `resume=true` continues from, checks that it is the same run, and restores its place."""

import pickle
import shlex
from dataclasses import MISSING, fields, is_dataclass, replace
from pathlib import Path
from typing import Any

import torch
import yaml
from lightning import Callback, LightningModule, Trainer

from ...errors import InputError
from ...media.files.text import read_text
from ...models import Checkpoint, Description, read_checkpoint
from ..config.overrides import flatten, is_path_key, to_dict
from ..config.schema import TrainConfig
from .loaders import Loaders
from .ranks import gather
from .run_folder import RunFolder

# Paths, where the run executes and how long it lasts may change. So may the rate, to get past a divergence.
_MAY_CHANGE = (
    "backend",
    "callbacks.",
    "imports",
    "data.num_workers",
    "logger.",
    "model.grad_checkpointing",
    "optimizer.lr",
    "resume",
    "trainer.",
)
# These decide which samples make a step, and so what the saved place in the run means.
_LIMITS = ("trainer.limit_train_batches", "trainer.overfit_batches")
_BATCH_LAYOUT = ("trainer.accumulate_grad_batches", "trainer.devices", "trainer.num_nodes", *_LIMITS)
_OPEN = ("model.arguments.", "optimizer.schedule_arguments.", "data.train.", "data.val.", "data.class_weights")
_IN_EVERY_RUN = {"model.name", "data.name", "optimizer.name", "trainer.max_epochs", "backend", "resume"}
_OTHER_DATA = "restore the data, or start a new run in another output_dir with model.checkpoint=FILE"


def checkpoint_to_resume(config: TrainConfig) -> Path | None:
    """The run's last checkpoint, or None if the run starts from the beginning."""
    if not config.resume:
        return None
    if config.output_dir is None:
        raise InputError("resume=true needs output_dir, the folder of the run to continue")
    if not config.trainer.saves_checkpoints:
        raise InputError("resume=true needs checkpoints, which fast_dev_run and enable_checkpointing=false turn off")
    folder = RunFolder(Path(config.output_dir))
    saved = _saved_settings(folder)
    if not folder.last_checkpoint.exists():
        if folder.best_checkpoint.exists():
            raise FileNotFoundError(
                f"cannot resume without {folder.last_checkpoint}; restore it, or {_start_from(folder.best_checkpoint)}"
            )
        kept = folder.results if saved else (*folder.results, folder.curves)
        if found := next((path for path in kept if path.exists()), None):
            raise FileNotFoundError(
                f"cannot resume without {folder.last_checkpoint}, and a new run would replace {found}; "
                "choose another output_dir"
            )
        return None
    if not saved:
        raise FileNotFoundError(
            f"cannot resume without the run's settings in {folder.config}; restore that file, "
            f"or {_start_from(folder.last_checkpoint)}"
        )

    given = flatten(to_dict(config))
    defaults = _defaults_of(config)
    del defaults["optimizer.new_tap_rate"]  # release 0.1.0 trained as with 1
    saved = defaults | saved
    # Skip keys that the run's release lacked. An argument that is added or removed is a difference.
    arguments = (*_OPEN, *_LIMITS, *(f"optimizer.{key}" for key in config.optimizer.extra))
    removed = [key for key in saved if key.startswith("optimizer.")]
    keys = [
        key for key in saved | given if (key in saved and key in given) or key.startswith(arguments) or key in removed
    ]
    for key in keys:
        may_change = key.startswith(_MAY_CHANGE) or is_path_key(key) or key.partition(".")[0] in config.extra
        may_change &= key not in _BATCH_LAYOUT
        # Release 0.1.0 chose among two candidates.
        may_change |= key in ("data.label_column", "data.path_column") and saved[key] is None
        if saved.get(key) != given.get(key) and not may_change:
            raise InputError(
                f"cannot resume: the run has {key}={saved.get(key)}, but these arguments give {given.get(key)}; "
                f"repeat the settings in {folder.config}"
            )
    return folder.last_checkpoint


def _defaults_of(section: Any, prefix: str = "") -> dict[str, Any]:
    """A key that came after the first release has a default in its schema, with which earlier runs were made."""
    defaults: dict[str, Any] = {}
    for field in fields(section):
        if is_dataclass(value := getattr(section, field.name)):
            defaults |= _defaults_of(value, f"{prefix}{field.name}.")
        elif field.default is not MISSING:
            defaults[prefix + field.name] = field.default
    return defaults


def _saved_settings(folder: RunFolder) -> dict[str, Any]:
    """Empty if the file is missing, or is still the empty one with which a run claimed the folder."""
    if not folder.config.exists():
        return {}
    try:
        if not (text := read_text(folder.config)):
            return {}
        saved = flatten(yaml.safe_load(text))
    except (AttributeError, ValueError, yaml.YAMLError):
        saved = {}
    if not saved.keys() >= _IN_EVERY_RUN:
        raise InputError(
            f"cannot resume: {folder.config} is damaged, or is not that of a training run; "
            "restore the run's own, or choose another output_dir"
        )
    return saved


def _start_from(checkpoint: Path) -> str:
    return f"start a new run in another output_dir with model.checkpoint={shlex.quote(str(checkpoint))}"


def read_last(folder: RunFolder, config: TrainConfig) -> tuple[Checkpoint, dict[str, Any]]:
    """The weights of last.ckpt and its whole content, once both checkpoints are known to be sound and of this run."""
    last, best = folder.last_checkpoint, folder.best_checkpoint
    advice = f"restore it, or {_start_from(best)}" if best.exists() else "restore it, or choose another output_dir"
    checkpoint = _read_own(last, config, advice)
    try:
        content = torch.load(last, map_location="meta", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError):  # sound weights, but not as a run writes them
        content = {}
    if not content.keys() >= {"optimizer_states", "callbacks", "global_step"}:
        raise InputError(f"cannot resume: {last} holds only weights; {_start_from(last)}")
    if best.exists():
        advice = "move it away, and the run will write another"
        classes = _read_own(best, config, advice).require_description().class_names
        if classes != checkpoint.require_description().class_names:
            raise InputError(f"cannot resume: {best} is of a run on other classes; {advice}")
    return replace(checkpoint, notes=()), content  # a resume takes the weights and their average, not one of them


def _read_own(path: Path, config: TrainConfig, advice: str) -> Checkpoint:
    try:
        checkpoint = read_checkpoint(path)
    except InputError as error:
        raise InputError(f"cannot resume: {path} is damaged; {advice}") from error
    description = checkpoint.description
    if description is None or description.model_name != config.model.name:
        held = description.model_name if description else "another project's weights"
        raise InputError(f"cannot resume: {path} holds {held}, not {config.model.name}; {advice}")
    return checkpoint


def check_position(last: dict[str, Any], batches: int, max_epochs: int) -> None:
    """Whether the saved place exists in a run of this many batches an epoch."""
    position = _position(last, batches)
    if position["of"] != batches:
        raise InputError(
            f"cannot resume: the run has {position['of']} batches an epoch, the data now {batches}; {_OTHER_DATA}"
        )
    if 0 < max_epochs < (begun := position["epoch"] + (position["batch"] > 0)):
        raise InputError(
            f"cannot resume with trainer.max_epochs={max_epochs}: {begun} epochs have begun; give at least that many"
        )


def _position(last: dict[str, Any], batches: int) -> dict[str, int]:
    # A checkpoint with no position was saved at the end of an epoch.
    return last.get("position", {"epoch": last["epoch"] + 1, "batch": 0, "of": batches})


def check_same_classes(checkpoint: Checkpoint, description: Description) -> None:
    saved, found = checkpoint.require_description().class_names, description.class_names
    if saved != found:
        changed = sorted(set(saved) ^ set(found))[:5] or "their order"
        raise InputError(
            f"cannot resume: the data's classes are no longer those of the run; they differ in {changed}; {_OTHER_DATA}"
        )


class KeepPosition(Callback):
    """Saves which batch comes next, and the unreadable files so far.

    On resuming, Lightning runs the rest of that epoch as a new, shorter one.
    """

    def __init__(self, loaders: Loaders) -> None:
        self.loaders = loaders

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        loaders = self.loaders
        checkpoint["position"] = {"epoch": loaders.epoch, "batch": loaders.batch, "of": loaders.batches_per_epoch}
        if "optimizer_states" in checkpoint:  # best.ckpt gets distributed, so it lists no files of the user's
            files = sorted(set().union(*gather(trainer, loaders.unreadable)))
            checkpoint["unreadable"] = {"root": loaders.config.root, "files": files}

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        position = _position(checkpoint, self.loaders.batches_per_epoch)
        epoch = self.loaders.epoch = position["epoch"]
        self.loaders.batch = position["batch"]
        # Under another root, the same files would count twice.
        if (unreadable := checkpoint.get("unreadable")) and unreadable["root"] == self.loaders.config.root:
            self.loaders.unreadable.update(unreadable["files"])

        del checkpoint["loops"]  # Lightning's restored position would depend on the hook that saved it
        epochs: Any = trainer.fit_loop.epoch_progress
        for tracker in (epochs.total, epochs.current):
            tracker.ready = tracker.started = tracker.processed = tracker.completed = epoch
        steps = trainer.fit_loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step.total
        steps.ready = steps.completed = checkpoint["global_step"]
        trainer.fit_loop.epoch_loop._batches_that_stepped = checkpoint[
            "global_step"
        ]  # where `self.log` puts its values
