"""Finds the checkpoint that `resume=true` continues from, checks that it is the same run, and restores its place."""

import logging
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml
from lightning import Callback, LightningModule, Trainer

from ...errors import InputError
from ...media.files.text import read_text
from ...models import Checkpoint, Description
from ..config.overrides import flatten, is_path_key
from ..config.schema import TrainConfig
from .loaders import Loaders
from .ranks import gather
from .run_folder import RunFolder

logger = logging.getLogger(__name__)

# Paths, where the run executes and how long it lasts may change. So may the rate, to get past a divergence.
_MAY_CHANGE = (
    "backend",
    "data.num_workers",
    "logger.",
    "model.grad_checkpointing",
    "optimizer.lr",
    "resume",
    "trainer.",
)
# These decide which samples make a step, and so what the saved place in the run means.
_BATCH_LAYOUT = ("trainer.accumulate_grad_batches", "trainer.devices", "trainer.num_nodes")


def checkpoint_to_resume(config: TrainConfig) -> Path | None:
    """The run's last checkpoint, or None if the run starts from the beginning."""
    if not config.resume:
        return None
    if config.output_dir is None:
        raise InputError("resume=true needs output_dir, the folder of the run to continue")
    folder = RunFolder(Path(config.output_dir))
    if not folder.last_checkpoint.exists():
        if folder.metrics.exists():
            raise FileNotFoundError(f"cannot resume a finished run without {folder.last_checkpoint}")
        return None

    try:
        saved = flatten(yaml.safe_load(read_text(folder.config)))
    except (AttributeError, yaml.YAMLError) as error:
        raise InputError(f"cannot resume: {folder.config} is damaged") from error
    given = flatten(asdict(config))
    # Skip keys that the run's release lacked. An added or removed constructor argument is a difference.
    keys = [key for key in saved | given if (key in saved and key in given) or key.startswith("model.arguments.")]
    for key in keys:
        may_change = (key.startswith(_MAY_CHANGE) or is_path_key(key)) and key not in _BATCH_LAYOUT
        if saved.get(key) != given.get(key) and not may_change:
            raise InputError(
                f"cannot resume: the run has {key}={saved.get(key)}, but these arguments give {given.get(key)}; "
                f"repeat the settings in {folder.config}"
            )
    logger.info("resuming from %s", folder.last_checkpoint)
    return folder.last_checkpoint


def check_same_classes(checkpoint: Checkpoint, description: Description) -> None:
    saved, found = checkpoint.require_description().class_names, description.class_names
    if saved != found:
        changed = sorted(set(saved) ^ set(found))[:5] or "their order"
        raise InputError(f"cannot resume: the data's classes are no longer those of the run; they differ in {changed}")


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
        batches = self.loaders.batches_per_epoch
        # A checkpoint with no position was saved at the end of an epoch.
        position = checkpoint.get("position", {"epoch": checkpoint["epoch"] + 1, "batch": 0, "of": batches})
        if position["of"] != batches:
            raise InputError(f"cannot resume: the run has {position['of']} batches an epoch, the data now {batches}")
        epoch, batch = self.loaders.epoch, self.loaders.batch = position["epoch"], position["batch"]
        if 0 < (trainer.max_epochs or 0) < (begun := epoch + (batch > 0)):
            raise InputError(f"cannot resume with trainer.max_epochs={trainer.max_epochs}: {begun} epochs have begun")
        # Under another root, the same files would count twice.
        if (unreadable := checkpoint.get("unreadable")) and unreadable["root"] == self.loaders.config.root:
            self.loaders.unreadable.update(unreadable["files"])

        del checkpoint["loops"]  # Lightning's restored position would depend on the hook that saved it
        epochs: Any = trainer.fit_loop.epoch_progress
        for tracker in (epochs.total, epochs.current):
            tracker.ready = tracker.started = tracker.processed = tracker.completed = epoch
        steps = trainer.fit_loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step.total
        steps.ready = steps.completed = checkpoint["global_step"]
