"""Every task, under the name by which model configs and checkpoints choose it.

A task's module is imported when a job needs it, so `--help` loads no PyTorch and image jobs no PyAV.
"""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from importlib import import_module
from typing import TYPE_CHECKING, NamedTuple

from ...errors import InputError
from ..config.schema import LoaderConfig
from ..config.user_code import locate
from ..data.config import DataConfig
from ..data.interpolation.config import InterpolationData
from ..data.segmentation.config import MaskDataConfig
from ..data.video.clip_config import ClipDataConfig
from ..data.volume.config import VolumeData

if TYPE_CHECKING:
    from .task import Task


class LazyTask(NamedTuple):
    """Where a task's class is, and what commands need to know of it sooner."""

    module: str
    class_name: str
    data_config: type[LoaderConfig]
    family: str = "replknet"  # a file in configs/model, whose data scores weights that we did not train
    models: tuple[str, ...] = ()  # patterns of the model names that mean this task when no checkpoint names one
    predicts: str | None = "classes"  # as `Task.predicts`


TASKS: dict[str, "LazyTask | type[Task]"] = {
    "classification": LazyTask(".classification", "Classification", DataConfig),
    "interpolation": LazyTask(".interpolation", "Interpolation", InterpolationData, "sepconv", ("sepconv*",), None),
    "multi_label": LazyTask(".multi_label", "MultiLabel", DataConfig),
    "segmentation": LazyTask(".segmentation", "Segmentation", MaskDataConfig, "upernet", ("upernet_*",), "masks"),
    "video_classification": LazyTask(
        ".video_classification", "VideoClassification", ClipDataConfig, "x3d", ("x3d_*", "csn_*", "replknet3d_*")
    ),
    "volume_segmentation": LazyTask(
        ".volume_segmentation", "VolumeSegmentation", VolumeData, "mednext", ("mednext_*",), "volumes"
    ),
}
# Every subclass of `Task` that has been imported.
DEFINED: dict[str, "type[Task]"] = {}


def find_task(name: str) -> "type[Task]":
    """Imports none but our own modules, so the name may come from a checkpoint."""
    task = find_entry(name)
    return getattr(import_module(task.module, __package__), task.class_name) if isinstance(task, LazyTask) else task


def load_task(name: str) -> "type[Task]":
    """For a name that the user gave, which may be the dotted path of a class."""
    from .task import Task

    if name in TASKS or name in DEFINED or "." not in str(name):
        return find_task(name)
    task = locate("task", name)
    if not (isinstance(task, type) and issubclass(task, Task)):
        raise InputError(f"task={name} is no subclass of widekernel.training.Task")
    return task


def find_data_config(task: str) -> type[LoaderConfig]:
    return find_entry(task).data_config


def find_entry(name: str, defined_in: Sequence[str] = ()) -> "LazyTask | type[Task]":
    """`defined_in` are the user's modules that a checkpoint was trained with."""
    if task := TASKS.get(name) or DEFINED.get(name):
        return task
    if defined_in:
        from ...models.checkpoints.checkpoint import import_advice

        raise InputError(f"the checkpoint is of the task {name!r}, {import_advice(defined_in)}")
    raise InputError(f"unknown task {name!r}; choose from {', '.join(TASKS)}, or name a class as in task=mine.MyTask")


def entry_for_model(model_name: str) -> LazyTask:
    """The task of weights that do not say theirs."""
    entries = [entry for entry in TASKS.values() if isinstance(entry, LazyTask)]
    matching = (entry for entry in entries if any(fnmatchcase(model_name, pattern) for pattern in entry.models))
    return next(matching, entries[0])
