"""Every task, under the name by which model configs and checkpoints choose it."""

from .classification import Classification
from .interpolation import Interpolation
from .task import Task
from .video_classification import VideoClassification

_ALL: tuple[type[Task], ...] = (Classification, Interpolation, VideoClassification)

TASKS = {task.name: task for task in _ALL}


def find_task(name: str) -> type[Task]:
    if name not in TASKS:
        raise ValueError(f"unknown task {name!r}; this release has {', '.join(TASKS)}")
    return TASKS[name]
