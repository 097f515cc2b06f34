"""Finds the checkpoint that `resume=true` continues from, and checks that the settings describe the same run."""

import logging
from dataclasses import asdict
from pathlib import Path

import yaml

from .config import TrainConfig
from .overrides import flatten
from .run_folder import RunFolder

logger = logging.getLogger(__name__)

# Where the run executes and how long it lasts may change. So may the rate, to get past a divergence.
_MAY_CHANGE = (
    "backend",
    "data.num_workers",
    "data.root",
    "model.checkpoint",
    "optimizer.lr",
    "output_dir",
    "resume",
    "trainer.",
)


def checkpoint_to_resume(config: TrainConfig) -> Path | None:
    """The run's last checkpoint, or None if the run starts from the beginning."""
    if not config.resume:
        return None
    if config.output_dir is None:
        raise ValueError("resume=true needs output_dir, the folder of the run to continue")
    folder = RunFolder(Path(config.output_dir))
    if not folder.last_checkpoint.exists():
        if folder.metrics.exists():
            raise FileNotFoundError(f"cannot resume a finished run without {folder.last_checkpoint}")
        return None

    try:
        saved = flatten(yaml.safe_load(folder.config.read_bytes()))
    except (AttributeError, yaml.YAMLError) as error:
        raise ValueError(f"cannot resume: {folder.config} is damaged") from error
    given = flatten(asdict(config))
    # A key that only this release has cannot differ, but a constructor argument can come or go.
    keys = [key for key in saved | given if (key in saved and key in given) or key.startswith("model.arguments.")]
    for key in keys:
        if saved.get(key) != given.get(key) and not key.startswith(_MAY_CHANGE):
            raise ValueError(
                f"cannot resume: the run has {key}={saved.get(key)}, but these arguments give {given.get(key)}; "
                f"repeat the settings in {folder.config}"
            )
    logger.info("resuming from %s", folder.last_checkpoint)
    return folder.last_checkpoint
