"""Every task, under the name by which model configs and checkpoints choose it.

A task's module is imported when a job needs it, so `--help` loads no PyTorch and image jobs no PyAV.
"""

from importlib import import_module
from typing import TYPE_CHECKING, NamedTuple

from ...errors import InputError
from ..config.schema import LoaderConfig
from ..data.config import DataConfig
from ..data.interpolation.config import InterpolationData
from ..data.video.clip_config import ClipDataConfig

if TYPE_CHECKING:
    from .task import Task


class LazyTask(NamedTuple):
    """Where a task's class is, and its `data_config`, which composing a config needs sooner."""

    module: str
    class_name: str
    data_config: type[LoaderConfig]


TASKS: dict[str, "LazyTask | type[Task]"] = {
    "classification": LazyTask(".classification", "Classification", DataConfig),
    "interpolation": LazyTask(".interpolation", "Interpolation", InterpolationData),
    "video_classification": LazyTask(".video_classification", "VideoClassification", ClipDataConfig),
}


def find_task(name: str) -> "type[Task]":
    task = _entry(name)
    return getattr(import_module(task.module, __package__), task.class_name) if isinstance(task, LazyTask) else task


def find_data_config(task: str) -> type[LoaderConfig]:
    return _entry(task).data_config


def _entry(name: str) -> "LazyTask | type[Task]":
    if name not in TASKS:
        raise InputError(f"unknown task {name!r}; this release has {', '.join(TASKS)}")
    return TASKS[name]
